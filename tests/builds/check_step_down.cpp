// Offers "auto" sets with one broken kernel each, and prints the warnings with which it passes them
// over. Meanwhile another thread has faults of its own, which its own handler must get.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <thread>

#include "runtime/dispatch.h"

using namespace paddock;

namespace {

constexpr int kF16 = static_cast<int>(Format::f16), kFp4 = static_cast<int>(Format::fp4);

constexpr int kKvF16 = static_cast<int>(KvFormat::f16);

void touch_forbidden_page() {
  static void* page = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *static_cast<volatile char*>(page) = 1;
}

// As a container's seccomp profile might.
void refuse_amx() {
  sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_arch_prctl, 0, 1),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const sock_fprog filter{std::size(rules), rules};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

sigjmp_buf recovery;

void fault_and_recover() {
  if (!sigsetjmp(recovery, 1)) touch_forbidden_page();
  std::puts("a handler of the process got its fault");
}

}  // namespace

int main() {
  std::vector<InstructionSet> sets;
  const auto add = [&](const char* name) -> KernelSet& {
    return sets.emplace_back(InstructionSet{name, kPortable}).kernels;
  };
  refuse_amx();
  add("amx");
  add("illegal").linear.by_format[kFp4].multiply = [](const LinearTask&) { asm volatile("ud2"); };
  add("wild").attention.by_format[kKvF16].finish = [](const AttentionTask&) {
    touch_forbidden_page();
  };
  add("confused").linear.by_format[kFp4] =
      kPortable.linear.by_format[static_cast<int>(Format::int4)];
  add("forgetful").linear.by_format[kF16].multiply = [](const LinearTask& task) {
    LinearTask afresh = task;
    afresh.is_first = true;
    kPortable.linear.by_format[kF16].multiply(afresh);
  };
  add("one-bit").linear.by_format[kF16].multiply = [](const LinearTask& task) {
    kPortable.linear.by_format[kF16].multiply(task);
    if (task.end_row == 1) *task.output = std::nextafter(*task.output, 0.0f);
  };
  add("short-sighted").attention.by_format[kKvF16].attend = [](const AttentionTask& task) {
    AttentionTask narrower = task;
    --narrower.mask.window;
    kPortable.attention.by_format[kKvF16].attend(narrower);
  };
  add("inexact").maximum = [](const float* values, int count) {
    return kPortable.maximum(values, count) + 0.001f;
  };
  add("sound").maximum = [](const float* values, int count) {
    std::thread(fault_and_recover).join();
    return kPortable.maximum(values, count);
  };

  signal(SIGSEGV, [](int) { siglongjmp(recovery, 1); });
  for (const std::string& warning : enable_instruction_set("auto", sets).warnings) {
    std::puts(warning.c_str());
  }
  fault_and_recover();
}
