// Shares paged attention among threads: by sequence, KV head and run of queries, and by range of keys if that is too
// few.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "dispatch.h"
#include "thread_pool.h"

namespace jaxinfer {
namespace {

constexpr int64_t kMinSharedProducts = 1 << 15;
constexpr int kTasksPerThread = 4;
constexpr int kMinSplitKeys = 256;

// The same task for every KV head. If its keys are split, each range leaves a partial result to be merged.
struct QueryRun {
  AttentionTask task;
  int splits = 1;
  int64_t first_partial_float = 0;

  int keys() const { return task.end_key - task.first_key; }
  int64_t cost() const { return int64_t{keys()} * (task.queries + 4); }  // Reading a key costs as much as 4 queries.
  int64_t partial_floats(int head_dim) const { return task.queries * (head_dim + 2); }
};

struct Split {
  const QueryRun* run;
  int index;
};

PartialAttention partial_at(float* floats, int queries) { return {floats, floats + queries, floats + 2 * queries}; }

float* thread_workspace(size_t floats) {
  thread_local std::vector<char> bytes;
  bytes.resize(std::max(bytes.size(), floats * sizeof(float) + kCacheLineBytes));
  return reinterpret_cast<float*>(bytes.data() + -reinterpret_cast<uintptr_t>(bytes.data()) % kCacheLineBytes);
}

Attention read_call(const void* record, const Buffer* operands) {
  Attention call{};
  static_cast<AttentionRecord&>(call) = *static_cast<const AttentionRecord*>(record);
  call.queries = static_cast<const float*>(operands[0].data);
  const Buffer* next = operands + 4;
  const auto bytes = [&] { return static_cast<const char*>(next++->data); };
  const auto floats = [&] { return static_cast<const float*>(next++->data); };
  call.keys = bytes();
  call.values = call.is_latent ? call.keys : bytes();
  if (call.storage == Storage::kInt8 || call.storage == Storage::kInt4) {
    call.key_scales = floats();
    call.value_scales = call.is_latent && call.value_dim == call.head_dim ? call.key_scales : floats();
  }
  if (call.has_sinks) call.sinks = floats();
  if (call.bias_extent) call.relative_bias = floats();
  if (call.has_horizons) call.horizons = static_cast<const int32_t*>(next->data);
  return call;
}

const char* list_runs(const Attention& call, const Buffer* operands, std::vector<QueryRun>& runs) {
  const auto* page_table = static_cast<const int32_t*>(operands[1].data);
  const auto* query_starts = static_cast<const int32_t*>(operands[2].data);
  const auto* context_lengths = static_cast<const int32_t*>(operands[3].data);
  const int group = call.heads / call.kv_heads, entry_tokens = call.is_listed ? 1 : kPageTokens;
  const int64_t pool_entries = int64_t{call.pool_pages} * kPageTokens / entry_tokens;
  if (query_starts[0] != 0) return "query_starts does not begin with 0";
  for (int sequence = 0; sequence < call.sequences; ++sequence) {
    const int start = query_starts[sequence], end = query_starts[sequence + 1], context = context_lengths[sequence];
    if (end < start || end > call.tokens) return "query_starts falls, or passes the last query";
    if (end == start) continue;
    if (context < end - start) return "a sequence has more queries than context";
    if (context > int64_t{call.max_pages} * entry_tokens) return "a context is longer than its page table";

    const int32_t* pages = page_table + int64_t{sequence} * call.max_pages;
    const auto outside_pool = [&](int32_t page) { return page < 0 || page >= pool_entries; };
    if (std::any_of(pages, pages + (context - 1) / entry_tokens + 1, outside_pool)) return "a page is outside the pool";

    const int position = context - (end - start), queries = (end - start) * group;
    for (int row = start, least = 0; call.has_horizons && row < end; least = call.horizons[row++]) {
      const int horizon = call.horizons[row];
      if (horizon < std::max(least, position + row - start) || horizon >= context) return "a horizon is out of place";
    }
    for (int first = 0; first < queries; first += kMaxTaskQueries) {
      const int count = std::min(kMaxTaskQueries, queries - first);
      const int first_key = std::max(0, position + first / group - call.window + 1);
      const int last_row = (first + count - 1) / group;
      const int end_key = (call.has_horizons ? call.horizons[start + last_row] : position + last_row) + 1;
      runs.push_back({{pages, 0, start, position, first, count, first_key, end_key}});
    }
  }
  return nullptr;
}

// Merges `count` partial results that lie one after another, and divides.
void write_result(const Attention& call, const AttentionTask& task, float* partials, int count, float* result) {
  const int group = call.heads / call.kv_heads, head_dim = call.head_dim;
  const auto part = [&](int index) {
    return partial_at(partials + index * task.queries * (head_dim + 2), task.queries);
  };
  for (int query = 0; query < task.queries; ++query) {
    const int number = task.first_query + query;
    const int64_t token = task.first_token + number / group;
    const int64_t row = token * call.heads + task.kv_head * group + number % group;

    const float sink = call.has_sinks ? call.sinks[row] * kLog2E : -INFINITY;
    float maximum = sink;
    for (int index = 0; index < count; ++index) maximum = std::max(maximum, part(index).maxima[query]);
    const bool is_alone = count == 1 && !call.has_sinks;
    const auto share = [&](int index) { return is_alone ? 1 : std::exp2(part(index).maxima[query] - maximum); };
    float total = call.has_sinks ? std::exp2(sink - maximum) : 0;
    for (int index = 0; index < count; ++index) total += share(index) * part(index).totals[query];

    float* out = result + row * call.value_dim;
    std::fill_n(out, call.value_dim, 0.0f);
    for (int index = 0; index < count; ++index) {
      const float factor = share(index) / total;
      const float* sums = part(index).sums + query * head_dim;
      for (int dim = 0; dim < call.value_dim; ++dim) out[dim] += factor * sums[dim];
    }
  }
}

}  // namespace

const char* paged_attention(const void* record, const Buffer* operands, float* result, Buffer) {
  const Attention call = read_call(record, operands);
  std::vector<QueryRun> runs;
  if (const char* error = list_runs(call, operands, runs)) return error;

  const int64_t token_floats = int64_t{call.heads} * call.value_dim;
  const int live_tokens = static_cast<const int32_t*>(operands[2].data)[call.sequences];
  std::memset(result + live_tokens * token_floats, 0, (call.tokens - live_tokens) * token_floats * sizeof(float));

  // The dearest go first, so that threads finish together.
  std::sort(runs.begin(), runs.end(), [](const QueryRun& a, const QueryRun& b) { return a.cost() > b.cost(); });
  int64_t cost = 0;
  for (const QueryRun& run : runs) cost += run.cost() * call.kv_heads;

  // Only a task that is dearer than a thread's fair share is split, so partial results take little memory.
  std::vector<Split> splits;
  int64_t partial_floats = 0, split_runs = 0;
  for (QueryRun& run : runs) {
    const int64_t wanted = (run.cost() * kTasksPerThread * thread_count() + cost - 1) / cost;
    run.splits = std::max<int64_t>(1, std::min<int64_t>(wanted, run.keys() / kMinSplitKeys));
    for (int index = 0; index < run.splits; ++index) splits.push_back({&run, index});
    if (run.splits == 1) continue;
    run.first_partial_float = partial_floats;
    partial_floats += run.partial_floats(call.head_dim) * run.splits * call.kv_heads;
    split_runs = &run - runs.data() + 1;
  }
  const std::unique_ptr<float[]> partials(new float[partial_floats]);
  const auto partials_of = [&](const QueryRun& run, int kv_head) {
    return partials.get() + run.first_partial_float + kv_head * run.splits * run.partial_floats(call.head_dim);
  };

  const InstructionSet& loops = instruction_set();
  const Sharing sharing = cost * call.head_dim >= kMinSharedProducts ? Sharing::kOneByOne : Sharing::kCallerOnly;
  parallel_for(splits.size() * call.kv_heads, sharing, [&](int64_t item) {
    const auto [run, index] = splits[item / call.kv_heads];
    AttentionTask task = run->task;
    task.kv_head = item % call.kv_heads;
    task.first_key = run->task.first_key + int64_t{run->keys()} * index / run->splits;
    task.end_key = run->task.first_key + int64_t{run->keys()} * (index + 1) / run->splits;

    const int loop_floats = 3 * call.head_dim * kMaxTaskQueries;
    float* workspace = thread_workspace(loop_floats + (call.head_dim + 2) * kMaxTaskQueries);
    float* partial = run->splits == 1 ? workspace + loop_floats
                                      : partials_of(*run, task.kv_head) + index * run->partial_floats(call.head_dim);
    loops.attend(call, task, partial_at(partial, task.queries), workspace);
    if (run->splits == 1) write_result(call, task, partial, 1, result);
  });

  parallel_for(split_runs * call.kv_heads, sharing, [&](int64_t item) {
    const QueryRun& run = runs[item / call.kv_heads];
    AttentionTask task = run.task;
    task.kv_head = item % call.kv_heads;
    if (run.splits > 1) write_result(call, task, partials_of(run, task.kv_head), run.splits, result);
  });
  return nullptr;
}

}  // namespace jaxinfer
