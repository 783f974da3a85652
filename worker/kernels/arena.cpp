#include "arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

namespace paddock {
namespace {

constexpr size_t kHugePage = 2 << 20;
// Many matrices share a slab, or each would waste most of a huge page.
constexpr size_t kSlabBytes = 128 << 20;

}  // namespace

Arena::~Arena() {
  for (std::span<std::byte> slab : slabs_) munmap(slab.data(), slab.size());
}

std::byte* Arena::allocate_bytes(size_t bytes) {
  bytes = round_up(bytes, 64);
  if (bytes > unused_.size()) {
    const size_t size = round_up(std::max(bytes, kSlabBytes), kHugePage) + kHugePage;
    void* slab = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slab == MAP_FAILED) throw std::bad_alloc();
    madvise(slab, size, MADV_HUGEPAGE);  // only a wish: a kernel without them refuses
    const auto address = reinterpret_cast<uintptr_t>(slab);
    slabs_.emplace_back(static_cast<std::byte*>(slab), size);
    unused_ = slabs_.back().subspan(round_up(address, kHugePage) - address);
  }
  std::byte* start = unused_.data();
  unused_ = unused_.subspan(bytes);
  return start;
}

}  // namespace paddock
