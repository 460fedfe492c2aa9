// Attention for a run of queries over a range of keys, with an online softmax.
// A few queries put a head's dimensions in the lanes and read the cache in place. Many put the queries in the lanes,
// which makes both products plain matrix products, and the softmax free of sums across lanes.
#pragma once

#include "float_product.h"

namespace jaxinfer::JAXINFER_ISA {

// Turning queries and sums into columns costs more for wide heads, so more of those count as few.
constexpr int kWideHead = 512, kMaxFewQueries = 24, kMaxFewNarrowQueries = 12;
constexpr float kHidden = -__builtin_inff();
// Finite, so that a query that has seen no key yet subtracts no infinity from another.
constexpr float kNoMaximum = -3e38f;

template <Storage kStorage>
constexpr bool kIsScaled = kStorage == Storage::kInt8 || kStorage == Storage::kInt4;

// One KV head of one sequence.
template <Storage kStorage>
struct Head {
  const Attention& call;
  const AttentionTask& task;

  ALWAYS_INLINE int group() const { return call.heads / call.kv_heads; }
  ALWAYS_INLINE int position(int query) const { return task.first_position + (task.first_query + query) / group(); }
  ALWAYS_INLINE int vector_bytes() const { return bytes_of(kStorage, call.head_dim); }

  // The last key that a query sees.
  ALWAYS_INLINE int horizon(int query) const {
    return call.has_horizons ? call.horizons[task.first_token + (task.first_query + query) / group()] : position(query);
  }

  // Among the batch's pairs of a token and a head.
  ALWAYS_INLINE int64_t row(int query) const {
    const int number = task.first_query + query;
    const int64_t token = task.first_token + number / group();
    return token * call.heads + task.kv_head * group() + number % group();
  }

  ALWAYS_INLINE const float* query(int query) const { return call.queries + row(query) * call.head_dim; }

  // Adds to one query's scores of keys `first` to `end`, which lie `stride` apart.
  ALWAYS_INLINE void add_bias(int query, int first, int end, float* scores, int stride) const {
    const float* biases = call.relative_bias + row(query) * call.bias_extent;
    const int own = position(query);
    for (int key = max(first, own - call.bias_extent + 1); key < min(end, own + 1); ++key) {
      scores[(key - first) * stride] += biases[own - key] * kLog2E;
    }
  }

  ALWAYS_INLINE int64_t slot(unsigned key) const {
    const unsigned place =
        call.is_listed ? task.pages[key] : task.pages[key / kPageTokens] * kPageTokens + key % kPageTokens;
    return (int64_t{place / kPageTokens} * call.kv_heads + task.kv_head) * kPageTokens + place % kPageTokens;
  }

  ALWAYS_INLINE const char* vector(const char* cache, int key) const { return cache + slot(key) * vector_bytes(); }

