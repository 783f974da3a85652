// One stream is bound by memory, which would stand idle at every barrier. So a thread that has to
// wait fetches the weights that it will need next into its L2 cache.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "weights/shard.h"

namespace paddock {

inline const size_t kL2Bytes = std::clamp<long>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20);

// A team's next shard. A late thread may see parts of two, which only wastes its prefetches.
class NextShard {
 public:
  void store(const Shard& shard) {
    data_.store(shard.data, std::memory_order_relaxed);
    panel_bytes_.store(shard.panel_bytes, std::memory_order_relaxed);
    panels_.store(shard.panels, std::memory_order_relaxed);
    unit_.store(shard.unit, std::memory_order_relaxed);
  }
  Shard load() const {
    return {0, panels_.load(std::memory_order_relaxed), unit_.load(std::memory_order_relaxed),
            panel_bytes_.load(std::memory_order_relaxed), data_.load(std::memory_order_relaxed)};
  }

 private:
  std::atomic<std::byte*> data_{nullptr};
  std::atomic<size_t> panel_bytes_{0};
  std::atomic<int> panels_{0}, unit_{1};
};

class ReadAhead {
 public:
  // At the share of the thread with this rank. The same shard again goes on where it was.
  void aim(const Shard& shard, int rank, int threads) {
    if (shard.data == shard_.data) return;
    shard_ = shard;
    const auto edge = [&](int64_t at) {
      return (2 * at * (shard.panels / shard.unit) + threads) / (2 * threads) * shard.unit;
    };
    panel_ = edge(rank);
    end_ = edge(rank + 1);
    at_ = 0;
    lines_left_ = kL2Bytes / 2 / 64;
  }

  // A few lines, in the order in which a tile reads them. False once there are no more.
  bool step() {
    if (panel_ >= end_ || lines_left_ <= 0) return false;
    const int next = std::min(end_, panel_ / kStreams * kStreams + kStreams);
    for (int panel = panel_; panel < next; ++panel, --lines_left_) {
      const uintptr_t line = reinterpret_cast<uintptr_t>(shard_.data) + shard_.offset(panel) + at_;
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    }
    if ((at_ += 64) >= shard_.panel_bytes) at_ = 0, panel_ = next;
    return true;
  }

 private:
  Shard shard_;
  int panel_ = 0, end_ = 0, lines_left_ = 0;
  size_t at_ = 0;
};

}  // namespace paddock
