// Attention in f32, which reads the paged cache in place.
#pragma once

#include "math/attention/kv_tiles.h"
#include "math/attention/spans.h"

namespace paddock {
namespace {

template <KvFormat kFormat>
class Attention {
  using Kv = KvTiles<kFormat>;
  using Element = typename Kv::Element;
  static constexpr int kMaxWidth = 4;

 public:
  static void attend(const AttentionTask& task) { Attention(task).run(); }

 private:
  explicit Attention(const AttentionTask& task)
      : task_(task), head_(task.cache.padded_head), totals_(task, task.partials) {
    for (int r = 0; r < task.rows; ++r) {
      const float* query = task.queries + totals_.offset(r, task.query_stride);
      for (int d = 0; d < head_; d += kLanes) {
        store(queries_ + r * head_ + d,
              load_partial(query + d, task.cache.head_size - d, 0.0f) * broadcast(task.scale));
      }
      context_[r] = context_of(task, r);
    }
  }

  void run() {
    const int last_tile = (context_[task_.rows - 1] - 1) / kLanes;
    for (int span = task_.first_span; span < task_.end_span; ++span) {
      start_ = span * kSpan;
      for (int i = 0; i < kSpan / kLanes + kMaxWidth; ++i) {
        tiles_[i] = Kv::find(task_.cache, lesser(start_ / kLanes + i, last_tile));
      }
      for (int i = 0; span == task_.first_span && i < kMaxWidth; ++i) prefetch_keys(tiles_[i]);
      const RowRun rows = rows_that_see(task_, context_, start_);
      for (int row = rows.first; row < rows.end; row += kTileRows) {
        with_rows(rows.end - row, [&]<int kRows>() { attend_span<kRows>(row); });
      }
    }
    task_.partials ? totals_.write_partials() : totals_.write_output();
  }

  void prefetch_keys(const Element* tile) const {
    for (int i = 0; i < head_ * kLanes; i += 64 / sizeof(Element))
      __builtin_prefetch(tile + i, 0, 2);
  }

  template <int kRows>
  void attend_span(int row) {
    Visible visible[kRows];
    Mass masses[kRows];
    for (int r = 0; r < kRows; ++r) visible[r] = visible_from(task_, context_[row + r] - start_);
    score<kRows, tile_width(kRows)>(queries_ + row * head_, visible[0].begin / kLanes,
                                    divide_up(visible[kRows - 1].end, kLanes));
    for (int r = 0; r < kRows; ++r) masses[r] = weigh(row + r, visible[r], scores_ + r * kSpan);
    mix<kRows, tile_width(kRows)>(visible, 0);
    for (int r = 0; r < kRows; ++r) totals_.merge(row + r, masses[r], mixed_ + r * head_);
  }

  // Scores some queries against tiles [first, end) of keys.
  template <int kRows, int kWidth>
  __attribute__((noinline)) void score(const float* queries, int first, int end) {
    constexpr int kPerLine = 64 / sizeof(Element) / kLanes;
    const int head = head_;
    for (; first + kWidth <= end; first += kWidth) {
      Vec sums[kRows][kWidth];
      clear(sums);
      Element* const* tiles = tiles_ + first;
      for (int line = 0; line < head; line += kPerLine) {
        PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
          // Blocks are scattered, so the hardware foresees neither these values nor the next keys.
          __builtin_prefetch(tiles[v] + (head + line) * kLanes, 0, 2);
          __builtin_prefetch(tiles[v + kWidth] + line * kLanes, 0, 2);
        }
        PADDOCK_UNROLL for (int step = 0; step < kPerLine; ++step) {
          accumulate(
              sums, queries + line + step, head, PADDOCK_LAMBDA(int v) {
                return Kv::widen(tiles[v] + line * kLanes + step * kLanes);
              });
        }
      }
      store_tile(scores_ + first * kLanes, kSpan, sums);
    }
    if constexpr (kWidth > 1) score<kRows, kWidth / 2>(queries, first, end);
  }

  // Turns one row's scores into the weights of its values.
  Mass weigh(int row, Visible visible, float* scores) const {
    const int first = visible.begin / kLanes * kLanes, count = visible.end - first;
    const auto rescale = [&](int which) {
      for (int slot = first; Kv::kScaled && slot < visible.end; slot += kLanes) {
        const float* scales = Kv::scales(tiles_[slot / kLanes], head_) + which * kLanes;
        store(scores + slot, load(scores + slot) * load(scales));
      }
    };
    rescale(0);
    bias_and_mask(task_, row, context_[row] - start_, visible, scores);
    const float peak = maximum(scores + first, count);
    const float sum = exponentiate(scores + first, scores + first, count, peak, 1.0f);
    rescale(1);
    return {peak, sum};
  }

  // Sums the values that each row sees, by weight, for dimensions from `d` on.
  template <int kRows, int kWidth>
  __attribute__((noinline)) void mix(const Visible* visible, int d) {
    const int head = head_;
    const Visible any{visible[0].begin, visible[kRows - 1].end};
    const Visible all{visible[kRows - 1].begin, visible[0].end};
    for (; d + kWidth * kLanes <= head; d += kWidth * kLanes) {
      Vec sums[kRows][kWidth];
      clear(sums);
      for (int slot = any.begin; slot < any.end;) {
        const Element* row = tiles_[slot / kLanes] + (kLanes + slot % kLanes) * head + d;
        const auto values = PADDOCK_LAMBDA(int v) { return Kv::widen(row + v * kLanes); };
        if (slot >= all.begin && slot < all.end) {
          for (const int end = lesser(all.end, (slot | 15) + 1); slot < end; ++slot, row += head) {
            accumulate(sums, scores_ + slot, kSpan, values);
          }
          continue;
        }
        // A masked slot is skipped, not given a weight of zero: it may hold anything.
        PADDOCK_UNROLL for (int r = 0; r < kRows; ++r) {
          if (slot < visible[r].begin || slot >= visible[r].end) continue;
          PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
            sums[r][v] = multiply_add(broadcast(scores_[r * kSpan + slot]), values(v), sums[r][v]);
          }
        }
        ++slot;
      }
      store_tile(mixed_ + d, head, sums);
    }
    if constexpr (kWidth > 1) mix<kRows, kWidth / 2>(visible, d);
  }

  const AttentionTask& task_;
  const int head_;
  int start_ = 0;  // the current span's first position
  int context_[kMaxAttentionRows];
  Element* tiles_[kSpan / kLanes + kMaxWidth];  // the span's, and the few that score() prefetches
  alignas(64) float scores_[kTileRows * kSpan];
  alignas(64) float mixed_[kTileRows * kMaxHeadSize];
  alignas(64) float queries_[kMaxAttentionRows * kMaxHeadSize];
  Totals totals_;
};

template <KvFormat kFormat>
constexpr AttentionKernel kAttention = {KvTiles<kFormat>::store_key, KvTiles<kFormat>::store_value,
                                        Attention<kFormat>::attend, finish_attention};

constexpr AttentionKernels kAttentionKernels = {
    {kAttention<KvFormat::bf16>, kAttention<KvFormat::f16>, kAttention<KvFormat::f32>,
     kAttention<KvFormat::int8>}};

}  // namespace
}  // namespace paddock
