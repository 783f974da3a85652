// Linear layers. Outputs stay in the lanes and the input is walked in order, so every tile shape,
// and hence every batch, gives the same bits.
#pragma once

#include "math/softmax.h"

namespace paddock {
namespace {

// A Product adds two neighbouring inputs' terms to a tile's sums. This one widens weights to f32.
template <Format kFormat>
struct WidenedProduct {
  using Input = float;
  static constexpr int kPairBytes = 2 * kLanes * (kFormat == Format::f32 ? 4 : 2);

  static PADDOCK_INLINE Vec widen(const std::byte* pair, int which) {
    if constexpr (kFormat == Format::bf16) {
      return which == 0 ? shift_bits_left(load(pair), 16) : keep_bits(load(pair), 0xFFFF0000u);
    } else if constexpr (kFormat == Format::f16) {
      return load_f16(reinterpret_cast<const uint16_t*>(pair) + which * kLanes);
    } else {
      return load(pair + which * kPairBytes / 2);
    }
  }

  template <int kRows, int kWidth>
  static PADDOCK_INLINE void add_pair(Vec (&sums)[kRows][kWidth], const Input* input, size_t stride,
                                      const std::byte* pair, size_t panel_bytes) {
    PADDOCK_UNROLL for (int which = 0; which < 2; ++which) {
      Vec weights[kWidth];
      PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
        weights[v] = widen(pair + v * panel_bytes, which);
      }
      accumulate(sums, input + which, stride, weights);
      // Makes the compiler load the pair again: to keep it would cost registers that the sums need.
      asm("" : "+r"(pair));
    }
  }
};

constexpr int kGroupOutputs = kPanelGroup * kLanes;
constexpr int kCacheLine = 64;

// While one group of panels is multiplied by every tile of rows, the next group is fetched at an
// even pace, so that memory and arithmetic overlap at any batch size.
struct Prefetcher {
  uintptr_t address;
  size_t step;
};

template <class Product, int kRows, int kWidth>
__attribute__((noinline)) void multiply_tile(const typename Product::Input* input, size_t stride,
                                             const std::byte* panels, int depth,
                                             Prefetcher& prefetcher, float* tile) {
  const size_t panel_bytes = static_cast<size_t>(depth / 2) * Product::kPairBytes;
  auto [ahead, step] = prefetcher;
  Vec sums[kRows][kWidth];
  clear(sums);
  for (const auto* end = input + depth; input != end; input += 2, panels += Product::kPairBytes) {
    PADDOCK_UNROLL for (int line = 0; line < kWidth * Product::kPairBytes / kCacheLine; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += step;
    }
    Product::add_pair(sums, input, stride, panels, panel_bytes);
  }
  prefetcher.address = ahead;
  store_tile(tile, kGroupOutputs, sums);
}

PADDOCK_INLINE Vec silu(Vec x) { return x / (broadcast(1.0f) + exp(broadcast(0.0f) - x)); }

void finish_row(const LinearTask& task, const float* sums, int row) {
  const size_t start = row * task.output_stride + task.first_panel / (task.gated ? 2 : 1) * kLanes;
  for (int i = 0; i < (task.gated ? kGroupOutputs / 2 : kGroupOutputs); i += kLanes) {
    Vec value =
        task.gated ? silu(load(sums + 2 * i)) * load(sums + 2 * i + kLanes) : load(sums + i);
    if (task.residual) value = value + load(task.residual + start + i);
    store(task.output + start + i, value);
  }
}

template <class Product>
void multiply(const LinearTask& task) {
  const size_t panel_bytes = static_cast<size_t>(task.depth / 2) * Product::kPairBytes;
  const int tiles = divide_up(task.end_row - task.first_row, kTileRows);
  alignas(kCacheLine) float sums[kTileRows * kGroupOutputs];

  const std::byte* group = task.weights + task.first_panel * panel_bytes;
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(group) + kPanelGroup * panel_bytes,
                        static_cast<size_t>(divide_up(kCacheLine, tiles))};
  int row = task.first_row;
  for (int tile = 0; tile < tiles; ++tile) {
    // Even tiles: a straggler of one row would wait on the latency of its own sums.
    const int rows = divide_up(task.end_row - row, tiles - tile);
    const auto* input =
        static_cast<const typename Product::Input*>(task.input) + row * task.input_stride;
    with_rows(rows, [&]<int kRows>() {
      constexpr int kWidth = lesser(tile_width(kRows), kPanelGroup);
      for (int v = 0; v < kPanelGroup; v += kWidth) {
        multiply_tile<Product, kRows, kWidth>(input, task.input_stride, group + v * panel_bytes,
                                              task.depth, prefetcher, sums + v * kLanes);
      }
    });
    for (int r = 0; r < rows; ++r) finish_row(task, sums + r * kGroupOutputs, row++);
  }
}

template <class Bf16Product>
void linear(const LinearTask& task) {
  switch (task.format) {
    case Format::bf16:
      return multiply<Bf16Product>(task);
    case Format::f16:
      return multiply<WidenedProduct<Format::f16>>(task);
    case Format::f32:
      return multiply<WidenedProduct<Format::f32>>(task);
  }
}

}  // namespace
}  // namespace paddock