  // The bytes from `from` to a key or value that is wanted later; 0 if the task ends before it.
  ALWAYS_INLINE int64_t ahead_bytes(const char* from, const char* cache, int key) const {
    return key < task.end_key ? vector(cache, key) - from : 0;
  }
};

// Replaces scores, which are in powers of two, with cap * tanh(score / cap).
ALWAYS_INLINE void cap_scores(float* scores, int count, float cap) {
  for (int at = 0; at < count; at += kLanes) {
    const Floats score = load<Floats>(scores + at);
    const Floats decayed = exp2(max(score, -score) * (-2 / cap));
    const Floats size = (1.0f - decayed) / (1.0f + decayed) * (cap * kLog2E);
    store(scores + at, score < 0 ? -size : size);
  }
}

// Scores one page, and fetches another. One vector of results covers kQueries queries of kLanes / kQueries keys.
// Only the first `width` numbers of each query and key count.
template <Storage kStorage, int kQueries>
NEVER_INLINE void score_page(const float* queries, const char* keys, int head_dim, int width, float* scores,
                             const char* fetched) {
  constexpr int kKeys = kLanes / kQueries, kLoadBytes = bytes_of(kStorage, kRun<kStorage>);
  const int64_t key_bytes = bytes_of(kStorage, head_dim);
  for (int first = 0; first < kPageTokens; first += kKeys) {
    Floats sums[kLanes] = {};
    for (int dim = 0; dim < width; dim += kRun<kStorage>, fetched += kKeys * kLoadBytes) {
      UNROLL
      for (int key = 0; key < kKeys; ++key) {
        if (key * kLoadBytes % kCacheLineBytes == 0) prefetch(fetched, key * kLoadBytes);
        UNROLL
        for (int at = 0; at < kRun<kStorage>; at += kLanes) {
          const Floats values = load_floats<kStorage>(keys + (first + key) * key_bytes + bytes_of(kStorage, dim), at);
          UNROLL
          for (int query = 0; query < kQueries; ++query) {
            Floats& sum = sums[query * kKeys + key];
            sum = multiply_add(values, load<Floats>(queries + query * head_dim + dim + at), sum);
          }
        }
      }
    }
    float totals[kLanes];
    store(totals, sum_each(sums));
    UNROLL
    for (int query = 0; query < kQueries; ++query) {
      std::memcpy(scores + query * kAttentionStepKeys + first, totals + query * kKeys, kKeys * sizeof(float));
    }
  }
}

// Turns one query's scores of keys `first` to `end` into weights. It sees those from `first_seen` to `end_seen`.
ALWAYS_INLINE void weigh_scores(float* scores, int first, int end, int first_seen, int end_seen, int value_dim,
                                float& maximum, float& total, float* sums) {
  Floats largest = splat(maximum);
  for (int key = first; key < end; key += kLanes) {
    const Ints keys = lane_numbers() + key;
    const Ints is_seen = (keys >= first_seen) & (keys < end_seen);
    const Floats seen = is_seen ? load<Floats>(scores + key - first) : splat(kHidden);
    store(scores + key - first, seen);
    largest = max(largest, seen);
  }
  const float new_maximum = max_lane(largest);
  if (new_maximum > maximum) {
    const Floats decay = exp2(splat(maximum - new_maximum));
    for (int dim = 0; dim < value_dim; dim += kLanes) store(sums + dim, load<Floats>(sums + dim) * decay);
    total *= decay[0];
    maximum = new_maximum;
  }
  Floats added{};
  for (int at = 0; at < end - first; at += kLanes) {
    const Floats weights = exp2(load<Floats>(scores + at) - new_maximum);
    store(scores + at, weights);
    added += weights;
  }
  total += sum_lanes(added);
}

template <Storage kStorage>
void attend_few(const Head<kStorage> head, const PartialAttention& out, float* queries) {
  const Attention& call = head.call;
  const AttentionTask& task = head.task;
  const int head_dim = call.head_dim, count = task.queries;
  int first_seen[kMaxFewQueries], end_seen[kMaxFewQueries];
  for (int query = 0; query < count; ++query) {
    const float* source = head.query(query);
    for (int dim = 0; dim < head_dim; dim += kLanes) {
      store(queries + query * head_dim + dim, load<Floats>(source + dim) * (call.scale * kLog2E));
      store(out.sums + query * head_dim + dim, Floats{});
    }
    out.maxima[query] = kNoMaximum, out.totals[query] = 0;
    first_seen[query] = max(task.first_key, head.position(query) - call.window + 1);
    end_seen[query] = min(task.end_key, head.horizon(query) + 1);
  }

  alignas(kCacheLineBytes) float scores[kMaxFewQueries * kAttentionStepKeys];
  const auto scale_page = [&](const float* scales, int page, float* page_scores) {
    for (int query = 0; query < count; ++query, page_scores += kAttentionStepKeys) {
      for (int at = 0; at < kPageTokens; at += kLanes) {
        store(page_scores + at, load<Floats>(page_scores + at) * load<Floats>(scales + head.slot(page) + at));
      }
    }
  };

  const auto score_part = [&](int page, int first_dim, int end_dim, const float* scales, float* page_scores) {
    const int offset = bytes_of(kStorage, first_dim);
    in_groups<4, 2, 1>(count, [&](auto size, int query) {
      score_page<kStorage, size>(queries + query * head_dim + first_dim, head.vector(call.keys, page) + offset,
                                 head_dim, end_dim - first_dim, page_scores + query * kAttentionStepKeys,
                                 head.vector(call.values, page) + offset * kPageTokens);
    });
    if (kIsScaled<kStorage>) scale_page(scales, page, page_scores);
  };
  // The value within a latent key has a scale of its own.
  const int cut = kIsScaled<kStorage> && call.is_latent && call.value_dim < head_dim ? call.value_dim : 0;
  alignas(kCacheLineBytes) float value_scores[kMaxFewQueries * kAttentionStepKeys];

  // While keys are read, their values are fetched; while values are read, the next step's keys.
  for (int first = task.first_key / kPageTokens * kPageTokens; first < task.end_key; first += kAttentionStepKeys) {
    const int end = min(first + kAttentionStepKeys, task.end_key);
    for (int page = first; page < end; page += kPageTokens) {
      float* const page_scores = scores + page - first;
      score_part(page, cut, head_dim, call.key_scales, page_scores);
      if (!cut) continue;
      score_part(page, 0, cut, call.value_scales, value_scores);
      for (int row = 0; row < count * kAttentionStepKeys; row += kAttentionStepKeys) {
        for (int at = row; at < row + kPageTokens; ++at) page_scores[at] += value_scores[at];
      }
    }
    for (int query = 0; query < count; ++query) {
      float* const own = scores + query * kAttentionStepKeys;
      if (call.soft_cap) cap_scores(own, end - first, call.soft_cap);
      if (call.bias_extent) head.add_bias(query, first, end, own, 1);
      weigh_scores(own, first, end, first_seen[query], end_seen[query], call.value_dim, out.maxima[query],
                   out.totals[query], out.sums + query * head_dim);
    }
    for (int page = first; page < end; page += kPageTokens) {
      if (kIsScaled<kStorage>) scale_page(call.value_scales, page, scores + page - first);
      // Slots outside the range may hold NaN, which a weight of zero would not hide.
      const int key = max(page, task.first_key), keys = min(page + kPageTokens, end) - key;
      const char* values = head.vector(call.values, key);
      const int64_t ahead_bytes = head.ahead_bytes(values, call.keys, key + kAttentionStepKeys);
      add_product<kStorage, kInMemory>(
          {out.sums, head_dim, scores + key - first, kAttentionStepKeys, 1, values, head_dim, keys, ahead_bytes}, count,
          call.value_dim);
    }
  }
}

template <Storage kStorage>
ALWAYS_INLINE void widen_part(const char* source, int width, float scale, float* out) {
  const int whole = width / kLanes * kLanes;
  for (int dim = 0; dim < whole; dim += kLanes) store(out + dim, load_floats<kStorage>(source, dim) * scale);
  if (whole == width) return;
  float rest[kLanes] = {};
  std::memcpy(rest, source + bytes_of(kStorage, whole), bytes_of(kStorage, width - whole));
  store(rest, load_floats<kStorage>(rest, 0) * scale);
  std::memcpy(out + whole, rest, (width - whole) * sizeof(float));
}

// Copies keys or values to floats, [keys, head_dim], and asks for the next step's.
template <Storage kStorage>
void widen_vectors(const Head<kStorage> head, const char* cache, const float* scales, int first, int end, float* out) {
  const Attention& call = head.call;
  const int head_dim = call.head_dim, cut = kIsScaled<kStorage> && call.is_latent ? call.value_dim : 0;
  for (int key = first; key < end; ++key, out += head_dim) {
    const char* source = head.vector(cache, key);
    const int64_t ahead_bytes = head.ahead_bytes(source, cache, key + kAttentionStepKeys);
    for (int at = 0; at < head.vector_bytes(); at += kCacheLineBytes) prefetch(source, ahead_bytes + at);
    if (cut) widen_part<kStorage>(source, cut, call.value_scales[head.slot(key)], out);
    const float scale = kIsScaled<kStorage> ? scales[head.slot(key)] : 1.0f;
    widen_part<kStorage>(source + bytes_of(kStorage, cut), head_dim - cut, scale, out + cut);
  }
}

// Arrays whose last axis is the query.
struct alignas(kCacheLineBytes) QueryColumns {
  float scores[kAttentionStepKeys][kMaxTaskQueries];
  float maxima[kMaxTaskQueries];
  float totals[kMaxTaskQueries];
  int32_t positions[kMaxTaskQueries];
  int32_t horizons[kMaxTaskQueries];
};

// Turns the scores of keys `first` to `end` into weights, for the queries of one vector.
inline void weigh_columns(QueryColumns& state, int column, int first, int end, const Attention& call, float* sums) {
  const Ints positions = load<Ints>(state.positions + column), horizons = load<Ints>(state.horizons + column);
  if (end - 1 > horizons[0] || positions[kLanes - 1] - first >= call.window) {
    for (int key = first; key < end; ++key) {
      float* scores = state.scores[key - first] + column;
      const Ints is_seen = (horizons >= key) & (positions - key < call.window);
      store(scores, is_seen ? load<Floats>(scores) : splat(kHidden));
    }
  }
  const Floats old_maxima = load<Floats>(state.maxima + column);
  Floats maxima = old_maxima, added{};
  for (int key = 0; key < end - first; ++key) maxima = max(maxima, load<Floats>(state.scores[key] + column));
  for (int key = 0; key < end - first; ++key) {
    const Floats weights = exp2(load<Floats>(state.scores[key] + column) - maxima);
    store(state.scores[key] + column, weights);
    added += weights;
  }
  const Floats decay = exp2(old_maxima - maxima);
  store(state.maxima + column, maxima);
  store(state.totals + column, load<Floats>(state.totals + column) * decay + added);
  for (float* sum = sums + column; sum < sums + call.value_dim * kMaxTaskQueries; sum += kMaxTaskQueries) {
    store(sum, load<Floats>(sum) * decay);
  }
}

template <Storage kStorage>
void attend_many(const Head<kStorage> head, const PartialAttention& out, float* workspace) {
  static_assert(kAttentionStepKeys <= kMaxTaskQueries, "the workspace's last third holds a step's keys or values");
  constexpr int kStride = kMaxTaskQueries;
  const Attention& call = head.call;
  const AttentionTask& task = head.task;
  const int head_dim = call.head_dim, columns = (task.queries + kLanes - 1) / kLanes * kLanes;
  float* const queries = workspace;                  // [head_dim, kStride]
  float* const sums = queries + head_dim * kStride;  // [head_dim, kStride]
  float* const vectors = sums + head_dim * kStride;  // [keys, head_dim]

  QueryColumns state;
  std::memset(sums, 0, head_dim * kStride * sizeof(float));
  for (int column = 0; column < columns; ++column) {
    const int query = min(column, task.queries - 1);
    const float *source = head.query(query), factor = call.scale * kLog2E;
    for (int dim = 0; dim < head_dim; ++dim) queries[dim * kStride + column] = source[dim] * factor;
    state.maxima[column] = kNoMaximum, state.totals[column] = 0;
    state.positions[column] = head.position(query), state.horizons[column] = head.horizon(query);
  }

  for (int first = task.first_key; first < task.end_key; first += kAttentionStepKeys) {
    const int end = min(first + kAttentionStepKeys, task.end_key), keys = end - first;
    widen_vectors(head, call.keys, call.key_scales, first, end, vectors);
    std::memset(state.scores, 0, keys * sizeof state.scores[0]);
    add_product({state.scores[0], kStride, vectors, head_dim, 1, queries, kStride, head_dim}, keys, columns);
    for (int key = 0; call.soft_cap && key < keys; ++key) cap_scores(state.scores[key], columns, call.soft_cap);
    for (int query = 0; call.bias_extent && query < task.queries; ++query) {
      head.add_bias(query, first, end, reinterpret_cast<float*>(state.scores) + query, kStride);
    }
    for (int column = 0; column < columns; column += kLanes) weigh_columns(state, column, first, end, call, sums);
    if (!call.is_latent) widen_vectors(head, call.values, call.value_scales, first, end, vectors);
    add_product({sums, kStride, vectors, 1, head_dim, state.scores, kStride, keys}, call.value_dim, columns);
  }

  for (int query = 0; query < task.queries; ++query) {
    out.maxima[query] = state.maxima[query], out.totals[query] = state.totals[query];
    for (int dim = 0; dim < head_dim; ++dim) out.sums[query * head_dim + dim] = sums[dim * kStride + query];
  }
}

inline void attend(const Attention& call, const AttentionTask& task, const PartialAttention& out, float* workspace) {
  const auto run = [&](auto storage) {
    const Head<storage> head{call, task};
    const int most = call.head_dim >= kWideHead ? kMaxFewQueries : kMaxFewNarrowQueries;
    const bool few = task.queries <= most && call.head_dim % kLanes == 0 && call.value_dim % kLanes == 0;
    // The loops for few queries take a whole page at a time.
    few && !call.is_listed ? attend_few(head, out, workspace) : attend_many(head, out, workspace);
  };
  call.storage == Storage::kInt4 ? run(Stored<Storage::kInt4>{}) : with_cache_type(call.storage, run);
}

}  // namespace jaxinfer::JAXINFER_ISA
