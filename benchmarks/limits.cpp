// Measures what the allowed cores can do at best. It answers each line of its input, "bandwidth" or
// "flops", with one short measurement, in GB/s or f32 GFLOP/s.
// Build it for this very CPU, with -O2 -march=native -ffp-contract=fast.
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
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
using Words = uint64_t __attribute__((vector_size(kBytes)));

constexpr size_t kBytesPerThread = 512 << 20;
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

// The seconds that it takes to run work(index) on every CPU at once.
template <class Work>
double time_on(const std::vector<int>& cpus, Work work) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> threads;
  for (size_t index = 0; index < cpus.size(); ++index) {
    threads.emplace_back([&, index] {
      cpu_set_t mask{};
      CPU_SET(cpus[index], &mask);
      sched_setaffinity(0, sizeof mask, &mask);
      work(index);
    });
  }
  for (std::thread& thread : threads) thread.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Pattern {
  int streams, look_ahead;
  double seconds = 0;
};

void read_in_streams(const char* memory, int streams, int look_ahead) {
  const size_t length = kBytesPerThread / streams - 4096 - 640;
  Words total{};
  for (size_t at = 0; at < length; at += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      const char* line = memory + stream * length + at;
      if (look_ahead) __builtin_prefetch(line + look_ahead, 0, 2);
      for (int i = 0; i < 64 / kBytes; ++i) total ^= reinterpret_cast<const Words*>(line)[i];
    }
  }
  sink = total[0];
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
  const size_t size = cpus.size() * kBytesPerThread;
  auto* memory = static_cast<char*>(
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  madvise(memory, size, MADV_HUGEPAGE);
  time_on(cpus, [&](int i) { std::memset(memory + i * kBytesPerThread, 1, kBytesPerThread); });

  const auto time_reading = [&](const Pattern& pattern) {
    return time_on(cpus, [&](int i) {
      read_in_streams(memory + i * kBytesPerThread, pattern.streams, pattern.look_ahead);
    });
  };
  std::vector<Pattern> patterns;
  for (int streams : {1, 2, 4, 8}) {
    for (int look_ahead : {0, 256, 512, 2048}) patterns.push_back({streams, look_ahead});
  }
  // In turns, so that the host's moods favour none.
  for (int round = 0; round < 6; ++round) {
    for (Pattern& pattern : patterns) pattern.seconds += time_reading(pattern);
  }
  const Pattern fastest = *std::min_element(patterns.begin(), patterns.end(),
                                            [](auto a, auto b) { return a.seconds < b.seconds; });

  const double operations = 2.0 * cpus.size() * kTurns * kChains * kBytes / sizeof(float);
  for (std::string wish; std::cin >> wish;) {
    const double rate = wish == "bandwidth"
                            ? size / time_reading(fastest)
                            : operations / time_on(cpus, [](int) { multiply_and_add(); });
    std::cout << rate / 1e9 << std::endl;
  }
}
