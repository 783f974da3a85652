// LoRA's two products. The weights are f32 or f16, and the arithmetic is in f32.
//
// A row's sums have one order whatever its tile, so its company changes no bit.
#pragma once

#include "math/vec.h"

namespace paddock {
namespace {

template <class Weight>
struct LowRank {
  static constexpr int kVectorBytes = kLanes * sizeof(Weight);
  static constexpr int kRanksAtOnce = kAccumulators >= 12 ? kRankGroup : kRankGroup / 2;
  static constexpr int kShrunkRows = lesser(4, kAccumulators / kRanksAtOnce);
  static constexpr int kExpandedRows = lesser(4, kAccumulators / 2);

  static PADDOCK_INLINE Vec widen(const std::byte* from) {
    if constexpr (sizeof(Weight) == 2) return load_f16(reinterpret_cast<const uint16_t*>(from));
    return load(from);
  }

  static void narrow(const float* values, size_t count, std::byte* to) {
    for (size_t i = 0; i < count; i += kLanes) {
      if constexpr (sizeof(Weight) == 2) {
        store_f16(reinterpret_cast<uint16_t*>(to) + i, load(values + i));
      } else {
        store(reinterpret_cast<float*>(to) + i, load(values + i));
      }
    }
  }

  static void shrink(const ShrinkTask& task) {
    for (int row = 0; row < task.count; row += kShrunkRows) {
      for (int rank = 0; rank < kRankGroup; rank += kRanksAtOnce) {
        with_rows<kShrunkRows>(task.count - row,
                               [&]<int kRows>() { shrink_tile<kRows>(task, row, rank); });
      }
    }
  }

  template <int kRows>
  static PADDOCK_INLINE void shrink_tile(const ShrinkTask& task, int row, int rank) {
    const float* inputs[kRows];
    for (int r = 0; r < kRows; ++r) inputs[r] = task.input + task.rows[row + r] * task.input_stride;
    Vec sums[kRows][kRanksAtOnce];
    clear(sums);
    const std::byte* weights = task.weights + rank * kVectorBytes;
    for (int i = 0; i < task.vectors * kLanes; i += kLanes, weights += kRankGroup * kVectorBytes) {
      const std::byte* ahead = task.next + (weights - task.weights);
      PADDOCK_UNROLL for (int line = 0; line < kRanksAtOnce * kVectorBytes; line += 64) {
        __builtin_prefetch(ahead + line, 0, 2);
      }
      outer_product<kRows, kRanksAtOnce>(
          PADDOCK_LAMBDA(int r) { return load(inputs[r] + i); },
          PADDOCK_LAMBDA(int v) { return widen(weights + v * kVectorBytes); },
          PADDOCK_LAMBDA(int r, int v, Vec a, Vec b) {
            sums[r][v] = multiply_add(a, b, sums[r][v]);
          });
    }
    PADDOCK_UNROLL for (int r = 0; r < kRows; ++r) {
      PADDOCK_UNROLL for (int v = 0; v < kRanksAtOnce; ++v) {
        task.lows[(row + r) * task.low_stride + rank + v] = sum_lanes(sums[r][v]) * task.factor;
      }
    }
  }

  static void expand(const ExpandTask& task) {
    for (int row = 0; row < task.count; row += kExpandedRows) {
      with_rows<kExpandedRows>(task.count - row, [&]<int kRows>() {
        int panel = 0;
        for (; panel + 2 <= task.panels; panel += 2) expand_tile<kRows, 2>(task, row, panel);
        if (panel < task.panels) expand_tile<kRows, 1>(task, row, panel);
      });
    }
  }

  template <int kRows, int kWidth>
  static PADDOCK_INLINE void expand_tile(const ExpandTask& task, int row, int panel) {
    const size_t panel_bytes = task.rank * kVectorBytes;
    const std::byte* weights = task.weights + panel * panel_bytes;
    const std::byte* ahead = task.next + panel * panel_bytes;
    const float* lows = task.lows + row * task.rank;
    Vec sums[kRows][kWidth];
    clear(sums);
    for (int rank = 0; rank < task.rank; ++rank, weights += kVectorBytes) {
      PADDOCK_UNROLL for (int line = 0; line < kWidth * kVectorBytes; line += 64) {
        __builtin_prefetch(ahead + rank * kWidth * kVectorBytes + line, 0, 2);
      }
      accumulate(
          sums, lows + rank, task.rank,
          PADDOCK_LAMBDA(int v) { return widen(weights + v * panel_bytes); });
    }
    PADDOCK_UNROLL for (int r = 0; r < kRows; ++r) {
      float* output = task.output + (task.rows[row + r] - task.first_row) * task.output_stride;
      PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
        float* to = output + (panel + v) * task.panel_step;
        store(to, load(to) + sums[r][v]);
      }
    }
  }
};

template <class Weight>
constexpr AdapterKernel kLowRank = {LowRank<Weight>::shrink, LowRank<Weight>::expand,
                                    LowRank<Weight>::narrow, sizeof(Weight)};

}  // namespace
}  // namespace paddock
