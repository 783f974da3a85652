// Every thread must treat subnormals alike, whatever a library has done to the caller's mode.
#pragma once

#include <cstdint>

namespace paddock {

// While it lives, this thread rounds to nearest and flushes subnormals to zero, since some CPUs
// take a hundred cycles over each.
class FloatMode {
 public:
  FloatMode() { write(kOurs); }
  ~FloatMode() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kOurs = 0x9FC0;
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kOurs = 1 << 24;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kOurs = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif

  const uint64_t saved_ = read();
};

}  // namespace paddock
