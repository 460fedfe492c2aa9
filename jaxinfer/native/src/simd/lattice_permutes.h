// Decodes a lattice with AVX-512's permutes, which look up 32 points among 64 at once. That beats a load for each point
// in codebooks of up to 1,024. After its words, such a codebook has each point again in 16 bits: the level of input i
// of quad q is named in byte i % 2, from bit 4 * (i / 2) + 2 * q.
#pragma once

#include "codes.h"

namespace jaxinfer::JAXINFER_ISA {

// Selects the 16-bit lanes in which one bit is set: `low_bit` in the low half of each word, and `high_bit` in the
// other.
ALWAYS_INLINE __mmask32 lanes_with_bit(Words words, int low_bit, int high_bit) {
  return _mm512_test_epi16_mask(Raw(words), _mm512_set1_epi32(1u << low_bit | 1u << (16 + high_bit)));
}

constexpr int kPermutedBits = 6;

// Each index has its low kPermutedBits in a lane of `indexes`, and each further bit in one of `further_bits`.
template <int kBits>
ALWAYS_INLINE Raw look_up_points(const uint16_t* points, Raw indexes, const __mmask32* further_bits) {
  constexpr int kHalf = 1 << (kBits - 1);
  if constexpr (kBits == kPermutedBits) {
    return _mm512_permutex2var_epi16(load<Raw>(points), indexes, load<Raw>(points + kHalf));
  } else {
    return _mm512_mask_blend_epi16(further_bits[kBits - 1 - kPermutedBits],
                                   look_up_points<kBits - 1>(points, indexes, further_bits),
                                   look_up_points<kBits - 1>(points + kHalf, indexes, further_bits));
  }
}

// The lattice has signs.
template <int kPointQuads, int kBits>
NEVER_INLINE void permute_lattice(const Panel& panel, int level_words, uint32_t* __restrict quads) {
  constexpr int kIndexRows = kBlockQuads / kPointQuads / 4, kRows = kIndexRows + 1, kHighBits = kBits - 8;
  static constexpr uint8_t kHalvesTwice[2][16] = {{0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13},
                                                  {2, 3, 2, 3, 6, 7, 6, 7, 10, 11, 10, 11, 14, 15, 14, 15}};
  const uint32_t* codebook = panel.array<uint32_t>(kCodebookBytes);
  const auto* points = reinterpret_cast<const uint16_t*>(codebook + level_words + (1 << kBits));
  const Bytes zero = Bytes{} + static_cast<int8_t>(panel.weight.zero_point);
  const Words levels = Words(zero + Bytes(load_byte_table(codebook)));
  const Raw twice_zero = Raw(zero + zero);
  const uint32_t* rows = panel.codes<uint32_t>();
  for (int block = panel.first_block; block < panel.first_block + panel.blocks; ++block) {
    const char* high_row = kHighBits ? stream_row<1>(panel.array<char>(kIndexHighs), block) : nullptr;
    for (int output = 0; output < kTileOutputs; output += kLanes) {
      UNROLL
      for (int at = 0; at < kRows * kLanes; at += kLineWords) prefetch(rows + kRows * output + at, kAheadBytes);
      const Raw signs = load<Raw>(rows + kIndexRows * kTileOutputs + output);
      const Words high_byte = kHighBits ? Words(load_uint8(high_row + output)) : Words{};
      const Words highs = high_byte | high_byte << 16;
      // A word has four indexes. The even ones are looked up together, and then the odd ones.
      UNROLL
      for (int pair = 0; pair < 2 * kIndexRows; ++pair) {
        const int first = pair / 2 * 4 + pair % 2;
        const Words lows = load<Words>(rows + pair / 2 * kTileOutputs + output) >> 8 * (pair % 2);
        __mmask32 further_bits[kBits - kPermutedBits];
        UNROLL
        for (int bit = kPermutedBits; bit < kBits; ++bit) {
          const int place = first * kHighBits + bit - 8;
          further_bits[bit - kPermutedBits] =
              bit < 8 ? lanes_with_bit(lows, bit, bit) : lanes_with_bit(highs, place, place + 2 * kHighBits);
        }
        const Words found = Words(look_up_points<kBits>(points, Raw(lows), further_bits));
        UNROLL
        for (int at = 0; at < 2 * kPointQuads; ++at) {
          const int half = at / kPointQuads, part = at % kPointQuads, quad = (first + 2 * half) * kPointQuads + part;
          const Raw point = Raw(look_up_16_bytes(found, load_byte_table(kHalvesTwice[half])));
          const Words names = Words(_mm512_srlv_epi16(point, _mm512_set1_epi32(2 * part | (4 + 2 * part) << 16)));
          const Raw values = Raw(look_up_16_bytes(levels, names & (kPointQuads == 1 ? 15 : 3) * kEachByte));
          const __mmask64 is_negative = _mm512_test_epi8_mask(signs, _mm512_set1_epi32(kEachByte << quad));
          store(quads + quad * kTileOutputs + output,
                Words(_mm512_mask_sub_epi8(values, is_negative, twice_zero, values)));
        }
      }
    }
    rows += kRows * kTileOutputs;
    quads += kBlockQuads * kTileOutputs;
  }
}

}  // namespace jaxinfer::JAXINFER_ISA
