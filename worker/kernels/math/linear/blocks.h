// Linear layers on weights that have headers. Each block's scales are read once, into the L1 cache,
// and then all the rows go by.
#pragma once

#include "math/linear/tiling.h"

namespace paddock {
namespace {

// A tile of rows, times one block of some panels.
struct BlockTile {
  const std::byte* input;
  size_t input_stride;
  const std::byte* values;
  size_t value_stride;
  const UnpackedBlock* scales;
  int groups;
  float* sums;  // kSlab floats a row
  // With each group, so many lines of each panel are prefetched.
  uintptr_t ahead;
  size_t ahead_step, ahead_stride;
  int lines_ahead;
  bool to_l1;

  template <int kWidth>
  PADDOCK_INLINE void prefetch() {
    PADDOCK_KEEP_LOOP for (int line = 0; line < lines_ahead; ++line, ahead += ahead_step) {
      fetch_panels(ahead, ahead_stride, kWidth, to_l1);
    }
  }

  PADDOCK_INLINE void skip_panels(int count) {
    values += count * value_stride;
    scales += count;
    sums += count * kLanes;
    ahead += count * ahead_stride;
  }
};

// Calls multiply<rows, width>(tile) across the panels: at full width, and any that are left alone.
template <int (*kWidthFor)(int rows), bool kHasRest, class Multiply>
PADDOCK_INLINE void across_panels(int rows, int panels, BlockTile tile, Multiply multiply) {
  with_rows(rows, [&]<int kCount>() {
    constexpr int kWidth = kWidthFor(kCount);
    for (; panels >= kWidth; panels -= kWidth, tile.skip_panels(kWidth)) {
      multiply.template operator()<kCount, kWidth>(tile);
    }
    if constexpr (kWidth > 1 && (kHasRest || kCount == 1)) {
      for (; panels; --panels, tile.skip_panels(1)) multiply.template operator()<kCount, 1>(tile);
    }
  });
}

template <class SumLayout>
PADDOCK_INLINE void put_in_rows(float* sums, int rows, int panels) {
  if constexpr (__is_same(SumLayout, RowByRow)) return;
  with_rows(rows, [&]<int kCount>() {
    for (int v = 0; v < panels; ++v) {
      Vec held[kCount][1];
      load_tile(held, sums + v * kLanes, kSlab);
      SumLayout::reorder(held);
      store_tile(sums + v * kLanes, kSlab, held);
    }
  });
}

// A Product has kInputSlabBytes, Layout, and these:
//   unpacks(rows, rows of the shortest tile, panels)  or else it reads the values where they lie
//   arrange(block, groups)                            once it is unpacked
//   multiply_tile(rows, panels, is unpacked, tile)
template <class Product>
void multiply_blocks(const LinearTask& task) {
  constexpr int kSharingRows = 512 / kTileRows * kTileRows;
  alignas(kCacheLine) float own_sums[kSharingRows * kSlab];
  UnpackedBlock unpacked[kStreams];
  const Layout& layout = *task.layout;
  const int block_bytes = bytes_of(layout, kBlockSlabs);

  for (int first = task.first_row; first < task.end_row; first += kSharingRows) {
    const int rows = lesser(kSharingRows, task.end_row - first);
    // Even tiles: a straggler of one row would wait on the latency of its own sums.
    const int tiles = divide_up(rows, kTileRows), shortest = rows / tiles, taller = rows % tiles;
    const bool unpacks = Product::unpacks(rows, shortest, task.panels);
    float* sums = task.carried ? task.carried + (first - task.first_row) * kSlab : own_sums;
    BlockTile tile;
    tile.input_stride = task.input_stride;
    tile.value_stride = unpacks ? sizeof(UnpackedBlock) : task.panel_stride;
    tile.scales = unpacked;
    tile.to_l1 = task.fetches_to_l1;
    tile.ahead_stride = task.panel_stride;
    tile.lines_ahead = divide_up(block_bytes, kCacheLine * kBlockGroups * tiles);
    tile.ahead_step = divide_up(block_bytes, tile.lines_ahead * kBlockGroups * tiles);

    const std::byte* block = task.weights;
    for (int slab = 0; slab < task.slabs; slab += kBlockSlabs, block += block_bytes) {
      const bool is_last = slab + kBlockSlabs >= task.slabs, ends = is_last && task.is_last;
      tile.groups = kSlab / kGroup * lesser(kBlockSlabs, task.slabs - slab);
      if (unpacks) {
        task.reader->unpack(layout, block, task.panel_stride, task.panels, tile.groups, unpacked);
        for (int v = 0; v < task.panels; ++v) Product::arrange(unpacked[v], tile.groups);
        tile.values = reinterpret_cast<const std::byte*>(unpacked[0].quads);
      } else {
        task.reader->read_scales(layout, block, task.panel_stride, task.panels, unpacked);
        tile.values = block + layout.header_lines * kLineBytes;
      }
      // A lone row gains up to 20% from fetching just ahead on Zen 3, and loses by it on Zen 4.
      const size_t distance = kFewRegisters && rows == 1 && !unpacks
                                  ? (layout.header_lines + 4) * kLineBytes
                                  : bytes_of(layout, tile.groups / 2);
      tile.ahead = is_last && task.next ? reinterpret_cast<uintptr_t>(task.next)
                                        : reinterpret_cast<uintptr_t>(block) + distance;
      for (int i = 0, row = first; i < tiles; ++i) {
        const int count = shortest + (i < taller);
        tile.input = task.input + row * task.input_stride + slab * Product::kInputSlabBytes;
        tile.sums = sums + (row - first) * kSlab;
        for (int r = 0; task.is_first && slab == 0 && r < count; ++r) {
          for (int v = 0; v < task.panels; ++v) store(tile.sums + r * kSlab + v * kLanes, {});
        }
        for (int r = 0; ends && r < count; ++r) prefetch_row(task, row + r);
        Product::multiply_tile(count, task.panels, unpacks, tile);
        if (ends) put_in_rows<typename Product::Layout>(tile.sums, count, task.panels);
        for (int r = 0; ends && r < count; ++r) finish_row(task, tile.sums + r * kSlab, row + r);
        tile.ahead += tile.ahead_step * tile.lines_ahead * kBlockGroups;
        row += count;
      }
    }
  }
}

}  // namespace
}  // namespace paddock
