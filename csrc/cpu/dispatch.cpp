#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>

namespace focusops::cpu {

#define FOCUSOPS_DECLARE_KERNEL_TABLE(isa) \
  namespace isa {                          \
  extern const KernelTable kKernelTable;   \
  }
FOCUSOPS_DECLARE_KERNEL_TABLE(sse2)
FOCUSOPS_DECLARE_KERNEL_TABLE(avx2)
FOCUSOPS_DECLARE_KERNEL_TABLE(avx512)
FOCUSOPS_DECLARE_KERNEL_TABLE(neon)

namespace {

struct Target {
  std::string name;
  const KernelTable* kernel_table;
};

// The features tested here match the flags in CMakeLists.txt. Every CPU with AVX2 has F16C.
std::vector<Target> get_supported_targets() {
#ifdef __x86_64__
  __builtin_cpu_init();
  std::vector<Target> targets{{.name = "sse2", .kernel_table = &sse2::kKernelTable}};
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2"))
    return targets;
  targets.push_back({.name = "avx2", .kernel_table = &avx2::kKernelTable});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    targets.push_back({.name = "avx512", .kernel_table = &avx512::kKernelTable});
  return targets;
#else
  return {{.name = "neon", .kernel_table = &neon::kKernelTable}};
#endif
}

const std::vector<Target> supported_targets = get_supported_targets();
std::atomic<const Target*> selected_target{&supported_targets.back()};

}  // namespace

std::vector<std::string> get_supported_instruction_sets() {
  std::vector<std::string> names;
  for (const Target& target : supported_targets) names.push_back(target.name);
  return names;
}

std::string get_instruction_set() { return selected_target.load()->name; }

void select_instruction_set(const std::string& name) {
  std::string choices;
  for (const Target& target : supported_targets) {
    if (target.name == name) {
      selected_target = &target;
      return;
    }
    choices += (choices.empty() ? "'" : ", '") + target.name + "'";
  }
  throw std::invalid_argument("the instruction set must be one of " + choices +
                              " on this CPU, got '" + name + "'");
}

const KernelTable& get_kernel_table() { return *selected_target.load()->kernel_table; }

}  // namespace focusops::cpu
