// What the shared library exports: handlers for XLA, and plain functions for ctypes.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <vector>

#include "dispatch.h"
#include "thread_pool.h"
#include "xla/ffi/api/ffi.h"

namespace jaxinfer {
namespace {

namespace ffi = xla::ffi;
using Clock = std::chrono::steady_clock;

std::atomic<int64_t> matmul_nanoseconds{0};
std::atomic<int64_t> attention_nanoseconds{0};

Buffer buffer_of(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), static_cast<int64_t>(buffer.size_bytes())};
}

// XLA maps a large workspace anew for each program, and faulting it in by small pages takes a tenth of a prompt's time.
// Only pages that lie wholly within the buffer are asked for, so the plan counts them.
void ask_for_huge_pages([[maybe_unused]] Buffer buffer) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePageBytes = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(buffer.data) % kHugePageBytes;
  const int64_t pages = (buffer.bytes - skipped) / kHugePageBytes;
  if (pages > 0) madvise(static_cast<char*>(buffer.data) + skipped, pages * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

// Any further result is an operand that the kernel updates in place.
template <auto kKernel, std::atomic<int64_t>& kNanoseconds>
ffi::Error handle(ffi::Span<const int32_t> record, ffi::RemainingArgs arguments, ffi::ResultBuffer<ffi::F32> result,
                  ffi::Result<ffi::AnyBuffer> scratch, ffi::RemainingRets) {
  const Clock::time_point start = Clock::now();
  std::vector<Buffer> operands(arguments.size());
  for (size_t index = 0; index < operands.size(); ++index) {
    operands[index] = buffer_of(*arguments.get<ffi::AnyBuffer>(index));
  }
  ask_for_huge_pages({result->untyped_data(), static_cast<int64_t>(result->size_bytes())});
  ask_for_huge_pages(buffer_of(*scratch));
  const char* error = kKernel(record.begin(), operands.data(), result->typed_data(), buffer_of(*scratch));
  kNanoseconds += std::chrono::nanoseconds(Clock::now() - start).count();
  return error ? ffi::Error::InvalidArgument(error) : ffi::Error::Success();
}

auto binding() {
  return ffi::Ffi::Bind()
      .Attr<ffi::Span<const int32_t>>("record")
      .RemainingArgs()
      .Ret<ffi::Buffer<ffi::F32>>()
      .Ret<ffi::AnyBuffer>()
      .RemainingRets();
}

constexpr auto handle_matmul = handle<matmul, matmul_nanoseconds>;
constexpr auto handle_attention = handle<paged_attention, attention_nanoseconds>;
constexpr auto handle_choosing = handle<choose_groups, attention_nanoseconds>;
// A recurrence stands where attention would, and is timed with it.
constexpr auto handle_recurrence = handle<recurrence, attention_nanoseconds>;

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_matmul, handle_matmul, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_paged_attention, handle_attention, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_choose_groups, handle_choosing, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_recurrence, handle_recurrence, binding());

extern "C" {

int jaxinfer_record_version() { return kRecordVersion; }
const char* jaxinfer_supported_instruction_set(int rank) { return supported_instruction_set(rank); }
bool jaxinfer_use_instruction_set(const char* name) { return use_instruction_set(name); }
void jaxinfer_set_thread_count(int threads) { set_thread_count(threads); }
int64_t jaxinfer_matmul_nanoseconds() { return matmul_nanoseconds; }
int64_t jaxinfer_attention_nanoseconds() { return attention_nanoseconds; }

// A matmul without XLA, so that a plan can time one before JAX starts. Returns null, or what is wrong.
const char* jaxinfer_matmul_directly(const void* record, const Buffer* operands, float* result, void* scratch,
                                     int64_t scratch_bytes) {
  return matmul(record, operands, result, {scratch, scratch_bytes});
}

// Reads whole mebibytes on every thread, in that many streams each. The checksum keeps the reads from being optimized
// away.
uint32_t jaxinfer_read_memory(const char* data, int64_t mebibytes, int streams) {
  std::atomic<uint32_t> checksum{0};
  parallel_for(mebibytes, Sharing::kInRuns,
               [&](int64_t item) { checksum += instruction_set().read_memory(data + (item << 20), 1 << 20, streams); });
  return checksum;
}

}  // extern "C"

#pragma GCC visibility pop

}  // namespace jaxinfer
