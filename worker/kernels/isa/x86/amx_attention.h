// Attention's two products on AMX tiles.
#pragma once

#include "isa/x86/amx_tiles.h"
#include "math/attention/bf16_attention.h"

namespace paddock {
namespace {

// A tile register is two of the cache's squares deep, so values are copied to join their tiles,
// once for all rows.
class TileMultiplier {
  static constexpr int kPanels = TileRegisters::kPanels;
  static constexpr int kSquareBytes = KvTiles<KvFormat::bf16>::kSquareBytes;

 public:
  static constexpr int kRows = TileRegisters::kMostRows, kTileRun = 2;
  static constexpr bool kMixesAllRows = true;
  static_assert(kTileRun == kPanels);

  explicit TileMultiplier(int rows) : rows_(rows), registers_(rows) {}

  void score(int, const uint16_t* queries, const Halves& keys, float* scores) {
    for (int tile = keys.first; tile < keys.end; tile += kPanels) {
      registers_.clear_sums();
      for (int d = 0; d < keys.head; d += 2 * kLanes) {
        const int at = d / kLanes * kSquareBytes, squares = lesser(2, (keys.head - d) / kLanes);
        alignas(64) std::byte padded[kPanels][2 * kSquareBytes];
        const void* panels[kPanels];
        for (int v = 0; v < kPanels; ++v) {
          prefetch(keys, tile + v, at, squares);
          panels[v] = keys.read[tile + v] + at;
          if (squares == 2) continue;
          // What follows the last square may be NaN.
          __builtin_memset(padded[v] + kSquareBytes, 0, kSquareBytes);
          panels[v] = __builtin_memcpy(padded[v], panels[v], kSquareBytes);
        }
        registers_.add<false>(queries + d, kQueryStride<uint16_t> * 2, panels[0], panels[1]);
      }
      registers_.store_sums(scores + tile * kLanes, kScoreStride, kPanels);
    }
  }

  void mix(int rows, const uint16_t* weights, const Halves& values, float* mixes) {
    for (int d = 0; d < values.head; d += kPanels * kLanes) {
      const int at = d / kLanes * kSquareBytes,
                panels = lesser(kPanels, (values.head - d) / kLanes);
      for (int tile = values.first; tile < values.end; ++tile) {
        prefetch(values, tile, at, panels);
        for (int v = 0; v < panels; ++v) {
          const std::byte* square = values.read[tile] + at + v * kSquareBytes;
          PADDOCK_UNROLL for (int line = 0; line < kSquareBytes / kLineBytes; ++line) {
            joined_[v][tile][line] = load(square + line * kLineBytes);
          }
        }
      }
      for (int row = 0; row < rows; row += rows_) {
        registers_.clear_sums();
        for (int tile = values.first; tile < values.end; tile += kTileRun) {
          registers_.add<false>(weights + row * kWeightStride<uint16_t> + tile * kLanes,
                                kWeightStride<uint16_t> * 2, joined_[0][tile],
                                panels > 1 ? joined_[1][tile] : nullptr);
        }
        registers_.store_sums(mixes + row * kMixStride + d, kMixStride, panels);
      }
    }
  }

 private:
  static PADDOCK_INLINE void prefetch(const Halves& halves, int tile, int at, int squares) {
    if (halves.ahead[tile] == halves.read[tile]) return;
    for (int i = 0; i < squares * kSquareBytes; i += kLineBytes) {
      __builtin_prefetch(halves.ahead[tile] + at + i, 0, 2);
    }
  }

  const int rows_;
  TileRegisters registers_;
  Vec joined_[kPanels][kSpanTiles][kSquareBytes / kLineBytes];
};

}  // namespace
}  // namespace paddock
