// Runs kernel calls without XLA, so that another architecture's can be checked under an emulator.
// Each call on standard input is a list of fields, each an int64 or an int64 length and that many bytes: the kernel's
// number, the result's bytes, the scratch bytes, the record, the number of operands, and the operands.
// Results go to standard output, and a recurrence's is followed by its state.
#include <cstdio>
#include <vector>

#include "dispatch.h"
#include "thread_pool.h"

using namespace jaxinfer;

// In the order of FFI_TARGETS in library.py.
constexpr decltype(&matmul) kKernels[] = {matmul, paged_attention, recurrence, choose_groups};
constexpr int kStateOperand = 5;

static int64_t read_number() {
  int64_t number;
  return std::fread(&number, sizeof number, 1, stdin) == 1 ? number : -1;
}

static std::vector<char> read_bytes() {
  std::vector<char> bytes(read_number());
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), stdin));
  return bytes;
}

static Buffer buffer_of(std::vector<char>& bytes) { return {bytes.data(), static_cast<int64_t>(bytes.size())}; }

int main(int count, char** arguments) {
  if (count != 2 || !use_instruction_set(arguments[1])) {
    std::fputs("usage: replay INSTRUCTION_SET, one that this CPU has\n", stderr);
    return 2;
  }
  set_thread_count(3);
  for (int64_t number; (number = read_number()) >= 0;) {
    std::vector<char> result(read_number(), '\xFF'), scratch(read_number(), '\xFF'), record = read_bytes();
    std::vector<std::vector<char>> arrays(read_number());
    std::vector<Buffer> operands;
    for (std::vector<char>& array : arrays) operands.push_back(buffer_of(array = read_bytes()));
    const auto kernel = kKernels[number];
    float* floats = reinterpret_cast<float*>(result.data());
    if (const char* error = kernel(record.data(), operands.data(), floats, buffer_of(scratch))) {
      std::fprintf(stderr, "%s\n", error);
      return 1;
    }
    std::fwrite(result.data(), 1, result.size(), stdout);
    if (kernel == recurrence) std::fwrite(arrays[kStateOperand].data(), 1, arrays[kStateOperand].size(), stdout);
  }
}
