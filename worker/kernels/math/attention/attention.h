// Attention over the paged cache, which it reads in place.
//
// Numbers says what the cache holds, and turns queries and softmax weights into the inputs of the
// Multiplier's products. A weight may take several parts, each with a product of its own.
#pragma once

#include "math/attention/multiplier.h"
#include "math/attention/spans.h"

namespace paddock {
namespace {

template <class Numbers, class Multiplier>
class Attention {
  using Kv = KvTiles<Numbers::kFormat>;
  using Input = typename Numbers::Input;
  static constexpr int kParts = Numbers::kParts, kRun = Multiplier::kTileRun;
  static constexpr int kPaddedRows = kMaxAttentionRows + Multiplier::kRows;
  static constexpr int kMixRows = Multiplier::kMixesAllRows ? kPaddedRows : Multiplier::kRows;
  // Values are prefetched while keys are read, and the next span's keys while values are. In
  // integers that is too few bytes ahead, so both are fetched a whole span before.
  static constexpr bool kSpanAhead = Numbers::kIsQuantized;

 public:
  static void attend(const AttentionTask& task) { Attention(task).run(); }

 private:
  struct Rows {
    int first, end;
  };

  explicit Attention(const AttentionTask& task)
      : task_(task),
        head_(task.cache.padded_head),
        tile_rows_(divide_up(task.rows, divide_up(task.rows, Multiplier::kRows))),
        multiplier_(tile_rows_),
        totals_(task) {
    for (int r = 0; r < task.rows; ++r) {
      const float* query = task.queries + row_offset(task, r, task.query_stride);
      alignas(64) float scaled[kMaxHeadSize];
      for (int d = 0; d < head_; d += kLanes) {
        store(scaled + d,
              load_partial(query + d, task.cache.head_size - d, 0.0f) * broadcast(task.scale));
      }
      numbers_.set_query(r, scaled, head_, queries_[r]);
      const int position = task.first_position + (task.first_row + r) / task.group;
      starts_[r] = first_seen(task.mask, position);
      context_[r] = end_seen(task.mask, position);
    }
  }

  void run() {
    const int found = find_tiles(task_.first_span);
    // A line from each tile in turn: a core reads faster from many pages at once than from one.
    for (size_t at = 0; at < (kSpanAhead ? 2 : 1) * Kv::half_bytes(head_); at += kLineBytes) {
      for (int i = 0; i < found; ++i) __builtin_prefetch(next_keys_[i] + at, 0, 2);
    }
    for (span_ = task_.first_span; span_ < task_.end_span; ++span_) {
      for (int i = 0; i < kSpanTiles; ++i) {
        keys_[i] = next_keys_[i];
        values_[i] = next_values_[i];
      }
      numbers_.enter_span(keys_);
      find_tiles(span_ + 1);
      Rows rows{0, task_.rows};
      while (rows.first < rows.end && visible(rows.first).end <= 0) ++rows.first;
      while (rows.first < rows.end && visible(rows.end - 1).begin >= kSpan) --rows.end;
      masses_ = {};
      weigh_all(rows);
      task_.partials ? write_masses() : totals_.enter(masses_);
      mix_all(rows);
    }
    if (!task_.partials) totals_.write_output(Numbers::kIsQuantized);
  }

  // The nearest tile that the task sees stands in for one that it does not. Returns the number of
  // them up to the last that it sees.
  int find_tiles(int span) {
    const int first = starts_[0] / kLanes;
    const int last =
        lesser((context_[task_.rows - 1] - 1) / kLanes, task_.end_span * kSpanTiles - 1);
    for (int i = 0; i < kSpanTiles; ++i) {
      next_keys_[i] = Kv::find(task_.cache, lesser(greater(span * kSpanTiles + i, first), last));
      for (int at = -Kv::kScaleBytes; at < 0; at += kLineBytes)
        __builtin_prefetch(next_keys_[i] + at, 0, 2);
      next_values_[i] = next_keys_[i] + Kv::half_bytes(head_);
    }
    return lesser(kSpanTiles, last + 1 - span * kSpanTiles);
  }

  Visible visible(int row) const {
    return {greater(0, starts_[row] - span_ * kSpan), lesser(context_[row] - span_ * kSpan, kSpan)};
  }

  // The slots that are multiplied for these rows.
  Visible covered(Rows rows) const {
    constexpr int kUnit = kRun * kLanes;
    return {visible(rows.first).begin / kUnit * kUnit,
            divide_up(visible(rows.end - 1).end, kUnit) * kUnit};
  }

  // For one of several passes over `read`, which share the prefetching of `wanted` evenly.
  Halves halves(const std::byte* const* read, const std::byte* const* wanted, Visible slots,
                int pass, int passes) {
    __builtin_memcpy(ahead_, read, sizeof ahead_);
    for (int i = pass; i < kSpanTiles; i += passes) ahead_[i] = wanted[i];
    return {read, ahead_, slots.begin / kLanes, slots.end / kLanes, head_};
  }

  void weigh_all(Rows all) {
    const int passes = divide_up(all.end - all.first, tile_rows_);
    for (int pass = 0, row = all.first; pass < passes; ++pass, row += tile_rows_) {
      const Rows rows{row, lesser(row + tile_rows_, all.end)};
      const Visible slots = covered(Multiplier::kMixesAllRows ? all : rows);
      multiplier_.score(rows.end - row, queries_[row],
                        halves(keys_, kSpanAhead ? next_keys_ : values_, slots, pass, passes),
                        scores_[0]);
      // In two loops, so that no row waits for its own peak.
      for (int r = row; r < rows.end; ++r) masses_.peaks[r] = find_peak(r, slots, scores_[r - row]);
      for (int r = row; r < rows.end; ++r) {
        masses_.sums[r] =
            numbers_.weigh(r, scores_[r - row], masses_.peaks[r], slots, weights_[0][r],
                           kParts > 1 ? weights_[kParts - 1][r] : nullptr);
      }
    }
  }

