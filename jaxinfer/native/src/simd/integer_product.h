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

// Integer sums fill the registers, and join the float sums in memory at the end of each span.
template <int kRows, int kSpanInputs, class Codes>
NEVER_INLINE void add_integer_rows(const Codes codes, IntegerProduct& product, int first_row) {
  constexpr int kVectors = min(4, strip_vectors(kRows));
  constexpr int kSpanQuads = kSpanInputs / 4, kBlockSpans = kBlockInputs / kSpanInputs;
  float* const sums = product.sums + first_row * kTileOutputs;
  const IntegerRun* const runs = product.runs + first_row;
  const Scales& scales = *product.scales;
  const int blocks = product.blocks, correction = Dot<Codes::kBits>::kCodeShift - product.zero_code;
  Prefetcher prefetcher = product.prefetcher;

  for (int block = 0; block < blocks; ++block) {
    prefetcher.step();
    for (int output = 0; output < kTileOutputs; output += kVectors * kLanes) {
      UNROLL
      for (int half = 0; half < kBlockSpans; ++half) {
        const int span = block * kBlockSpans + half;
        const auto start = [&](int row) { return splat(correction * runs[row].sums[first_sum(kSpanInputs) + span]); };
        Dot<Codes::kBits> dots[kRows][kVectors];
        UNROLL
        for (int row = 0; row < kRows; ++row) {
          UNROLL
          for (int v = 0; v < kVectors; ++v) dots[row][v].begin(start(row));
        }
        UNROLL
        for (int step = 0; step < kSpanQuads; ++step) {
          const int quad = half * kSpanQuads + step;
          codes.template fetch_ahead<kVectors * kLanes>(block, quad, output);
          Words quads[kVectors];
          UNROLL
          for (int v = 0; v < kVectors; ++v) quads[v] = codes.quad(block, quad, output + v * kLanes);
          UNROLL
          for (int row = 0; row < kRows; ++row) {
            const Ints x = splat(load<int32_t>(runs[row].values + block * kBlockInputs + 4 * quad));
            UNROLL
            for (int v = 0; v < kVectors; ++v) dots[row][v].add(quads[v], x);
          }
        }
        Floats weight_scales[kVectors];
        UNROLL
        for (int v = 0; v < kVectors; ++v) weight_scales[v] = load<Floats>(scales.scales[span] + output + v * kLanes);
        UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats x_scale = splat(runs[row].scales[block]);
          UNROLL
          for (int v = 0; v < kVectors; ++v) {
            float* sum = sums + row * kTileOutputs + output + v * kLanes;
            const Floats scaled = to_floats(dots[row][v].end(start(row))) * weight_scales[v];
            store(sum, multiply_add(scaled, x_scale, load<Floats>(sum)));
          }
        }
      }
    }
  }
  product.prefetcher = prefetcher;
}

template <class Codes>
ALWAYS_INLINE void add_integer_product(const Codes& codes, IntegerProduct& product, int rows, int span_inputs) {
  in_groups<kIntegerRows, 2, 1>(rows, [&](auto count, int row) {
    if (span_inputs == kBlockInputs) return add_integer_rows<count, kBlockInputs>(codes, product, row);
    add_integer_rows<count, kBlockInputs / 2>(codes, product, row);
  });
}

}  // namespace jaxinfer::JAXINFER_ISA
