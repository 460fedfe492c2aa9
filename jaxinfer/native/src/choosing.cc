// Chooses each token's best groups of keys, a few rows at a time: threads share the scoring, and then take a row each.
#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "dispatch.h"
#include "thread_pool.h"

namespace jaxinfer {
namespace {

constexpr int kTaskGroups = 256;

int group_of(Rank rank) { return ~static_cast<uint32_t>(rank); }

}  // namespace

const char* choose_groups(const void* record, const Buffer* operands, float* result, Buffer scratch) {
  Choosing call{*static_cast<const ChoosingRecord*>(record), static_cast<const float*>(operands[0].data),
                static_cast<const char*>(operands[4].data), nullptr};
  if (call.storage == Storage::kInt8) call.key_scales = static_cast<const float*>(operands[5].data);
  const auto* page_table = static_cast<const int32_t*>(operands[1].data);
  const auto* sequences = static_cast<const int32_t*>(operands[2].data);
  const auto* group_counts = static_cast<const int32_t*>(operands[3].data);
  const auto pages_of = [&](int row) { return page_table + int64_t{sequences[row]} * call.max_pages; };
  const auto outside_pool = [&](int32_t page) { return page < 0 || page >= call.pool_pages; };

  std::vector<int> busy_rows;
  int longest = 0;
  for (int row = 0; row < call.tokens; ++row) {
    float* const best = result + int64_t{row} * call.chosen;
    std::iota(best, best + call.chosen, 0.0f);
    if (group_counts[row] <= call.chosen) continue;
    const int64_t pages = (int64_t{group_counts[row]} * call.group_tokens - 1) / kPageTokens + 1;
    if (sequences[row] < 0 || sequences[row] >= call.sequences) return "a row's sequence has no page table";
    if (pages > call.max_pages) return "a row has more groups than its page table";
    if (std::any_of(pages_of(row), pages_of(row) + pages, outside_pool)) return "a page is outside the pool";
    busy_rows.push_back(row);
    longest = std::max(longest, group_counts[row]);
  }
  if (busy_rows.empty()) return nullptr;

  const InstructionSet& loops = instruction_set();
  const int64_t turn_rows = scratch.bytes / sizeof(Rank) / longest, row_tasks = (longest - 1) / kTaskGroups + 1;
  if (turn_rows == 0) return "the scratch does not hold one row's scores";
  const auto ranks_of = [&](int64_t lane) { return static_cast<Rank*>(scratch.data) + lane * longest; };
  for (int64_t done = 0; done < int64_t(busy_rows.size()); done += turn_rows) {
    const int64_t lanes = std::min<int64_t>(turn_rows, busy_rows.size() - done);
    // Neighbouring items are rows that read the same keys, if they are of one sequence.
    parallel_for(lanes * row_tasks, Sharing::kInRuns, [&](int64_t item) {
      const int row = busy_rows[done + item % lanes], first = item / lanes * kTaskGroups;
      const int end = std::min(first + kTaskGroups, group_counts[row]);
      loops.rank_groups(call, {pages_of(row), row, first, end}, ranks_of(item % lanes));
    });
    parallel_for(lanes, Sharing::kOneByOne, [&](int64_t lane) {
      const int row = busy_rows[done + lane];
      Rank* const ranks = ranks_of(lane);
      float* const best = result + int64_t{row} * call.chosen;
      std::nth_element(ranks, ranks + call.chosen, ranks + group_counts[row], std::greater<>());
      std::transform(ranks, ranks + call.chosen, best, group_of);
      std::sort(best, best + call.chosen);
    });
  }
  return nullptr;
}

}  // namespace jaxinfer
