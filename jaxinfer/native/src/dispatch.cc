#include "dispatch.h"

#include <atomic>
#include <cstring>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jaxinfer {

// clang-format off
namespace avx512_vnni { extern const InstructionSet kLoops; }
namespace avx512 { extern const InstructionSet kLoops; }
namespace avx2 { extern const InstructionSet kLoops; }
namespace neon_dotprod { extern const InstructionSet kLoops; }
namespace neon { extern const InstructionSet kLoops; }
// clang-format on

namespace {

struct Choice {
  const char* name;
  const InstructionSet* loops;
};

std::vector<Choice> detect() {
  std::vector<Choice> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back({"avx512_vnni", &avx512_vnni::kLoops});
  if (has_avx512) found.push_back({"avx512", &avx512::kLoops});
  if (has_avx2) found.push_back({"avx2", &avx2::kLoops});
#else
#if defined(__APPLE__)
  const bool has_dotprod = true;
#elif defined(__linux__)
  const bool has_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  const bool has_dotprod = false;
#endif
  if (has_dotprod) found.push_back({"neon_dotprod", &neon_dotprod::kLoops});
  found.push_back({"neon", &neon::kLoops});
#endif
  return found;
}

const std::vector<Choice> supported = detect();
std::atomic<const InstructionSet*> chosen{nullptr};

}  // namespace

const char* supported_instruction_set(int rank) {
  return rank < static_cast<int>(supported.size()) ? supported[rank].name : nullptr;
}

bool use_instruction_set(const char* name) {
  for (const Choice& choice : supported) {
    if (std::strcmp(choice.name, name) != 0) continue;
    chosen = choice.loops;
    return true;
  }
  return false;
}

const InstructionSet& instruction_set() { return *chosen; }

}  // namespace jaxinfer
