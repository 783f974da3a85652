// AMX's tile registers, as up to 32 rows times two panels, a group of bf16 at a time.
//
// Tiles 0 to 3 are sums, for two halves of the rows by two panels; 4 and 5 are the halves' inputs,
// and 6 and 7 the panels' weights. Up to sixteen rows take only the first half.
#pragma once

#include "isa/x86/avx512_registers.h"
#include "math/vec.h"

namespace paddock {
namespace {

class TileRegisters {
 public:
  static constexpr int kMostRows = 32, kPanels = 2;
  static constexpr int kRowBytes = 64, kPanelBytes = kGroup / 2 * kRowBytes;

  // An odd number above sixteen is rounded up.
  explicit TileRegisters(int rows)
      : is_tall_(rows > kMostRows / 2), half_(is_tall_ ? divide_up(rows, 2) : rows) {
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.row_bytes[tile] = kRowBytes;
      shapes.rows[tile] = tile < 6 ? half_ : kGroup / 2;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));  // GCC's intrinsic names only eight of its bytes
  }

  // Tiles in use add 8 KB to every context switch, and keep the core from its deeper sleep.
  ~TileRegisters() { _tile_release(); }

  PADDOCK_INLINE void clear_sums() {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  PADDOCK_INLINE void load_sums(const float* sums, size_t stride, int panels) {
    const float* lower = sums + half_ * stride;
    stride *= sizeof(float);
    fence();
    _tile_loadd(0, sums, stride);
    if (panels > 1) _tile_loadd(1, sums + kLanes, stride);
    if (is_tall_) _tile_loadd(2, lower, stride);
    if (is_tall_ && panels > 1) _tile_loadd(3, lower + kLanes, stride);
    fence();
  }

  PADDOCK_INLINE void store_sums(float* sums, size_t stride, int panels) {
    float* lower = sums + half_ * stride;
    stride *= sizeof(float);
    fence();
    _tile_stored(0, sums, stride);
    if (panels > 1) _tile_stored(1, sums + kLanes, stride);
    if (is_tall_) _tile_stored(2, lower, stride);
    if (is_tall_ && panels > 1) _tile_stored(3, lower + kLanes, stride);
    fence();
  }

  // `second` may be null. With kPassing, the inputs do not push the weights out of the L1 cache.
  template <bool kPassing>
  PADDOCK_INLINE void add(const void* input, size_t stride_bytes, const void* first,
                          const void* second) {
    fence();
    if constexpr (kPassing) _tile_stream_loadd(4, input, stride_bytes);
    if constexpr (!kPassing) _tile_loadd(4, input, stride_bytes);
    _tile_loadd(6, first, kRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    if (second) {
      _tile_loadd(7, second, kRowBytes);
      _tile_dpbf16ps(1, 4, 7);
    }
    if (is_tall_) {
      const std::byte* lower = static_cast<const std::byte*>(input) + half_ * stride_bytes;
      if constexpr (kPassing) _tile_stream_loadd(5, lower, stride_bytes);
      if constexpr (!kPassing) _tile_loadd(5, lower, stride_bytes);
      _tile_dpbf16ps(2, 5, 6);
      if (second) _tile_dpbf16ps(3, 5, 7);
    }
    fence();
  }

 private:
  // Some compilers do not know which memory the tile instructions touch.
  static PADDOCK_INLINE void fence() { asm volatile("" ::: "memory"); }

  const bool is_tall_;
  const int half_;
};

}  // namespace
}  // namespace paddock
