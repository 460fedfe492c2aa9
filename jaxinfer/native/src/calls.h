// The calls that Python makes. calls.py builds the same records and lists the operands in the same order.
#pragma once

#include <cstdint>

namespace jaxinfer {

// Raise it here and in calls.py with any change to the records: a checkout may find a library built from older sources.
constexpr int kRecordVersion = 9;

constexpr int kTileOutputs = 64;
constexpr int kBlockInputs = 32;
constexpr int kPageTokens = 16;

struct Buffer {
  void* data;
  int64_t bytes;
};

enum class Kind : int32_t { kDense, kAffine, kTable, kLattice, kMixed };
enum class Storage : int32_t { kFloat32, kBfloat16, kFloat16, kInt8, kFp8E4m3, kFp8E5m2, kE8m0, kInt4 };

// The arrays of quant/encoding.py: the tiled ones, those with an entry per block, then the codebook.
enum ArrayName {
  kCodes,
  kScales,
  kZeros,
  kOffsets,
  kSubscales,
  kSuboffsets,
  kNibbles,
  kIndexHighs,
  kOutputScales,
  kBlockBits,
  kBlockStarts,
  kBlockScales,
  kCodebookFloats,
  kCodebookBytes,
  kArrayNames
};

// With this bit among a weight's arrays, they are stacks of layers. A StackRecord then follows the weight's record, and
// an operand of indexes comes before its arrays.
constexpr int kStacked = kArrayNames;

// How activations become int8. Where products are summed in 16 bits, the floats are the most that the int8 activations
// of one sign in such a sum may add up to. A sum takes one pair of inputs, or every other pair of half a block or of a
// whole one. Infinity is no limit.
struct Rounding {
  float pair;
  float half_block;
  float block;
  // The bits of the scale that are kept. With 12, its product with a block's sum is exact, and so a code at the zero
  // point adds exactly nothing.
  uint32_t scale_mask;
};

struct WeightRecord {
  Kind kind;
  Storage float_type;
  int32_t tiles;
  int32_t bits;  // Of a code, or of a lattice's index.
  int32_t group_size;
  int32_t subgroup_size;
  int32_t zero_point;  // Of affine codes, or else the byte that stands for zero once they are decoded.
  int32_t point_inputs;
  int32_t has_signs;
  int32_t arrays;       // A bit per ArrayName that is among the operands.
  int32_t in_integers;  // Whether it meets int8 activations.
  float byte_step;      // What one unit of kCodebookBytes stands for.
  Rounding rounding;    // Zeros unless it is in integers.
};

struct StackRecord {
  int32_t layers;
  int32_t at;  // Which of the indexes is this weight's.
};

// A WeightRecord per weight follows it.
// Operands: x, the rows of each expert if there are experts, then each weight's arrays.
// Rows past the experts' give zeros and are never read, so a padded batch is one expert that has the live rows.
struct MatmulRecord {
  int32_t rows;
  int32_t inputs;
  int32_t experts;
  int32_t weights;
};

// Operands: queries, page table, query starts, context lengths, keys, values, an int8 cache's two scales, the sinks,
// the relative bias and the horizons. A latent cache has no values, nor their scales.
struct AttentionRecord {
  int32_t tokens;
  int32_t heads;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t value_dim;
  int32_t sequences;
  int32_t max_pages;
  int32_t pool_pages;
  int32_t window;
  int32_t is_listed;  // Whether the table holds each token's place, and not pages.
  int32_t is_latent;
  int32_t has_sinks;
  int32_t bias_extent;
  int32_t has_horizons;
  Storage storage;
  float scale;
  float soft_cap;  // Zero for none.
};

// Operands: queries, page table, each row's sequence and count of groups, keys, and an int8 cache's scales.
// The result is the numbers of the chosen groups, as floats.
struct ChoosingRecord {
  int32_t tokens;
  int32_t heads;
  int32_t head_dim;
  int32_t sequences;
  int32_t max_pages;
  int32_t pool_pages;
  int32_t group_tokens;
  int32_t chosen;
  Storage storage;
};

// Operands: queries, keys, values, log decays, strengths, the state, query starts, sources, slots and settled ends.
// The state is updated where it lies.
struct RecurrenceRecord {
  int32_t tokens;
  int32_t heads;
  int32_t key_heads;
  int32_t key_dim;
  int32_t value_dim;
  int32_t sequences;
  int32_t slots;
  int32_t delta;
};

// Each returns null, or what is wrong with its operands.
const char* matmul(const void* record, const Buffer* operands, float* result, Buffer scratch);
const char* paged_attention(const void* record, const Buffer* operands, float* result, Buffer scratch);
const char* choose_groups(const void* record, const Buffer* operands, float* result, Buffer scratch);
const char* recurrence(const void* record, const Buffer* operands, float* result, Buffer scratch);

}  // namespace jaxinfer
