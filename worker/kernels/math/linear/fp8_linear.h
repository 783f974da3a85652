// Linear layers on FP8 weights, which are widened as they are used. Inputs and sums are f32.
#pragma once

#include "math/linear/blocks.h"
#include "math/weights/levels.h"

namespace paddock {
namespace {

struct Fp8Linear {
  using Layout = RowByRow;
  static constexpr int kRows = kTileRows, kInputSlabBytes = kSlab * sizeof(float);
  static constexpr auto kPrepare = nullptr;
  static constexpr auto multiply = multiply_blocks<Fp8Linear>;

  static bool unpacks(int, int, int) { return false; }
  static void arrange(UnpackedBlock&, int) {}

  static void multiply_tile(int rows, int panels, bool, const BlockTile& tile) {
    across_panels<tile_width, true>(
        rows, panels, tile,
        []<int kCount, int kWidth>(const BlockTile& own) { multiply_block<kCount, kWidth>(own); });
  }

  template <int kCount, int kWidth>
  static __attribute__((noinline)) void multiply_block(BlockTile tile) {
    const auto* input = reinterpret_cast<const float*>(tile.input);
    for (int group = 0; group < tile.groups; ++group) {
      tile.prefetch<kWidth>();
      Vec dots[kCount][kWidth];
      clear(dots);
      PADDOCK_KEEP_LOOP for (int pair = 0; pair < kGroup / 2; ++pair, tile.values += 2 * kLanes) {
        PADDOCK_UNROLL for (int which = 0; which < 2; ++which) {
          accumulate(
              dots, input++, tile.input_stride / sizeof(float), PADDOCK_LAMBDA(int v) {
                PADDOCK_EACH_REG(
                    read_fp8(tile.values + v * tile.value_stride, which, i * kRegLanes));
              });
          forget(tile.values);
        }
      }
      PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
        const Vec steps = load(tile.scales[v].steps[group]) * broadcast(kFp8Factor);
        PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
          float* sums = tile.sums + r * kSlab + v * kLanes;
          store(sums, multiply_add(dots[r][v], steps, load(sums)));
        }
      }
    }
  }
};

}  // namespace
}  // namespace paddock
