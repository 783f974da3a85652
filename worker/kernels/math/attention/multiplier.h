// Attention's two products, on tiles of sums in registers.
#pragma once

#include "math/attention/kv_tiles.h"

namespace paddock {
namespace {

// Each a line more than a power of two, so that rows do not compete for the same sets of the cache.
template <class Input>
constexpr int kQueryStride = kMaxHeadSize + kLineBytes / sizeof(Input);
template <class Input>
constexpr int kWeightStride = kSpan + kLineBytes / sizeof(Input);
constexpr int kScoreStride = kSpan + kLanes, kMixStride = kMaxHeadSize + kLanes;

// Makes the compiler load again what it needs again. To keep it would cost registers of the sums.
PADDOCK_INLINE void reload() { asm volatile("" ::: "memory"); }

// The keys or the values of a span's tiles [first, end).
struct Halves {
  const std::byte* const* read;
  // Pages are scattered, so the hardware does not foresee them. A line of these is prefetched for
  // each line that is read.
  const std::byte* const* ahead;
  int first, end;
  int head;
};

// A Dot's add() takes kDepth inputs of each row, and as many terms for each lane of each panel(v).
// It has room for kSums vectors of sums, which reorder() then puts in the order of the rows.
template <class KeyDot, class ValueDot = KeyDot>
struct RegisterMultiplier {
  using Input = typename KeyDot::Input;
  static constexpr int kRows = lesser(kTileRows, KeyDot::kSums);
  // A Multiplier may want its tiles in aligned runs of several, and all rows at once in mix().
  static constexpr int kTileRun = 1;
  static constexpr bool kMixesAllRows = false;

  // It may read and write as many rows as it was made for, and one more.
  explicit RegisterMultiplier(int) {}

  static void score(int rows, const Input* queries, const Halves& keys, float* scores) {
    with_rows<kRows>(rows, [&]<int kCount>() {
      score_tiles<kCount, width_for(kCount)>(queries, keys, keys.first, scores);
    });
  }

  static void mix(int rows, const Input* weights, const Halves& values, float* mixes) {
    with_rows<kRows>(rows, [&]<int kCount>() {
      mix_tiles<kCount, width_for(kCount)>(weights, values, 0, mixes);
    });
  }

 private:
  static constexpr size_t kSquareBytes = KvTiles<KeyDot::kFormat>::kSquareBytes;
  static constexpr size_t kScaleBytes = KvTiles<KeyDot::kFormat>::kScaleBytes;
  static constexpr size_t kStepBytes = kSquareBytes * KeyDot::kDepth / kLanes;

  static constexpr int width_for(int rows) {
    return rows * 4 <= KeyDot::kSums ? 4 : rows * 2 <= KeyDot::kSums ? 2 : 1;
  }

  // One step's lines of each panel, into the L2 cache or on into the L1.
  template <int kWidth, int kLevel, class Panel>
  static PADDOCK_INLINE void prefetch(Panel panel) {
    PADDOCK_UNROLL for (size_t i = 0; i < kWidth * kStepBytes / kLineBytes; ++i) {
      __builtin_prefetch(panel(i % kWidth) + i / kWidth * kLineBytes, 0, 4 - kLevel);
    }
  }

  template <int kCount, int kWidth>
  static __attribute__((noinline)) void score_tiles(const Input* queries, const Halves& keys,
                                                    int tile, float* scores) {
    for (; tile + kWidth <= keys.end; tile += kWidth) {
      const std::byte *read[kWidth], *ahead[kWidth];
      PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
        read[v] = keys.read[tile + v];
        ahead[v] = keys.ahead[tile + v];
      }
      Vec sums[kCount][kWidth];
      clear(sums);
      const Input* inputs = queries;
      const size_t bytes = keys.head / kLanes * kSquareBytes;
      PADDOCK_KEEP_LOOP for (size_t at = 0; at < bytes;
                             at += kStepBytes, inputs += KeyDot::kDepth) {
        prefetch<kWidth, 2>(PADDOCK_LAMBDA(int v) { return ahead[v] + at; });
        KeyDot::add(
            sums, inputs, kQueryStride<Input>, PADDOCK_LAMBDA(int v) { return read[v] + at; });
      }
      KeyDot::reorder(sums);
      store_tile(scores + tile * kLanes, kScoreStride, sums);
    }
    if constexpr (kWidth > 1) {
      if (tile < keys.end) score_tiles<kCount, kWidth / 2>(queries, keys, tile, scores);
    }
  }

  template <int kCount, int kWidth>
  static __attribute__((noinline)) void mix_tiles(const Input* weights, const Halves& values,
                                                  int square, float* mixes) {
    for (; (square + kWidth) * kLanes <= values.head; square += kWidth) {
      Vec sums[kCount][kWidth];
      clear(sums);
      for (int tile = values.first; tile < values.end; ++tile) {
        const std::byte* read = values.read[tile] + square * kSquareBytes;
        const std::byte* ahead = values.ahead[tile] + square * kSquareBytes;
        const std::byte* next =
            values.read[lesser(tile + 1, values.end - 1)] + square * kSquareBytes;
        const Input* inputs = weights + tile * kLanes;
        PADDOCK_KEEP_LOOP for (size_t at = 0; at < kSquareBytes;
                               at += kStepBytes, inputs += ValueDot::kDepth) {
          const auto panels = [at](const std::byte* first) {
            return [first, at](int v) { return first + v * kSquareBytes + at; };
          };
          prefetch<kWidth, 2>(panels(ahead));
          // A square is too short a run for the hardware, and so few rows do not hide the wait.
          if constexpr (kWidth == 4 && kCount > 1 && kCount < kRows && kScaleBytes == 0)
            prefetch<kWidth, 1>(panels(next));
          ValueDot::add(sums, inputs, kWeightStride<Input>, panels(read));
        }
      }
      ValueDot::reorder(sums);
      store_tile(mixes + square * kLanes, kMixStride, sums);
    }
    if constexpr (kWidth > 1) {
      if (square * kLanes < values.head)
        mix_tiles<kCount, kWidth / 2>(weights, values, square, mixes);
    }
  }
};

}  // namespace
}  // namespace paddock
