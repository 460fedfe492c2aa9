// The product of a panel of codes and a few rows of int8 activations.
#pragma once

#include "activations.h"
#include "codes.h"
#include "float_product.h"
#include "scales.h"

namespace jaxinfer::JAXINFER_ISA {

constexpr int kIntegerRows = 4;

struct IntegerProduct {
  float* sums;  // [rows, kTileOutputs]
  const IntegerRun* runs;
  const Scales* scales;
  int blocks;
  int zero_code;
  Prefetcher prefetcher;  // Takes a step per block and group of rows.
};

// Takes one row's integer sums over a span to its float sums. The zero point is taken off on the way, at no cost.
struct RowScale {
  Floats scale, correction;

  ALWAYS_INLINE RowScale(const IntegerRun& run, int block, int sum, Floats shift)
      : scale(splat(run.scales[block])), correction(splat(run.sums[sum]) * shift) {}

  ALWAYS_INLINE void add(Ints dots, Floats weight_scales, float* sums) const {
    store(sums, multiply_add(multiply_add(to_floats(dots), scale, correction), weight_scales, load<Floats>(sums)));
  }
};

// The integer sums of kRows rows by kVectors vectors of outputs, over kQuads quads of a block.
template <int kQuads, int kRows, int kVectors, class Codes>
ALWAYS_INLINE void multiply_span(const Codes& codes, const IntegerRun* runs, int block, int first_quad, int output,
                                 Ints (&totals)[kRows][kVectors]) {
  const auto x = [&](int row, int quad) { return runs[row].values + block * kBlockInputs + 4 * quad; };
  const auto decode = [&](int quad, Words* quads) __attribute__((always_inline)) {
    codes.template fetch_ahead<kVectors * kLanes>(block, quad, output);
    UNROLL
    for (int v = 0; v < kVectors; ++v) quads[v] = codes.quad(block, quad, output + v * kLanes);
  };
#if defined(__ARM_FEATURE_MATMUL_INT8)
  if constexpr (kRows % 2 == 0) {
    PairDot<Codes::kWide> dots[kRows / 2][kVectors];
    UNROLL
    for (int step = 0; step < kQuads; step += 2) {
      const int quad = first_quad + step;
      Words quads[kVectors], next_quads[kVectors];
      decode(quad, quads), decode(quad + 1, next_quads);
      UNROLL
      for (int row = 0; row < kRows; row += 2) {
        UNROLL
        for (int v = 0; v < kVectors; ++v)
          dots[row / 2][v].add(quads[v], next_quads[v], x(row, quad), x(row + 1, quad));
      }
    }
    UNROLL
    for (int at = 0; at < kRows * kVectors; ++at) {
      totals[at / kVectors][at % kVectors] = dots[at / kVectors / 2][at % kVectors].total(at / kVectors % 2);
    }
    return;
  }
#endif
  Dot<Codes::kWide> dots[kRows][kVectors];
  UNROLL
  for (int step = 0; step < kQuads; ++step) {
    Words quads[kVectors];
    decode(first_quad + step, quads);
    UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Ints values = splat_quad(x(row, first_quad + step));
      UNROLL
      for (int v = 0; v < kVectors; ++v) dots[row][v].add(quads[v], values);
    }
  }
  UNROLL
  for (int at = 0; at < kRows * kVectors; ++at) {
    totals[at / kVectors][at % kVectors] = dots[at / kVectors][at % kVectors].total();
  }
}

// Asks for one block's share of what the next group of rows will want in the first-level cache.
template <int kBytes>
ALWAYS_INLINE void fetch_share(const void* start, int block) {
  constexpr int kShareBytes = kBytes / kIntegerPanelBlocks;
  UNROLL
  for (int at = 0; at < kShareBytes; at += kCacheLineBytes) {
    __builtin_prefetch(static_cast<const char*>(start) + block * kShareBytes + at);
  }
}

// Integer sums fill the registers, and join the float sums in memory at the end of each span.
template <int kRows, int kSpanInputs, class Codes>
NEVER_INLINE void add_integer_rows(const Codes codes, IntegerProduct& product, int first_row) {
  constexpr int kVectors = min(4, strip_vectors(kRows));
  constexpr int kSpanQuads = kSpanInputs / 4, kBlockSpans = kBlockInputs / kSpanInputs;
  float* const sums = product.sums + first_row * kTileOutputs;
  const IntegerRun* const runs = product.runs + first_row;
  const Scales& scales = *product.scales;
  const int blocks = product.blocks;
  const Floats shift = to_floats(splat(Dot<Codes::kWide>::kCodeShift - product.zero_code));
  Prefetcher prefetcher = product.prefetcher;

  for (int block = 0; block < blocks; ++block) {
    prefetcher.step();
    if (kRows == kIntegerRows && kBlockSpans == 1) {
      fetch_share<kRows * sizeof(IntegerRun)>(runs + kRows, block);
      fetch_share<kRows * kTileOutputs * sizeof(float)>(sums + kRows * kTileOutputs, block);
    }
    for (int output = 0; output < kTileOutputs; output += kVectors * kLanes) {
      UNROLL
      for (int half = 0; half < kBlockSpans; ++half) {
        const int span = block * kBlockSpans + half;
        Ints totals[kRows][kVectors];
        multiply_span<kSpanQuads>(codes, runs, block, half * kSpanQuads, output, totals);
        Floats weight_scales[kVectors];
        UNROLL
        for (int v = 0; v < kVectors; ++v) weight_scales[v] = load<Floats>(scales.of_span[span] + output + v * kLanes);
        UNROLL
        for (int row = 0; row < kRows; ++row) {
          const RowScale scale(runs[row], block, first_sum(kSpanInputs) + span, shift);
          float* const strip = sums + row * kTileOutputs + output;
          UNROLL
          for (int v = 0; v < kVectors; ++v) scale.add(totals[row][v], weight_scales[v], strip + v * kLanes);
        }
      }
    }
  }
  product.prefetcher = prefetcher;
}

template <class Codes>
ALWAYS_INLINE void add_integer_product(const Codes& codes, IntegerProduct& product, int first_row, int end_row) {
  const bool in_halves = product.scales->span_inputs < kBlockInputs;
  in_groups<kIntegerRows, 2, 1>(end_row - first_row, [&](auto count, int row) {
    if (in_halves) return add_integer_rows<count, kBlockInputs / 2>(codes, product, first_row + row);
    add_integer_rows<count, kBlockInputs>(codes, product, first_row + row);
  });
}

}  // namespace jaxinfer::JAXINFER_ISA
