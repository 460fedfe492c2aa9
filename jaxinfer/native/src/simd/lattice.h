// Decodes a lattice's indexes and signs to quads.
// The codebook starts with 16 signed levels, and then has a word for each point. A point of four inputs is its bytes.
// One of eight has a nibble for each input, which names its level, so that one lookup serves two quads.
#pragma once

#include "codes.h"
#if defined(__AVX512F__)
#include "lattice_permutes.h"
#endif

namespace jaxinfer::JAXINFER_ISA {

constexpr int kLevelWords = 4;

// Whole indexes for a block, [kIndexes, kTileOutputs]. They go through memory, since each is looked up on its own.
template <int kIndexes>
ALWAYS_INLINE void join_indexes(const Panel& panel, int block, const uint32_t* rows, uint32_t* indexes) {
  const int high_bits = panel.weight.bits - 8;
  const uint32_t high_mask = ((1u << high_bits) - 1) << 8;
  const char* high_row = nullptr;
  if (high_bits * kIndexes > 8) {
    high_row = stream_row<2>(panel.array<char>(kIndexHighs), block);
  } else if (high_bits) {
    high_row = stream_row<1>(panel.array<char>(kIndexHighs), block);
  }
  for (int output = 0; output < kTileOutputs; output += kLanes) {
    Words highs{};
    if (high_bits * kIndexes > 8) {
      highs = widen(load<Halves>(high_row + 2 * output)) << 8;
    } else if (high_bits) {
      highs = Words(load_uint8(high_row + output)) << 8;
    }
    UNROLL
    for (int index = 0; index < kIndexes; ++index, highs >>= Words{} + high_bits) {
      const Words low = load<Words>(rows + index / 4 * kTileOutputs + output) >> 8 * (index % 4) & 0xFF;
      store(indexes + index * kTileOutputs + output, low | (highs & high_mask));
    }
  }
}

template <int kPointQuads, bool kSigned>
NEVER_INLINE void unpack_lattice(const Panel& panel, uint32_t* __restrict quads) {
  constexpr int kIndexes = kBlockQuads / kPointQuads, kIndexRows = kIndexes / 4, kRows = kIndexRows + kSigned;
  const Words levels = load_byte_table(panel.array<char>(kCodebookBytes));
  const uint32_t* points = panel.array<uint32_t>(kCodebookBytes) + kLevelWords;
  const uint32_t* rows = panel.codes<uint32_t>();
  const Bytes zero = Bytes{} + static_cast<int8_t>(panel.weight.zero_point);
  alignas(kCacheLineBytes) uint32_t indexes[kIndexes * kTileOutputs];
  for (int block = panel.first_block; block < panel.first_block + panel.blocks; ++block) {
    join_indexes<kIndexes>(panel, block, rows, indexes);
    for (int output = 0; output < kTileOutputs; output += kLanes) {
      UNROLL
      for (int at = 0; at < kRows * kLanes; at += kLineWords) prefetch(rows + kRows * output + at, kAheadBytes);
      const Words signs = kSigned ? load<Words>(rows + kIndexRows * kTileOutputs + output) : Words{};
      // A quad's signs are moved to the top of their bytes, last quad first, above a bit that keeps them from zero.
      Bytes top = Bytes(signs | kEachByte);
      Words point{};
      UNROLL
      for (int quad = kBlockQuads - 1; quad >= 0; --quad, top += top) {
        if (quad == kBlockQuads / 2 - 1) top = Bytes(signs << 4 | kEachByte);
        if ((quad + 1) % kPointQuads == 0) point = gather(points, indexes + quad / kPointQuads * kTileOutputs + output);
        const Words nibbles = point >> 4 * (quad % kPointQuads) & 15 * kEachByte;
        const Bytes values = Bytes(kPointQuads == 1 ? point : look_up_16_bytes(levels, nibbles));
        store(quads + quad * kTileOutputs + output,
              Words((kSigned ? negate_where_negative(values, top) : values) + zero));
      }
    }
    rows += kRows * kTileOutputs;
    quads += kBlockQuads * kTileOutputs;
  }
}

inline void unpack_lattice(const Panel& panel, uint32_t* quads) {
#if defined(__AVX512F__)
  const auto is = [&](int inputs, int bits) {
    return panel.weight.point_inputs == inputs && panel.weight.bits == bits;
  };
  if (is(4, 8)) return permute_lattice<1, 8>(panel, kLevelWords, quads);
  if (is(4, 9)) return permute_lattice<1, 9>(panel, kLevelWords, quads);
  if (is(8, 8)) return permute_lattice<2, 8>(panel, kLevelWords, quads);
  if (is(8, 9)) return permute_lattice<2, 9>(panel, kLevelWords, quads);
  if (is(8, 10)) return permute_lattice<2, 10>(panel, kLevelWords, quads);
#endif
  if (panel.weight.point_inputs == 4) return unpack_lattice<1, true>(panel, quads);
  panel.weight.has_signs ? unpack_lattice<2, true>(panel, quads) : unpack_lattice<2, false>(panel, quads);
}

}  // namespace jaxinfer::JAXINFER_ISA
