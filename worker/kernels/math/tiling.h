// What all linear kernels share: cutting a task into tiles of rows, prefetching, and the epilogue.
//
// Outputs stay in the lanes and the input is walked in order, so every tile shape, and hence every
// batch, gives the same bits.
#pragma once

#include "math/activations.h"

namespace paddock {
namespace {

constexpr int kCacheLine = 64;

// How far ahead to ask for memory, over all the streams in use, where each weight is read once.
// On Zen 3, twice as far is up to 7% slower.
constexpr int kLookAhead = 2048;

struct Tile {
  const std::byte* input;
  size_t input_stride;
  const std::byte* panels;
  size_t panel_stride;
  int slabs;
  float* sums;  // the result, kSlab floats a row
  uintptr_t ahead;
  size_t ahead_step;

  // Call it for each kBytes that are read from each of kWidth panels.
  template <int kWidth, int kBytes>
  PADDOCK_INLINE void prefetch() {
    PADDOCK_UNROLL for (int line = 0; line < kBytes / kCacheLine; ++line, ahead += ahead_step) {
      PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + v * panel_stride), 0, 2);
      }
      asm("" : "+r"(ahead));  // or each address would be kept in a register of its own
    }
  }

  PADDOCK_INLINE void skip_panels(int count) {
    panels += count * panel_stride;
    ahead += count * panel_stride;
    sums += count * kLanes;
  }
};

PADDOCK_INLINE int output_count(const LinearTask& task) {
  return task.panels / (task.gated ? 2 : 1) * kLanes;
}
PADDOCK_INLINE size_t output_start(const LinearTask& task, int row) {
  return row * task.output_stride + task.first_panel / (task.gated ? 2 : 1) * kLanes;
}

// A tile writes a line or two of each row, which the hardware does not foresee.
PADDOCK_INLINE void prefetch_row(const LinearTask& task, int row) {
  const size_t start = output_start(task, row);
  for (int i = 0; i < output_count(task); i += kLanes) {
    __builtin_prefetch(task.output + start + i, 1, 2);
    if (task.residual) __builtin_prefetch(task.residual + start + i, 0, 2);
  }
}

inline void finish_row(const LinearTask& task, const float* sums, int row) {
  const size_t start = output_start(task, row);
  const auto biased = PADDOCK_LAMBDA(int i) {
    return task.bias ? load(sums + i) + load(task.bias + task.first_panel * kLanes + i)
                     : load(sums + i);
  };
  for (int i = 0; i < output_count(task); i += kLanes) {
    Vec value = task.gated ? activate(task.activation, biased(2 * i), biased(2 * i + kLanes))
                           : activate(task.activation, biased(i));
    if (task.residual) value = value + load(task.residual + start + i);
    store(task.output + start + i, value);
  }
}

// A Product has kFormat, kRows, kMinPanels, kInputSlabBytes, kPrepare, and multiply_rows().
template <class Product>
void multiply(const LinearTask& task) {
  const size_t panel_bytes = static_cast<size_t>(task.slabs) * slab_bytes(Product::kFormat);
  const int tiles = divide_up(task.end_row - task.first_row, Product::kRows);
  alignas(kCacheLine) float sums[Product::kRows * kSlab];

  int row = task.first_row;
  for (int tile = 0; tile < tiles; ++tile) {
    // Even tiles: a straggler of one row would wait on the latency of its own sums.
    const int rows = divide_up(task.end_row - row, tiles - tile);
    for (int r = 0; r < rows; ++r) prefetch_row(task, row + r);
    // While these panels serve several tiles, the next ones are fetched at an even pace, so that
    // memory and arithmetic overlap at any batch size.
    const size_t lead =
        tiles == 1 ? kLookAhead / tile_width(rows) : panel_bytes + panel_bytes * tile / tiles;
    Product::multiply_rows(rows, task.panels,
                           {.input = task.input + row * task.input_stride,
                            .input_stride = task.input_stride,
                            .panels = task.weights,
                            .panel_stride = task.panel_stride,
                            .slabs = task.slabs,
                            .sums = sums,
                            .ahead = reinterpret_cast<uintptr_t>(task.weights) + lead,
                            .ahead_step = static_cast<size_t>(divide_up(kCacheLine, tiles))});
    for (int r = 0; r < rows; ++r) finish_row(task, sums + r * kSlab, row++);
  }
}

// A Product whose sums are in vector registers. `Self` has multiply_tile<rows, panels>().
template <class Self>
struct InRegisters {
  static constexpr int kRows = kTileRows, kMinPanels = greater(2, tile_width(kTileRows));

  static PADDOCK_INLINE void multiply_rows(int rows, int panels, Tile tile) {
    with_rows(rows, [&]<int kCount>() {
      constexpr int kWidest = tile_width(kCount), kWidth = lesser(kWidest, kMinPanels);
      if (kWidest == panels) return Self::template multiply_tile<kCount, kWidest>(tile);
      for (int panel = 0; panel < panels; panel += kWidth, tile.skip_panels(kWidth)) {
        Self::template multiply_tile<kCount, kWidth>(tile);
      }
    });
  }
};

template <class Product>
constexpr LinearKernel kLinear = {multiply<Product>, Product::kPrepare, Product::kInputSlabBytes,
                                  Product::kRows, Product::kMinPanels};

}  // namespace
}  // namespace paddock
