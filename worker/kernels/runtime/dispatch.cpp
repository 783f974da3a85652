#include "runtime/dispatch.h"

#include <algorithm>
#include <cerrno>
#include <stdexcept>

#include "self_check/self_check.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#endif

namespace paddock {
namespace {

using Sets = std::vector<InstructionSet>;

// Adds a set that is the last one, with some of its kernels replaced.
[[maybe_unused]] void upgrade(Sets& sets, const char* name, const Upgrade& better) {
  KernelSet kernels = sets.back().kernels;
  for (int format = 0; format < kFormatCount; ++format) {
    const LinearKernel& kernel = better.linear.by_format[format];
    if (kernel.multiply) kernels.linear.by_format[format] = kernel;
  }
  for (int format = 0; format < kKvFormats; ++format) {
    const AttentionKernel& kernel = better.attention.by_format[format];
    if (kernel.attend) kernels.attention.by_format[format] = kernel;
  }
  if (better.latent_levels.attend) kernels.latent.of_levels = better.latent_levels;
  sets.push_back({name, kernels});
}

#if defined(__x86_64__)

// CPUID, for features that not every compiler knows by name.
struct Features {
  explicit Features(int leaf, int subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

void add_native_sets(Sets& sets) {
  // The built-in also checks that the operating system saves the registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  if (!(Features(1).ecx & bit_F16C)) return;
  sets.push_back({"avx2", kAvx2});
  if (Features(7, 1).eax >> 4 & 1) upgrade(sets, "avx2-vnni", kAvx2Vnni);

  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return;
  }
  sets.push_back({"avx512", kAvx512});
  if (!__builtin_cpu_supports("avx512vnni")) return;
  upgrade(sets, "avx512-vnni", kAvx512Vnni);
  if (!__builtin_cpu_supports("avx512bf16")) return;
  upgrade(sets, "avx512-bf16", kAvx512Bf16);
  // Intel's bf16 dot product is slower than widening and multiplying in f32.
  if (!__builtin_cpu_is("amd")) std::swap(sets.back(), sets.end()[-2]);

  constexpr unsigned kAmxBf16AndTile = 1 << 22 | 1 << 24;
  if ((Features(7).edx & kAmxBf16AndTile) == kAmxBf16AndTile) upgrade(sets, "amx", kAmx);
}

std::string prepare_for(const std::string& name) {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (name != "amx" || !syscall(SYS_arch_prctl, kRequestPermission, kTileData)) return "";
  return errno == ENOSPC ? "a thread of this process has a signal stack too small for AMX"
                         : "the kernel does not permit AMX, which takes Linux 5.16 or later";
}

#elif defined(__aarch64__)

// The longest that we have kernels for and that the CPU reaches, or 0.
int sve_bytes() {
  if (!(getauxval(AT_HWCAP) & HWCAP_SVE)) return 0;
  const int bytes = std::max(0, prctl(PR_SVE_GET_VL)) & PR_SVE_VL_LEN_MASK;
  return bytes >= 64 ? 64 : bytes >= 32 ? 32 : bytes;
}

void add_native_sets(Sets& sets) {
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({"neon", kNeon});
  const int bytes = sve_bytes();
  if (!bytes) return;
  sets.push_back({"sve", bytes == 64 ? kSve512 : bytes == 32 ? kSve256 : kSve128});
  const auto extensions = getauxval(AT_HWCAP2);
  if ((extensions & HWCAP2_SVEBF16) && (extensions & HWCAP2_SVEI8MM)) {
    upgrade(sets, "sve-bf16-i8mm",
            bytes == 64   ? kSveMatrix512
            : bytes == 32 ? kSveMatrix256
                          : kSveMatrix128);
  }
}

// A CPU with some other vector length is set to the next shorter one that we have kernels for.
std::string prepare_for(const std::string& name) {
  const int bytes = sve_bytes();
  if (!name.starts_with("sve") || (prctl(PR_SVE_GET_VL) & PR_SVE_VL_LEN_MASK) == bytes) return "";
  if ((prctl(PR_SVE_SET_VL, bytes) & PR_SVE_VL_LEN_MASK) == bytes) return "";
  return "the kernel refuses to set the SVE vector length";
}

#else

void add_native_sets(Sets&) {}
std::string prepare_for(const std::string&) { return ""; }

#endif

InstructionSet find(const std::string& name, const Sets& offered) {
  std::string names;
  for (const InstructionSet& set : offered) {
    if (name == set.name) return set;
    names += (names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set '" + name + "'; it offers " +
                              names);
}

std::string try_out(const InstructionSet& set) {
  const std::string refusal = prepare_for(set.name);
  return refusal.empty() ? find_defect(set.kernels) : refusal;
}

}  // namespace

std::vector<InstructionSet> usable_instruction_sets() {
  Sets sets{{"portable", kPortable}};
  add_native_sets(sets);
  std::ranges::reverse(sets);
  return sets;
}

InstructionSet enable_instruction_set(const std::string& name, const Sets& offered) {
  std::vector<std::string> warnings;
  for (const InstructionSet& set : name == "auto" ? offered : Sets{find(name, offered)}) {
    const std::string defect = try_out(set);
    if (defect.empty()) {
      for (std::string& warning : warnings) warning += "; using " + set.name + " instead";
      return {set.name, set.kernels, warnings};
    }
    warnings.push_back("the instruction set '" + set.name + "' fails its self-check: " + defect);
  }
  throw std::runtime_error(warnings.back());
}

// Zen 5 gains 5 to 12% with integer weights. It has not been tried on other CPUs with AVX-512.
bool prefers_fetching_to_l1() {
#if defined(__x86_64__)
  constexpr unsigned kZen5 = 0x1A;
  const unsigned signature = Features(1).eax;
  return Features(0).ebx == signature_AMD_ebx &&
         (signature >> 8 & 0xF) + (signature >> 20 & 0xFF) >= kZen5;
#else
  return false;
#endif
}

std::string check_instruction_set(const std::string& name) {
  return try_out(find(name, usable_instruction_sets()));
}

}  // namespace paddock
