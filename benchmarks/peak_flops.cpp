// Answers each line of its input with one short measurement of the allowed cores' f32 GFLOP/s.
// Build it for this very CPU, with -O2 -march=native -ffp-contract=fast.
#include <sched.h>

#include <chrono>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));

constexpr int kChains = 12;
constexpr long kTurns = 30'000'000;
volatile double sink;

std::vector<int> allowed_cpus() {
  cpu_set_t mask;
  sched_getaffinity(0, sizeof mask, &mask);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

// The seconds that it takes to run work() on every CPU at once.
template <class Work>
double time_on(const std::vector<int>& cpus, Work work) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> threads;
  for (size_t index = 0; index < cpus.size(); ++index) {
    threads.emplace_back([&, index] {
      cpu_set_t mask{};
      CPU_SET(cpus[index], &mask);
      sched_setaffinity(0, sizeof mask, &mask);
      work();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void multiply_and_add() {
  Floats sums[kChains];
  const Floats factor = Floats{} + static_cast<float>(sink * 0 + 0.5);
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = factor * static_cast<float>(chain);
  for (long turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 16
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
#pragma GCC unroll 16
  for (const Floats& sum : sums) sink = sum[0];
}

}  // namespace

int main() {
  const std::vector<int> cpus = allowed_cpus();
  const double operations = 2.0 * cpus.size() * kTurns * kChains * kBytes / sizeof(float);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << operations / time_on(cpus, multiply_and_add) / 1e9 << std::endl;
  }
}
