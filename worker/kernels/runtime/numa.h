// Where pages go. Never a bind: a full node must spill, and not wake the OOM killer. Where these
// calls are denied, the worker has said so already, and first touch decides.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace paddock {

constexpr size_t kPage = 4 << 10, kHugePage = 2 << 20;

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// So many bytes on one NUMA node, or interleaved over several.
struct Extent {
  std::vector<int> nodes;
  size_t bytes;
};

// Fills some extents in order. The last takes any excess, and without any it does nothing.
class Placer {
 public:
  explicit Placer(std::vector<Extent> extents = {});

  // For pages that have not been touched. One that it shares goes with the range that it starts in.
  void place(std::span<std::byte> memory);
  bool has_extents() const { return !extents_.empty(); }

 private:
  std::vector<Extent> extents_;
};

// For what this thread touches first, outside of any range that was placed.
void prefer_for_thread(const std::vector<int>& nodes);

}  // namespace paddock
