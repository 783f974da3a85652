// Attention with bf16 products: queries, keys, weights and values are rounded, and sums are f32.
#pragma once

#include "math/attention/bf16_kv_tiles.h"
#include "math/attention/spans.h"
#include "math/linear/bf16_linear.h"

namespace paddock {
namespace {

// Rows of bf16 times panels that lie anywhere. Strides count values.
struct PairProduct {
  const uint16_t* rows;
  size_t row_stride;
  const uint16_t* const* panels;
  int pairs;  // a multiple of kLanes / 2; the rows have zeros from there to a whole group
  float* sums;
  size_t sum_stride;
};

// A Multiplier is made for up to kRows rows, and takes up to kPanels. It may read and write as many
// rows as it was made for, and one more.
template <class Dot>
struct RegisterMultiplier {
  static constexpr int kRows = kTileRows, kPanels = 4;
  explicit RegisterMultiplier(int) {}

  static void multiply(int rows, int panels, const PairProduct& product) {
    with_rows(rows, [&]<int kCount>() { tiles<kCount, tile_width(kCount)>(0, panels, product); });
  }

  template <int kCount, int kWidth>
  static __attribute__((noinline)) void tiles(int first, int end, const PairProduct& product) {
    for (; first + kWidth <= end; first += kWidth) {
      Vec sums[kCount][kWidth];
      clear(sums);
      for (size_t i = 0; i < 2u * product.pairs; i += 2 * Dot::kPairs) {
        Dot::add(
            sums, reinterpret_cast<const std::byte*>(product.rows + i),
            product.row_stride * sizeof(uint16_t), PADDOCK_LAMBDA(int v) {
              return reinterpret_cast<const std::byte*>(product.panels[first + v] + i * kLanes);
            });
      }
      Dot::Layout::reorder(sums);
      store_tile(product.sums + first * kLanes, product.sum_stride, sums);
    }
    if constexpr (kWidth > 1) tiles<kCount, kWidth / 2>(first, end, product);
  }
};

constexpr int whole(int count, int unit) { return divide_up(count, unit) * unit; }

template <class Multiplier>
class Bf16Attention {
  using Kv = Bf16KvTiles;
  static constexpr int kPanels = Multiplier::kPanels, kTiles = kSpan / kLanes;
  static constexpr int kLine = 2 * kLanes, kPaddedRows = kMaxAttentionRows + Multiplier::kRows;
  // A line more than a power of two, so that rows do not compete for the same sets of the cache.
  static constexpr int kScoreStride = kSpan + kLanes, kWeightStride = kSpan + kLine;

 public:
  static void attend(const AttentionTask& task) { Bf16Attention(task).run(); }

 private:
  explicit Bf16Attention(const AttentionTask& task)
      : task_(task),
        head_(task.cache.padded_head),
        query_stride_(whole(head_, kGroup) | kLine),
        tile_rows_(divide_up(task.rows, divide_up(task.rows, Multiplier::kRows))),
        multiplier_(tile_rows_),
        totals_(task, task.partials) {
    for (int r = 0; r < task.rows; ++r) {
      const float* query = task.queries + totals_.offset(r, task.query_stride);
      uint16_t* rounded = queries_ + r * query_stride_;
      __builtin_memset(rounded, 0, query_stride_ * sizeof(uint16_t));
      for (int d = 0; d < task.cache.head_size; ++d) rounded[d] = to_bf16(query[d] * task.scale);
      context_[r] = context_of(task, r);
    }
  }

  void run() {
    const int last_tile = (context_[task_.rows - 1] - 1) / kLanes;
    const int end_tile = lesser(last_tile + 1, task_.end_span * kTiles);
    for (int span = task_.first_span; span < task_.end_span; ++span) {
      start_ = span * kSpan;
      const auto [row, end_row] = rows_that_see(task_, context_, start_);
      if (row == end_row) continue;
      const Visible any{visible(row).begin, visible(end_row - 1).end};
      for (int i = any.begin / kLanes; i < 2 * kTiles; ++i) {
        const int tile = span * kTiles + i;
        tiles_[i] = tile < end_tile ? Kv::find(task_.cache, tile) : nullptr;
        if (span == task_.first_span && i < kTiles) prefetch(tiles_[i], 0, head_);
      }
      for (int r = row; r < end_row; r += tile_rows_) {
        const int rows = lesser(tile_rows_, end_row - r);
        score(r, rows, any, r == row);
        for (int i = 0; i < rows; ++i) weigh(r + i, any, scores_ + i * kScoreStride);
      }
      mix(row, end_row, any);
      // A weight of zero does not hide a NaN that is only for other rows to see.
      const bool is_spoilt = end_row - row > 1 && !is_finite(mixed_);
      for (int r = row; r < end_row; ++r) {
        if (is_spoilt) mix(r, r + 1, visible(r));
        totals_.merge(r, masses_[r], is_spoilt ? mixed_ : mixed_ + (r - row) * head_);
      }
    }
    task_.partials ? totals_.write_partials() : totals_.write_output();
  }

  Visible visible(int row) const { return visible_from(task_, context_[row] - start_); }

  // Blocks are scattered, so the hardware does not foresee them. A tile's values follow its keys.
  static void prefetch(const uint16_t* tile, int first_dimension, int dimensions) {
    for (int i = 0; tile && i < dimensions * kLanes; i += kLine) {
      __builtin_prefetch(tile + first_dimension * kLanes + i, 0, 2);
    }
  }

