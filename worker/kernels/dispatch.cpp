#include "dispatch.h"

#include <stdexcept>

namespace paddock {

std::vector<const KernelSet*> usable_kernel_sets() {
  std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
  // These also check that the operating system saves the registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("f16c");
#if defined(PADDOCK_AVX512_MODEL)
  const bool avx512 = true, bf16 = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool bf16 = __builtin_cpu_supports("avx512bf16");
#endif
  if (avx512 && bf16) sets.push_back(&kAvx512Bf16Kernels);
  if (avx512) sets.push_back(&kAvx512Kernels);
  if (avx2) sets.push_back(&kAvx2Kernels);
#endif
  sets.push_back(&kPortableKernels);
  return sets;
}

const KernelSet& find_kernel_set(const std::string& name) {
  std::string offered;
  for (const KernelSet* set : usable_kernel_sets()) {
    if (name == "auto" || name == set->name) return *set;
    offered += std::string(offered.empty() ? "" : ", ") + set->name;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set '" + name + "'; it offers " +
                              offered);
}

}  // namespace paddock
