// Parallel loops. The caller works too, and waits only for items that another thread has already begun.
#pragma once

#include <cstdint>

namespace jaxinfer {

// Counts the caller. Helpers start at the first loop that needs them.
void set_thread_count(int threads);
int thread_count();

enum class Sharing {
  kCallerOnly,  // Too little work to be worth telling anyone.
  kOneByOne,    // Items of unequal cost.
  kInRuns,      // Equal items that are best read in order: long runs first, single items last.
};

using LoopBody = void (*)(const void* context, int64_t item);
void run_loop(int64_t items, LoopBody body, const void* context, bool in_runs);

template <class Body>
void parallel_for(int64_t items, Sharing sharing, const Body& body) {
  if (sharing == Sharing::kCallerOnly || items < 2) {
    for (int64_t item = 0; item < items; ++item) body(item);
    return;
  }
  const LoopBody call = [](const void* context, int64_t item) { (*static_cast<const Body*>(context))(item); };
  run_loop(items, call, &body, sharing == Sharing::kInRuns);
}

}  // namespace jaxinfer
