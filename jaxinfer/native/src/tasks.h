// The pieces of work that threads share out, and the tables of inner loops that each instruction set supplies.
// Only data belongs here: a function would be compiled once per instruction set, and the linker would keep any one.
#pragma once

#include "calls.h"

namespace jaxinfer {

// A matmul walks along its inputs a panel at a time. A decoded panel of one tile fits in the first-level cache.
constexpr int kIntegerPanelBlocks = 8;
constexpr int kFloatPanelBlocks = 2;
constexpr int kMaxTaskRows = 128;
constexpr int kMaxTaskQueries = 64;
constexpr int kAttentionStepKeys = 64;
constexpr int kMaxStripColumns = 64;
constexpr int kCacheLineBytes = 64;
constexpr float kLog2E = 1.44269504f;

// One row's activations for one panel, as int8 with a scale per block.
struct alignas(32) IntegerRun {
  int8_t values[kIntegerPanelBlocks * kBlockInputs];
  float scales[kIntegerPanelBlocks];
  // Of the scaled values of each block, then of each half block, for zero points and offsets.
  float sums[3 * kIntegerPanelBlocks];
};

struct FloatRun {
  float values[kFloatPanelBlocks * kBlockInputs];
};

// One packing of the activations. One of the arrays is [panels, rows], and the other is null.
struct Activations {
  IntegerRun* integers;
  FloatRun* floats;
  int64_t rows;
  int blocks;
  Rounding rounding;
};

struct WeightArray {
  const char* data;
  int64_t expert_bytes;
  int64_t tile_bytes;
};

struct Weight : WeightRecord {
  WeightArray array[kArrayNames];
  int packing;
};

// Up to kMaxTaskRows rows times one tile.
struct MatmulTask {
  const Weight* weight;
  int expert;
  int tile;
  int first_row;
  int rows;
  float* result;
  int64_t result_stride;
};

struct Attention : AttentionRecord {
  const float* queries;
  const char* keys;
  const char* values;
  const float* key_scales;
  const float* value_scales;
  const float* sinks;
  const float* relative_bias;
  const int32_t* horizons;
};

// Up to kMaxTaskQueries queries of one sequence and KV head, over a range of keys.
// Queries are numbered through the sequence's tokens, and within a token through the heads that share the KV head.
struct AttentionTask {
  const int32_t* pages;
  int kv_head;
  int first_token;     // The sequence's first row of the batch,
  int first_position;  // and that token's position.
  int first_query;
  int queries;
  int first_key;
  int end_key;
};

// Softmax before its division, per query, in powers of two. Those of several ranges of keys can be merged.
struct PartialAttention {
  float* maxima;
  float* totals;
  float* sums;  // [queries, head_dim], of which the first value_dim count.
};

struct Choosing : ChoosingRecord {
  const float* queries;
  const char* keys;
  const float* key_scales;
};

struct ChoosingTask {
  const int32_t* pages;
  int row;
  int first_group;
  int end_group;
};

// A score's bits, and below them the complement of the group's number. No score is negative, so the larger is better.
using Rank = uint64_t;

struct Recurrence : RecurrenceRecord {
  const float* queries;
  const float* keys;
  const float* values;
  const float* log_decays;
  const float* strengths;
  float* result;
};

// One head of one sequence. Its state is read from `source`, or is zero if that is null, and goes to `slot`, if any.
struct RecurrenceTask {
  float* source;
  float* slot;
  int head;
  int first_row;
  int settled_end;
  int end_row;
};

struct MatmulLoops {
  void (*pack_row)(const float* values, int row, const Activations& activations);
  void (*multiply)(const MatmulTask& task, const Activations& activations);
};

// Instruction sets that differ only in how they multiply bytes share these.
struct FloatLoops {
  // `workspace` holds 3 * head_dim * kMaxTaskQueries floats.
  void (*attend)(const Attention& attention, const AttentionTask& task, const PartialAttention& partial,
                 float* workspace);
  // `ranks` has one for each group of the task's row.
  void (*rank_groups)(const Choosing& choosing, const ChoosingTask& task, Rank* ranks);
  // `workspace` holds key_dim * kMaxStripColumns floats.
  void (*recur)(const Recurrence& recurrence, const RecurrenceTask& task, float* workspace);
  uint32_t (*read_memory)(const char* data, int64_t bytes, int streams);
};

struct InstructionSet : MatmulLoops, FloatLoops {};

}  // namespace jaxinfer
