// The float32 matrix product that matmul and attention share: sums[row, :] += scalars[row, step] * vectors[step, :].
// Each sum takes its steps in order, so a row's result does not depend on the rows beside it.
#pragma once

#include "vector.h"

namespace jaxinfer::JAXINFER_ISA {

constexpr int kFloatRows = 6;

// How many vectors of sums each of `rows` rows can keep in registers.
constexpr int strip_vectors(int rows) { return min(kTileVectors, rows == 1 ? 8 : rows == 2 ? 4 : kRegisters / 8); }

// Strides are in values.
struct FloatProduct {
  float* sums;
  int sums_stride;
  const float* scalars;
  int scalars_row_stride;
  int scalars_step_stride;
  const void* vectors;
  int vectors_stride;
  int steps;
  int64_t ahead_bytes = 0;  // From each of `vectors` to what is fetched meanwhile, if anything.
};

enum Source { kInCache, kInMemory };

template <Storage kStorage, Source kSource, int kRows, int kVectors>
NEVER_INLINE void add_strip(const FloatProduct& product, int first_row, int column) {
  constexpr int kStripBytes = bytes_of(kStorage, kVectors * kLanes);
  const int64_t row_stride = product.scalars_row_stride, step_stride = product.scalars_step_stride;
  const int64_t sums_stride = product.sums_stride, vectors_bytes = bytes_of(kStorage, product.vectors_stride);
  float* const corner = product.sums + first_row * sums_stride + column;
  const float* scalars = product.scalars + first_row * row_stride;
  const char* vectors = static_cast<const char*>(product.vectors) + bytes_of(kStorage, column);
  const int64_t ahead_bytes = product.ahead_bytes;

  Floats sums[kRows][kVectors];
  UNROLL
  for (int row = 0; row < kRows; ++row) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = load<Floats>(corner + row * sums_stride + v * kLanes);
  }
  const int steps = product.steps;
  if (steps < 1) __builtin_unreachable();
  _Pragma("GCC unroll 4") for (int step = 0; step < steps; ++step) {
    if (kSource == kInMemory && ahead_bytes) {
      UNROLL
      for (int at = 0; at < kStripBytes; at += kCacheLineBytes) prefetch(vectors, ahead_bytes + at);
    }
    Floats loaded[kVectors];
    UNROLL
    for (int v = 0; v < kVectors; ++v) loaded[v] = load_floats<kStorage>(vectors, v * kLanes);
    UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats scalar = splat(scalars[row * row_stride]);
      UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(scalar, loaded[v], sums[row][v]);
    }
    scalars += step_stride, vectors += vectors_bytes;
  }
  UNROLL
  for (int row = 0; row < kRows; ++row) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) store(corner + row * sums_stride + v * kLanes, sums[row][v]);
  }
}

// `columns` is a multiple of kRun, and there is at least one step.
template <Storage kStorage = Storage::kFloat32, Source kSource = kInCache>
ALWAYS_INLINE void add_product(const FloatProduct& product, int rows, int columns) {
  in_groups<kFloatRows, 4, 2, 1>(rows, [&](auto row_count, int row) {
    constexpr int kRows = decltype(row_count)::value, kFewest = kRun<kStorage> / kLanes;
    in_groups<strip_vectors(kRows), max(2, kFewest), kFewest>(columns / kLanes, [&](auto vector_count, int vector) {
      add_strip<kStorage, kSource, kRows, vector_count>(product, row, vector * kLanes);
    });
  });
}

}  // namespace jaxinfer::JAXINFER_ISA
