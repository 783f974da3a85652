// What all linear kernels share: cutting a task into tiles of rows, prefetching, and the epilogue.
//
// Outputs stay in the lanes and the input is walked in order, so every tile shape, and hence every
// batch, gives the same bits.
#pragma once

#include "math/activations.h"

namespace paddock {
namespace {

constexpr int kCacheLine = 64;

// With sixteen registers, none can be spared for a constant.
constexpr bool kFewRegisters = kAccumulators * kRegs <= 12;

// How far ahead to ask for memory, over all the streams in use, where each weight is read once.
// On Zen 3, twice as far is up to 7% slower.
constexpr int kLookAhead = 2048;

// No CPU with few registers wants the L1 cache, so their kernels do not ask.
PADDOCK_INLINE void fetch_panels(uintptr_t line, size_t stride, int panels, bool to_l1) {
  const auto at = PADDOCK_LAMBDA(int v) {
    return reinterpret_cast<const void*>(line + v * stride);
  };
  if (!kFewRegisters && to_l1) {
    PADDOCK_UNROLL for (int v = 0; v < panels; ++v) __builtin_prefetch(at(v), 0, 3);
  } else {
    PADDOCK_UNROLL for (int v = 0; v < panels; ++v) __builtin_prefetch(at(v), 0, 2);
  }
}

struct Tile {
  const std::byte* input;
  size_t input_stride;
  const std::byte* panels;
  size_t panel_stride;
  int slabs;
  float* sums;   // the result, kSlab floats a row
  bool resumes;  // from the sums that are there
  uintptr_t ahead;
  size_t ahead_step;
  bool to_l1;

  // Call it for each kBytes that are read from each of kWidth panels.
  template <int kWidth, int kBytes>
  PADDOCK_INLINE void prefetch() {
    PADDOCK_UNROLL for (int line = 0; line < kBytes / kCacheLine; ++line, ahead += ahead_step) {
      fetch_panels(ahead, panel_stride, kWidth, to_l1);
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
    const Vec sum = task.deltas ? load(sums + i) + load(task.deltas + row * task.delta_stride + i)
                                : load(sums + i);
    return task.bias ? sum + load(task.bias + task.first_panel * kLanes + i) : sum;
  };
  for (int i = 0; i < output_count(task); i += kLanes) {
    Vec value = task.gated   ? activate(task.activation, biased(2 * i), biased(2 * i + kLanes))
                : task.is_up ? activate(task.activation, load(task.output + start + i), biased(i))
                             : activate(task.activation, biased(i));
    if (task.residual) value = value + load(task.residual + start + i);
    store(task.output + start + i, value);
  }
}

// A Product has kRows, look_ahead() and multiply_rows().
template <class Product>
PADDOCK_INLINE void multiply_tiles(const LinearTask& task, Product& product) {
  const size_t band_bytes = bytes_of(*task.layout, task.slabs);
  const int tiles = divide_up(task.end_row - task.first_row, Product::kRows);
  alignas(kCacheLine) float own_sums[Product::kRows * kSlab];

  int row = task.first_row;
  for (int tile = 0; tile < tiles; ++tile) {
    // Even tiles: a straggler of one row would wait on the latency of its own sums.
    const int rows = divide_up(task.end_row - row, tiles - tile);
    float* sums = task.carried ? task.carried + tile * Product::kRows * kSlab : own_sums;
    for (int r = 0; task.is_last && r < rows; ++r) prefetch_row(task, row + r);
    const uintptr_t ahead =
        task.next ? reinterpret_cast<uintptr_t>(task.next) +
                        band_bytes * (task.tiles_before + tile) / task.tiles_in_all
                  : reinterpret_cast<uintptr_t>(task.weights) + Product::look_ahead(rows);
    product.multiply_rows(rows, task.panels,
                          {.input = task.input + row * task.input_stride,
                           .input_stride = task.input_stride,
                           .panels = task.weights,
                           .panel_stride = task.panel_stride,
                           .slabs = task.slabs,
                           .sums = sums,
                           .resumes = !task.is_first,
                           .ahead = ahead,
                           .ahead_step = size_t{1} * divide_up(kCacheLine, task.tiles_in_all),
                           .to_l1 = task.fetches_to_l1});
    for (int r = 0; task.is_last && r < rows; ++r) finish_row(task, sums + r * kSlab, row + r);
    row += rows;
  }
}

// A Product whose sums are in vector registers. `Self` has kInputSlabBytes, kPrepare, and
// multiply_tile<rows, panels>().
template <class Self>
struct InRegisters {
  static constexpr int kRows = kTileRows, kMinPanels = greater(2, tile_width(kTileRows));
  static constexpr int look_ahead(int rows) { return kLookAhead / tile_width(rows); }

  static void multiply(const LinearTask& task) {
    Self product;
    multiply_tiles(task, product);
  }

  static PADDOCK_INLINE void multiply_rows(int rows, int panels, Tile tile) {
    with_rows(rows,
              [&]<int kCount>() { multiply_panels<kCount, tile_width(kCount)>(panels, tile); });
  }

  template <int kCount, int kWidth>
  static PADDOCK_INLINE void multiply_panels(int panels, Tile& tile) {
    for (; panels >= kWidth; panels -= kWidth, tile.skip_panels(kWidth)) {
      Self::template multiply_tile<kCount, kWidth>(tile);
    }
    if constexpr (kWidth > 1) multiply_panels<kCount, kWidth / 2>(panels, tile);
  }
};

// The usual Layout of a tile's sums: a register holds neighbouring outputs of one row.
struct RowByRow {
  // What register r of a column needs, from something that each output has, or each row.
  static PADDOCK_INLINE Reg by_output(int, int, Reg values) { return values; }
  static PADDOCK_INLINE auto by_row(int r, int, auto of_row) { return of_row(r); }
  // From this layout into the other, or back.
  static PADDOCK_INLINE void reorder(auto&) {}
};

template <class Product>
constexpr LinearKernel kLinear = {Product::multiply, Product::kPrepare, Product::kInputSlabBytes,
                                  Product::kRows};

}  // namespace
}  // namespace paddock