  // Finishes a row's scores, with their biases and the mask, and returns the largest.
  PADDOCK_INLINE float find_peak(int row, Visible slots, float* scores) const {
    numbers_.scale_scores(row, scores, slots);
    const Visible own = visible(row);
    if (task_.slopes) {
      const float slope = task_.slopes[(task_.first_row + row) % task_.group];
      const int last = context_[row] - span_ * kSpan - 1;
      for (int slot = own.begin; slot < own.end; ++slot) scores[slot] += slope * (slot - last);
    }
    if (task_.distance_biases) {
      const int position = task_.first_position + task_.first_row + row;
      const float* __restrict biases = task_.distance_biases + (span_ * kSpan - position);
      for (int slot = own.begin; slot < own.end; ++slot) scores[slot] += biases[slot];
    }
    for (int slot = slots.begin; slot < own.begin; ++slot) scores[slot] = -kInfinity;
    for (int slot = own.end; slot < slots.end; ++slot) scores[slot] = -kInfinity;
    Vec even = load(scores + slots.end - kLanes), odd = even;
    for (int slot = slots.begin; slot + kLanes < slots.end; slot += 2 * kLanes) {
      even = max(load(scores + slot), even);
      odd = max(load(scores + slot + kLanes), odd);
    }
    return fold_max(max(even, odd));
  }

  void mix_all(Rows all) {
    const int each = Multiplier::kMixesAllRows ? kMaxAttentionRows : tile_rows_;
    const int passes = divide_up(all.end - all.first, each) * kParts;
    for (int pass = 0, row = all.first; pass < passes; row += each) {
      const Rows rows{row, lesser(row + each, all.end)};
      const Visible slots = covered(rows);
      for (int part = 0; part < kParts; ++part, ++pass) {
        multiplier_.mix(
            rows.end - row, weights_[part][row],
            halves(values_, kSpanAhead ? next_values_ : next_keys_, slots, pass, passes),
            mixes_[part][0]);
      }
      if constexpr (!Numbers::kIsQuantized) {
        // A masked slot may hold anything, and a weight of zero does not hide a NaN.
        const bool masks =
            visible(rows.end - 1).begin > slots.begin || visible(row).end < slots.end;
        if (masks && !is_finite(mixes_[0][0])) {
          for (int r = row; r < rows.end; ++r) mix_with_care(r);
          continue;
        }
      }
      for (int r = row; r < rows.end; ++r) keep(r, r - row);
    }
  }

  bool is_finite(const float* mix) const {
    Vec poison = broadcast(0.0f);
    for (int d = 0; d < head_; d += kLanes) poison = poison + (load(mix + d) - load(mix + d));
    return fold_sum(poison) == 0;
  }

  // Mixes one row, from copies of the tiles at its edges that have zeros in the masked slots.
  __attribute__((noinline, cold)) void mix_with_care(int row) {
    alignas(64) std::byte copies[2 * kRun][Kv::half_bytes(kMaxHeadSize)];
    const std::byte* read[kSpanTiles] = {};
    const Visible own = visible(row), slots = covered({row, row + 1});
    for (int first = slots.begin, used = 0; first < slots.end; first += kLanes) {
      const std::byte*& values = read[first / kLanes] = values_[first / kLanes];
      if (first >= own.begin && first + kLanes <= own.end) continue;
      __builtin_memcpy(copies[used], values, Kv::half_bytes(head_));
      for (int slot = first; slot < first + kLanes; ++slot) {
        if (slot < own.begin || slot >= own.end) Numbers::erase(copies[used], head_, slot - first);
      }
      values = copies[used++];
    }
    multiplier_.mix(1, weights_[0][row], halves(read, read, slots, 0, 1), mixes_[0][0]);
    keep(row, 0);
  }

  PADDOCK_INLINE void keep(int row, int index) {
    const auto mix_at = numbers_.mix_of(row, mixes_[0][index], mixes_[kParts - 1][index]);
    if (!task_.partials) return totals_.add(row, mix_at);
    float* partial = partial_of(task_, span_, row);
    for (int d = 0; d < head_; d += kLanes) store(partial + d, mix_at(d));
  }

  void write_masses() const {
    for (int r = 0; r < task_.rows; ++r) {
      float* mass = partial_of(task_, span_, r) + head_;
      mass[0] = masses_.peaks[r];
      mass[1] = masses_.sums[r];
    }
  }

  const AttentionTask& task_;
  const int head_, tile_rows_;
  Multiplier multiplier_;
  Numbers numbers_;
  int span_ = 0;
  int starts_[kMaxAttentionRows], context_[kMaxAttentionRows];  // of the positions that a row sees
  const std::byte *keys_[kSpanTiles], *values_[kSpanTiles];
  const std::byte *next_keys_[kSpanTiles], *next_values_[kSpanTiles];
  const std::byte* ahead_[kSpanTiles];
  Masses masses_;  // of this span
  alignas(64) Input queries_[kPaddedRows][kQueryStride<Input>];
  alignas(64) float scores_[Multiplier::kRows][kScoreStride];
  alignas(64) Input weights_[kParts][kPaddedRows][kWeightStride<Input>];
  alignas(64) float mixes_[kParts][kMixRows][kMixStride];
  Totals totals_;
};

template <class Numbers, class Multiplier>
constexpr AttentionKernel kAttention = {Numbers::store_key, Numbers::store_value,
                                        Attention<Numbers, Multiplier>::attend,
                                        finish_attention<Numbers::kIsQuantized>};

}  // namespace
}  // namespace paddock
