// For many rows, weights are unpacked once: a chunk at a time, into the L1 cache.
#pragma once

#include "math/linear/tiling.h"

namespace paddock {
namespace {

constexpr int kChunkBytes = 32 << 10;

// Cuts a task into one for each chunk. Such a Product is made for the task and its tiles' rows, and
// also has kPanels, kChunkSlabs, kInputSlabBytes, and is_unpacked.
template <class Product>
void multiply_in_chunks(const LinearTask& task) {
  constexpr int kRows = Product::kRows, kPanels = Product::kPanels;
  constexpr int kSharingRows = 512 / kRows * kRows;  // their sums may have to wait on the stack
  alignas(kCacheLine) float own_sums[kSharingRows * kSlab];
  LinearTask chunk = task;
  for (int done = 0; task.first_row + done < task.end_row; done += kSharingRows) {
    const int rows = lesser(kSharingRows, task.end_row - task.first_row - done);
    chunk.first_row = task.first_row + done;
    chunk.end_row = chunk.first_row + rows;
    chunk.tiles_before = task.tiles_before + done / kRows;
    Product product(task, divide_up(rows, divide_up(rows, kRows)));
    for (int slab = 0; slab < task.slabs; slab += chunk.slabs) {
      chunk.slabs = lesser(Product::kChunkSlabs, task.slabs - slab);
      chunk.input = task.input + slab * Product::kInputSlabBytes;
      chunk.is_first = task.is_first && slab == 0;
      chunk.is_last = task.is_last && slab + chunk.slabs == task.slabs;
      for (int panel = 0; panel < task.panels; panel += kPanels) {
        const size_t offset = panel * task.panel_stride + bytes_of(*task.layout, slab);
        chunk.weights = task.weights + offset;
        chunk.next = task.next ? task.next + offset : nullptr;
        chunk.first_panel = task.first_panel + panel;
        chunk.panels = lesser(kPanels, task.panels - panel);
        chunk.carried = (task.carried ? task.carried + done * kSlab : own_sums) + panel * kLanes;
        product.is_unpacked = false;
        multiply_tiles(chunk, product);
      }
    }
  }
}

// From one panel of an unpacked chunk to the next.
constexpr int kUnpackedStride = kChunkBytes / greater(2, tile_width(kTileRows));

// Gives a Product in registers a chunk that unpack_slab() has left as its instructions want it.
// Only full tiles read that. The others give the same bits from the weights where they lie.
template <class Direct>
struct UnpackedOnce : Direct {
  static constexpr int kPanels = Direct::kMinPanels;
  static constexpr int kChunkSlabs = kUnpackedStride / Direct::kUnpackedSlabBytes;
  // Unpacking costs what two tiles save, and up to five tiles are short.
  static constexpr int kLeastRows = 8 * kTileRows;

  UnpackedOnce(const LinearTask&, int) {}

  static void multiply(const LinearTask& task) {
    const bool pays = task.end_row - task.first_row >= kLeastRows;
    pays ? multiply_in_chunks<UnpackedOnce>(task) : Direct::multiply(task);
  }

  void multiply_rows(int rows, int panels, Tile tile) {
    constexpr int kWidth = tile_width(kTileRows);
    if (rows < kTileRows || panels % kWidth) return Direct::multiply_rows(rows, panels, tile);
    for (int v = 0; !is_unpacked && v < panels; ++v) {
      for (int slab = 0; slab < tile.slabs; ++slab) {
        Direct::unpack_slab(
            tile.panels + v * tile.panel_stride + slab * slab_bytes(Direct::kFormat),
            unpacked[v] + slab * Direct::kUnpackedSlabBytes / sizeof(RegBits));
      }
    }
    is_unpacked = true;
    for (int v = 0; v < panels; v += kWidth, tile.skip_panels(kWidth)) {
      Direct::template multiply_tile<kTileRows, kWidth, true>(
          tile, reinterpret_cast<const std::byte*>(unpacked[v]));
    }
  }

  bool is_unpacked = false;
  RegBits unpacked[kPanels][kUnpackedStride / sizeof(RegBits)];
};

}  // namespace
}  // namespace paddock
