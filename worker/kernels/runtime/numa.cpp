#include "runtime/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "runtime/require.h"

namespace paddock {
namespace {

struct Policy {
  explicit Policy(const std::vector<int>& nodes)
      : mode(nodes.size() == 1 ? MPOL_PREFERRED : MPOL_INTERLEAVE),
        mask(std::ranges::max(nodes) / 64 + 1) {
    for (int node : nodes) mask[node / 64] |= uint64_t{1} << node % 64;
  }

  size_t bits() const {
    return 64 * mask.size() + 1;
  }  // the kernel reads one fewer than it is told

  long mode;
  std::vector<uint64_t> mask;
};

}  // namespace

Placer::Placer(std::vector<Extent> extents) : extents_(std::move(extents)) {
  for (const Extent& extent : extents_) {
    require(!extent.nodes.empty() && std::ranges::min(extent.nodes) >= 0, "an extent needs nodes");
  }
}

void Placer::place(std::span<std::byte> memory) {
  if (extents_.empty()) return;
  const size_t page = getpagesize(), start = reinterpret_cast<uintptr_t>(memory.data());
  for (size_t at = round_up(start, page), end = round_up(start + memory.size(), page); at < end;) {
    while (extents_.size() > 1 && extents_.front().bytes < kHugePage) {
      extents_.erase(extents_.begin());
    }
    Extent& extent = extents_.front();
    size_t bytes = end - at;
    if (extents_.size() > 1) {
      bytes = std::min(bytes, extent.bytes / kHugePage * kHugePage);
      extent.bytes -= bytes;
    }
    const Policy policy(extent.nodes);
    syscall(SYS_mbind, at, bytes, policy.mode, policy.mask.data(), policy.bits(), 0);
    at += bytes;
  }
}

void prefer_for_thread(const std::vector<int>& nodes) {
  if (nodes.empty()) return;
  const Policy policy(nodes);
  syscall(SYS_set_mempolicy, policy.mode, policy.mask.data(), policy.bits());
}

}  // namespace paddock