  void score(int row, int rows, Visible any, bool fetches_values) {
    const int end = divide_up(any.end, kLanes);
    for (int tile = any.begin / kLanes; tile < end; tile += kPanels) {
      const int panels = lesser(kPanels, end - tile);
      for (int i = 0; fetches_values && i < panels; ++i) prefetch(tiles_[tile + i], head_, head_);
      multiplier_.multiply(rows, panels,
                           {queries_ + row * query_stride_, size_t{1} * query_stride_,
                            tiles_ + tile, head_ / 2, scores_ + tile * kLanes, kScoreStride});
    }
  }

  // Turns one row's scores into the weights of all the values that any row sees.
  void weigh(int row, Visible any, float* scores) {
    using RegHalves = uint16_t __attribute__((vector_size(sizeof(Reg) / 2), may_alias));
    const Visible own = visible(row);
    const int first = own.begin / kLanes * kLanes, end = whole(own.end, kLanes);
    bias_and_mask(task_, row, context_[row] - start_, own, scores);
    for (int slot = own.end; slot < end; ++slot) scores[slot] = -kInfinity;
    const float peak = maximum(scores + first, end - first);

    uint16_t* weights = weights_ + row * kWeightStride;
    for (int slot = any.begin / kGroup * kGroup; slot < first; ++slot) weights[slot] = 0;
    for (int slot = end; slot < whole(any.end, kGroup); ++slot) weights[slot] = 0;
    Vec sum = broadcast(0.0f);
    for (int slot = first; slot < end; slot += kLanes) {
      const Vec exact = exp<4>(load(scores + slot) - broadcast(peak));
      PADDOCK_UNROLL for (int i = 0; i < kRegs; ++i) {
        const RegBits rounded = (RegBits)exact.reg[i] + 0x8000;
        reinterpret_cast<RegHalves*>(weights + slot)[i] =
            __builtin_convertvector(rounded >> 16, RegHalves);
        sum.reg[i] += (Reg)(rounded & 0xFFFF0000);
      }
    }
    masses_[row] = {peak, sum_lanes(sum)};
  }

  // Sums the values by weight, into the first rows of mixed_.
  void mix(int row, int end_row, Visible any) {
    const int first = any.begin / kGroup * kGroup, end = whole(any.end, kGroup);
    for (int d = 0; d < head_; d += kPanels * kLanes) {
      const int panels = lesser(kPanels, (head_ - d) / kLanes);
      const uint16_t* starts[kPanels];
      for (int v = 0; v < panels; ++v) starts[v] = values_[v] + first * kLanes;
      for (int slot = first; slot < end; slot += kLanes) {
        prefetch(tiles_[kTiles + slot / kLanes], d, panels * kLanes);
        for (int v = 0; v < panels; ++v) copy_values(slot, d + v * kLanes, any, values_[v]);
      }
      for (int r = row; r < end_row; r += tile_rows_) {
        multiplier_.multiply(
            lesser(tile_rows_, end_row - r), panels,
            {weights_ + r * kWeightStride + first, kWeightStride, starts, (end - first) / 2,
             mixed_ + (r - row) * head_ + d, size_t{1} * head_});
      }
    }
  }

  // Joins the tiles into one panel, with zeros in the masked slots, which may hold anything.
  PADDOCK_INLINE void copy_values(int first, int d, Visible any, uint16_t* panel) const {
    auto* to = reinterpret_cast<float*>(panel + first * kLanes);
    if (first + kLanes <= any.begin || first >= any.end) {
      __builtin_memset(to, 0, kLanes / 2 * sizeof(Vec));
      return;
    }
    const uint16_t* from = Kv::values(tiles_[first / kLanes], head_, d);
    const auto copy = PADDOCK_LAMBDA(auto is_seen) {
      PADDOCK_UNROLL for (int i = 0; i < kLanes; i += 2) {
        const uint32_t mask = is_seen(first + i) * 0xFFFFu | is_seen(first + i + 1) * 0xFFFF0000u;
        store(to + i / 2 * kLanes, keep_bits(load(from + i * kLanes), mask));
      }
    };
    if (first >= any.begin && first + kLanes <= any.end) return copy([](int) { return true; });
    copy([&](int slot) { return slot >= any.begin && slot < any.end; });
  }

  bool is_finite(const float* mix) const {
    Vec poison = broadcast(0.0f);
    for (int d = 0; d < head_; d += kLanes) poison = poison + (load(mix + d) - load(mix + d));
    return sum_lanes(poison) == 0;
  }

  const AttentionTask& task_;
  const int head_, query_stride_, tile_rows_;
  Multiplier multiplier_;
  int start_ = 0;  // the current span's first position
  int context_[kMaxAttentionRows];
  Mass masses_[kMaxAttentionRows];
  uint16_t* tiles_[2 * kTiles];  // this span's and the next one's; null past the task's last
  alignas(64) uint16_t queries_[kPaddedRows * (kMaxHeadSize + kLine)];
  alignas(64) float scores_[Multiplier::kRows * kScoreStride];
  alignas(64) uint16_t weights_[kPaddedRows * kWeightStride];
  alignas(64) uint16_t values_[kPanels][kSpan * kLanes];
  alignas(64) float mixed_[(kMaxAttentionRows + 2) * kMaxHeadSize];
  Totals totals_;
};

template <class Multiplier>
constexpr AttentionKernel kBf16Kernel = {Bf16KvTiles::store_key, Bf16KvTiles::store_value,
                                         Bf16Attention<Multiplier>::attend, finish_attention};

// For both 16-bit caches. It multiplies in bf16, so it would gain nothing by keeping f16.
template <class Multiplier>
constexpr AttentionKernels kBf16Attention = {{kBf16Kernel<Multiplier>, kBf16Kernel<Multiplier>}};

}  // namespace
}  // namespace paddock
