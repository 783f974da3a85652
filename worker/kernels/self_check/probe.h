// What the probes of the self-check share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <span>
#include <string>

#include "kernel_set.h"
#include "self_check/faults.h"

namespace paddock::self_check {

using Values = std::span<float>;

// Of a result's root mean square. A set may round operands to eight bits, which comes to about a
// third of the second; one product lost from a sum comes to several times as much.
constexpr float kUnrounded = 1e-4f, kRounded = 0.04f;

// One kernel's operands, made up. Each method gives the results of the kernels that it is handed.
class Operands {
 public:
  // The memory is the caller's, so that a fault leaks nothing.
  static constexpr size_t kBytes = 1 << 20;
  explicit Operands(std::byte* memory) : unused_(memory) {}

 protected:
  template <class T>
  std::span<T> zeros(size_t count) {
    unused_ += -reinterpret_cast<uintptr_t>(unused_) % 64;
    const std::span span(reinterpret_cast<T*>(unused_), count);
    std::ranges::fill(span, T{});
    unused_ += span.size_bytes();
    return span;
  }

  float uniform() { return random_() * 0x1p-30f - 1; }

  Values uniform(size_t count) {
    const Values values = zeros<float>(count);
    for (float& value : values) value = uniform();
    return values;
  }

  std::minstd_rand random_;

 private:
  std::byte* unused_;
};

inline bool agree(Values actual, Values wanted, float tolerance) {
  float squares = 0;
  for (float value : wanted) squares += value * value;
  const float most = tolerance * std::sqrt(squares / wanted.size());
  return std::ranges::equal(actual, wanted,
                            [&](float a, float b) { return std::abs(a - b) <= most; });
}

template <class Probe>
const char* compare(Probe probe, const KernelSet& kernels, float tolerance) {
  const Values actual = probe.whole(kernels);
  if (!agree(actual, probe.whole(kPortable), tolerance)) return "disagrees with the portable one";
  if constexpr (requires { probe.in_pieces(kernels); }) {
    if (!std::ranges::equal(actual, probe.in_pieces(kernels))) return "depends on the batch";
  }
  return nullptr;
}

template <class Probe>
std::string try_kernel(const std::string& name, const KernelSet& kernels, float tolerance,
                       auto... format) {
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(Operands::kBytes);
  const char* defect = nullptr;
  const int signal =
      catch_fault([&] { defect = compare(Probe(memory.get(), format...), kernels, tolerance); });
  if (signal) return name + " faults (" + strsignal(signal) + ")";
  return defect ? name + " " + defect : "";
}

// As find_defect, each for one kind of kernel in all its formats.
std::string find_linear_defect(const KernelSet& kernels);
std::string find_attention_defect(const KernelSet& kernels);
std::string find_latent_defect(const KernelSet& kernels);

}  // namespace paddock::self_check
