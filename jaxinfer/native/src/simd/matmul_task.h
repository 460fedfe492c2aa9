// Multiplies a run of rows by one tile, panel by panel.
// A few rows decode the weights in registers as they go. Many rows decode each panel once, into the first-level cache.
#pragma once

#include "amx.h"
#include "fp8_product.h"
#include "integer_product.h"
#include "unpacking.h"

namespace jaxinfer::JAXINFER_ISA {

constexpr int kMaxRowsDecodedInRegisters = 8;
constexpr int kMaxRowsWidenedInRegisters = 24;
constexpr int kFloatPanelInputs = kFloatPanelBlocks * kBlockInputs;

inline void add_integer_panel(const Panel& panel, const IntegerRun* runs, int rows, float* sums) {
  const Weight& weight = panel.weight;
  const CodeForm form = code_form(panel);
  Scales scales;
  decode_scales(panel, scales);

  IntegerProduct product{sums, runs, &scales, panel.blocks, form.zero, {}};
  int first_row = 0;
  const auto add = [&](const auto& codes) { add_integer_product(codes, product, first_row, rows); };
  if (rows <= kMaxRowsDecodedInRegisters && form.plane_bits) {
    with_planes(form.plane_bits, panel.codes<uint32_t>(), add);
  } else if (rows <= kMaxRowsDecodedInRegisters && weight.kind == Kind::kTable) {
    form.is_wide ? add(TableBytes<true>(panel)) : add(TableBytes<false>(panel));
  } else {
    alignas(kCacheLineBytes) uint32_t buffer[kIntegerPanelBlocks * kBlockQuads * kTileOutputs];
    const uint32_t* quads = unpack_panel(panel, form, buffer);
    if (rows > kMaxRowsDecodedInRegisters) {
      product.prefetcher = panel.prefetch_next(panel.blocks * ((rows + kIntegerRows - 1) / kIntegerRows));
    }
    first_row = add_rows_in_tiles(quads, product, rows);
    form.is_wide ? add(Quads<true>{quads}) : add(Quads<false>{quads});
  }

  if (has_biases(weight)) {
    constexpr int kRunFloats = sizeof(IntegerRun) / sizeof(float);
    const int spans = panel.blocks * kBlockInputs / scales.span_inputs;
    const float* x_sums = runs->sums + first_sum(scales.span_inputs);
    add_product({sums, kTileOutputs, x_sums, kRunFloats, 1, scales.biases, kTileOutputs, spans}, rows, kTileOutputs);
  }
}

template <class Value>
NEVER_INLINE void dequantize(const Panel& panel, const CodeForm& form, float* __restrict values, const Value value_of) {
  alignas(kCacheLineBytes) uint32_t buffer[kFloatPanelBlocks * kBlockQuads * kTileOutputs];
  const uint32_t* quads = unpack_panel(panel, form, buffer);
  Scales scales;
  decode_scales(panel, scales);
  const int span_shift = scales.span_inputs == kBlockInputs ? 3 : 2;
  const bool biased = has_biases(panel.weight);
  Prefetcher prefetcher = panel.prefetch_next(panel.blocks * kBlockQuads);
  for (int quad = 0; quad < panel.blocks * kBlockQuads; ++quad) {
    prefetcher.step();
    for (int output = 0; output < kTileOutputs; output += kLanes) {
      const Floats scale = load<Floats>(scales.of_span[quad >> span_shift] + output);
      const Floats bias = biased ? load<Floats>(scales.biases[quad >> span_shift] + output) : Floats{};
      const Words codes = load<Words>(quads + quad * kTileOutputs + output);
      UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        const Floats value = value_of(codes >> 8 * byte & 0xFF);
        store(values + (4 * quad + byte) * kTileOutputs + output, multiply_add(value, scale, bias));
      }
    }
  }
}

inline void add_float_panel(const Panel& panel, const FloatRun* runs, int rows, float* sums) {
  const Weight& weight = panel.weight;
  const int inputs = panel.blocks * kBlockInputs;
  alignas(kCacheLineBytes) float values[kFloatPanelInputs * kTileOutputs];
  FloatProduct product{sums, kTileOutputs, runs->values, kFloatPanelInputs, 1, values, kTileOutputs, inputs};

  if (weight.kind == Kind::kDense) {
    return with_float_type(weight.float_type, [&](auto type) {
      constexpr Storage kType = decltype(type)::value;
      const char* stored = panel.codes<char>();
      if (rows <= kMaxRowsWidenedInRegisters) {
        product.vectors = stored;
        product.ahead_bytes = rows > 2 || !streams_best_unaided() ? kAheadBytes : 0;
        return add_product<kType, kInMemory>(product, rows, kTileOutputs);
      }
      if (kType == Storage::kFloat32) {
        product.vectors = stored;
      } else {
        for (int at = 0; at < inputs * kTileOutputs; at += kLanes) store(values + at, load_floats<kType>(stored, at));
      }
      Prefetcher prefetcher = panel.prefetch_next((rows + kFloatRows - 1) / kFloatRows);
      for (int row = 0; row < rows; row += kFloatRows) {
        prefetcher.step();
        add_product(product, min(kFloatRows, rows - row), kTileOutputs);
        product.sums += kFloatRows * kTileOutputs, product.scalars += kFloatRows * kFloatPanelInputs;
      }
    });
  }
  const CodeForm form = code_form(panel);
  if (weight.kind != Kind::kTable) {
    dequantize(panel, form, values, [zero = form.zero](Words codes) { return to_floats(Ints(codes) - zero); });
  } else {
    const float* table = panel.array<float>(kCodebookFloats);
    dequantize(panel, form, values, [table](Words codes) { return look_up_16_floats(table, codes); });
  }
  add_product(product, rows, kTileOutputs);
}

inline void multiply(const MatmulTask& task, const Activations& activations) {
  alignas(kCacheLineBytes) float sums[kMaxTaskRows * kTileOutputs];
  std::memset(sums, 0, task.rows * kTileOutputs * sizeof(float));

  const Weight& weight = *task.weight;
  const int panel_blocks = weight.in_integers ? kIntegerPanelBlocks : kFloatPanelBlocks;
  int64_t run = task.first_row;
  for (int block = 0; block < activations.blocks; block += panel_blocks, run += activations.rows) {
    const Panel panel{weight, task.expert, task.tile, block, min(panel_blocks, activations.blocks - block)};
    if (weight.in_integers) {
      add_integer_panel(panel, activations.integers + run, task.rows, sums);
    } else if (weight.kind == Kind::kTable && weight.bits == 8) {
      add_fp8_panel(panel, activations.floats + run, task.rows, sums);
    } else {
      add_float_panel(panel, activations.floats + run, task.rows, sums);
    }
  }
  if (const Panel tile{weight, task.expert, task.tile, 0, 0}; tile.has(kOutputScales)) {
    const float* factors = tile.array<float>(kOutputScales);
    for (int at = 0; at < task.rows * kTileOutputs; at += kLanes) {
      store(sums + at, load<Floats>(sums + at) * load<Floats>(factors + at % kTileOutputs));
    }
  }
  for (int row = 0; row < task.rows; ++row) {
    std::memcpy(task.result + row * task.result_stride, sums + row * kTileOutputs, kTileOutputs * sizeof(float));
  }
}

}  // namespace jaxinfer::JAXINFER_ISA
