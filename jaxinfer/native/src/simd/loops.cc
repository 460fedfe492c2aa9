// One instruction set's inner loops. CMakeLists.txt compiles this file once for each.
#include "attention_task.h"
#include "matmul_task.h"

namespace jaxinfer::JAXINFER_ISA {

// Several prefetched streams at once: on some CPUs one alone leaves bandwidth unused.
static uint32_t read_memory(const char* data, int64_t bytes) {
  constexpr int kStreams = 4, kAheadBytes = 2048;
  const int64_t stream_bytes = bytes / kStreams;
  Words sum{};
  for (int64_t offset = 0; offset < stream_bytes; offset += kCacheLineBytes) {
    UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const char* line = data + stream * stream_bytes + offset;
      __builtin_prefetch(line + kAheadBytes);
      sum += load<Words>(line);
    }
  }
  return sum_lanes(Ints(sum));
}

extern const InstructionSet kLoops{pack_row, multiply, attend, read_memory};

}  // namespace jaxinfer::JAXINFER_ISA
