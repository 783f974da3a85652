#include "probes/probes.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "runtime/require.h"

namespace paddock {
namespace {

using Clock = std::chrono::steady_clock;
constexpr size_t kChunkBytes = 2 << 20, kLine = 64;
constexpr int kMostCursors = 16, kMostLookAhead = 4096;
// Each stream is shorter by this many lines, so that no two meet in one set of a cache.
constexpr size_t kStagger = 74;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

BandwidthProbe::BandwidthProbe(Runtime& runtime, size_t bytes)
    : runtime_(runtime), threads_(runtime.pool.threads()) {
  require(bytes < size_t{1} << 48, "the probe's size is out of range");
  chunks_a_thread_ = std::max<size_t>(1, bytes / threads_ / kChunkBytes);
  memory_ = arena_.allocate<std::byte>(kChunkBytes * threads_ * chunks_a_thread_);
  runtime.pool.run(threads_ * chunks_a_thread_,
                   [&](int chunk) { std::memset(memory_ + chunk * kChunkBytes, 1, kChunkBytes); });
}

double BandwidthProbe::read(int streams, int look_ahead) {
  require(streams > 0 && streams <= kMostCursors && look_ahead >= 0 && look_ahead <= kMostLookAhead,
          "the pattern of reading is out of range");
  const size_t share = chunks_a_thread_ * kChunkBytes, lines = share / kLine / streams - kStagger;
  const auto start = Clock::now();
  runtime_.pool.run(threads_ * chunks_a_thread_, [&](int chunk) {
    const std::byte* own = memory_ + chunk / chunks_a_thread_ * share;
    const size_t part = chunk % chunks_a_thread_, end = lines * (part + 1) / chunks_a_thread_;
    for (size_t line = lines * part / chunks_a_thread_; line < end; ++line) {
      for (int stream = 0; stream < streams; ++stream) {
        const std::byte* at = own + (stream * lines + line) * kLine;
        if (look_ahead) __builtin_prefetch(at + look_ahead, 0, 2);
        // One byte brings its whole line, so the width of a vector does not matter.
        [[maybe_unused]] const std::byte first = *static_cast<const volatile std::byte*>(at);
      }
    }
  });
  return 1.0 * threads_ * streams * lines * kLine / seconds_since(start);
}

double time_barrier(Runtime& runtime, int jobs) {
  require(jobs > 0, "there must be a job to time");
  // The caller would take empty chunks itself, before another thread had seen them.
  constexpr double kChunkSeconds = 50e-6;
  std::vector<double> times(jobs);
  for (double& time : times) {
    const auto start = Clock::now();
    runtime.pool.run(runtime.pool.threads(), [](int) {
      for (const auto begun = Clock::now(); seconds_since(begun) < kChunkSeconds;) continue;
    });
    time = seconds_since(start) - kChunkSeconds;
  }
  std::ranges::nth_element(times, times.begin() + jobs / 2);
  return times[jobs / 2];
}

}  // namespace paddock
