#include "runtime/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

namespace paddock {
namespace {

// Many matrices share a region, or each would waste most of a huge page.
constexpr size_t kRegionBytes = 128 << 20;

}  // namespace

Arena::~Arena() {
  for (std::span<std::byte> region : regions_) munmap(region.data(), region.size());
}

void Arena::release() {
  for (std::span<std::byte> region : regions_) madvise(region.data(), region.size(), MADV_DONTNEED);
}

std::byte* Arena::allocate_bytes(size_t bytes) {
  bytes = round_up(bytes, 64);
  if (bytes > unused_.size()) {
    const size_t usable = round_up(std::max(bytes, kRegionBytes), kHugePage);
    const size_t size = usable + kHugePage;
    void* region = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED) throw std::bad_alloc();
    madvise(region, size, MADV_HUGEPAGE);  // only a wish: a kernel without them refuses
    const auto address = reinterpret_cast<uintptr_t>(region);
    regions_.emplace_back(static_cast<std::byte*>(region), size);
    unused_ = regions_.back().subspan(round_up(address, kHugePage) - address, usable);
    placed_ = unused_.data();
  }
  allocated_ += bytes;
  std::byte* start = unused_.data();
  unused_ = unused_.subspan(bytes);
  if (unused_.data() > placed_) {
    const size_t more = round_up(unused_.data() - placed_, kHugePage);
    placer_.place({placed_, more});
    placed_ += more;
  }
  return start;
}

}  // namespace paddock
