// Each span of the list gets a softmax of its own, and the spans are merged in order, as spans.h
// explains. An entry that a row does not see adds exactly nothing to it.
#pragma once

#include "math/attention/spans.h"
#include "math/latent/products.h"

namespace paddock {
namespace {

constexpr int kLatentGroups = kMaxLatentRows / kLanes;
// Below any score, and yet its difference from itself is 0.
constexpr float kNoPeak = -3e38f;

PADDOCK_INLINE Vec lanes_of(const LatentTask& task, int group, auto field) {
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    lanes[i] = field(task.rows[lesser(group * kLanes + i, task.row_count - 1)]);
  }
  return load(lanes);
}

// Each group's mix of values over the spans so far, a vector for each dimension.
class LatentTotals {
 public:
  LatentTotals(const LatentTask& task, std::byte* memory)
      : task_(task),
        size_(in_whole_vectors(task.form.value_size)),
        mixes_(reinterpret_cast<Vec*>(memory)) {
    const int groups = divide_up(task.row_count, kLanes);
    for (int group = 0; group < groups; ++group) {
      peaks_[group] =
          max(broadcast(kNoPeak), lanes_of(task, group, [](auto& r) { return r.sink; }));
      sums_[group] = lanes_of(task, group, [](auto& r) { return r.sink > kNoPeak; });
    }
    __builtin_memset(memory, 0, groups * size_ * sizeof(Vec));
  }

  void enter(int group, Vec peak, Vec sum) {
    const Vec highest = max(peaks_[group], peak);
    old_shares_[group] = decay(peaks_[group] - highest);
    new_shares_[group] = decay(peak - highest);
    peaks_[group] = highest;
    sums_[group] = sums_[group] * old_shares_[group] + sum * new_shares_[group];
  }

  PADDOCK_INLINE void add(int group, int dimension, Vec mix) {
    Vec& total = mixes_[group * size_ + dimension];
    total = affine(mix, new_shares_[group], total * old_shares_[group]);
  }

  void write_output() const {
    for (int r = 0; r < task_.row_count; ++r) {
      const float* mix = reinterpret_cast<const float*>(mixes_ + r / kLanes * size_) + r % kLanes;
      const float share = 1 / reinterpret_cast<const float*>(sums_)[r];
      float* __restrict output = task_.rows[r].output;
      for (int d = 0, size = task_.form.value_size; d < size; ++d) {
        output[d] = mix[d * kLanes] * share;
      }
    }
  }

 private:
  const LatentTask& task_;
  const int size_;
  Vec* const mixes_;
  Vec peaks_[kLatentGroups], sums_[kLatentGroups];
  Vec old_shares_[kLatentGroups], new_shares_[kLatentGroups];
};

// A group's mix of one span's values, followed by its peak and its sum.
PADDOCK_INLINE Vec* latent_partial(const LatentTask& task, int first, int group) {
  const size_t span = (first - task.first) / kLatentSpan;
  return reinterpret_cast<Vec*>(task.partials +
                                span * latent_partial_floats(task.form, task.row_count) +
                                group * latent_partial_floats(task.form, kLanes));
}

template <class Terms>
class LatentAttention {
  using Term = typename Terms::Term;
  static constexpr int kPack = LatentScores<Terms>::kPack;

 public:
  static void attend(const LatentTask& task) { LatentAttention(task).run(); }

 private:
  explicit LatentAttention(const LatentTask& task)
      : task_(task),
        groups_(divide_up(task.row_count, kLanes)),
        size_(in_whole_vectors(task.form.value_size)),
        scores_(task),
        totals_(task, scores_.spare) {}

  void run() {
    for (int first = task_.first; first < task_.end; first += kLatentSpan) {
      scores_.enter(first);
      for (int group = 0; group < groups_; ++group) weigh(first, group);
      for (int dimension = 0; dimension < size_; dimension += kLanes) mix(first, dimension);
    }
    if (!task_.partials) totals_.write_output();
  }

  void weigh(int first, int group) {
    Vec scores[kLatentSpan];
    scores_.score(group, scores);
    const int slots = scores_.slots;
    const Vec seen = lanes_of(task_, group, [&](auto& row) { return row.entries - first; });
    Vec peak = broadcast(kNoPeak), sum{}, most{}, total{};
    for (int slot = 0; slot < slots; ++slot) {
      const Vec left = max(seen - broadcast(slot), Vec{});
      peak = max(scores[slot] = unless_zero(left, scores[slot], broadcast(-kInfinity)), peak);
    }
    // The values' steps go into the weights.
    for (int slot = 0; slot < slots; ++slot) {
      const Vec weight = decay(scores[slot] - peak);
      scores[slot] = weight * broadcast(step_of(scores_.entries[slot], kValuePart));
      sum = sum + weight;
      most = max(scores[slot], most);
      total = total + scores[slot];
    }
    if constexpr (kPack == 1) {
      for (int slot = 0; slot < slots; ++slot) weights_[group][slot] = scores[slot];
      units_[group] = broadcast(1);
    } else {
      units_[group] = max(max(most / broadcast(kMostWordLevel), broadcast(1e-30f)),
                          total / broadcast(kMostTotalWeight));
      const Vec factor = broadcast(1) / units_[group], magic = broadcast(kRoundingMagic);
      for (int slot = 0; slot < slots; slot += 2) {
        weights_[group][slot / 2] =
            paired(scores[slot] * factor + magic, scores[slot + 1] * factor + magic);
      }
    }
    if (!task_.partials) return totals_.enter(group, peak, sum);
    Vec* mass = latent_partial(task_, first, group) + size_;
    mass[0] = peak;
    mass[1] = sum;
  }

  // The low halves of their lanes.
  static PADDOCK_INLINE Vec paired(Vec low, Vec high) {
    PADDOCK_EACH_REG((Reg)(((RegBits)low.reg[i] & 0xFFFF) | (RegBits)high.reg[i] << 16));
  }

  PADDOCK_INLINE Vec values_at(int step, int dimension) const {
    if constexpr (kPack == 1) return load(scores_.values(step) + dimension);
    const auto* low = reinterpret_cast<const uint16_t*>(scores_.values(kPack * step)) + dimension;
    const auto* high =
        reinterpret_cast<const uint16_t*>(scores_.values(kPack * step + kPack - 1)) + dimension;
    PADDOCK_EACH_REG((Reg)(widen_u16(low + i * kRegLanes) | widen_u16(high + i * kRegLanes) << 16));
  }

  void mix(int first, int dimension) {
    const int steps = scores_.slots / kPack;
    Vec panel[kLatentSpan / kPack];
    for (int step = 0; step < steps; ++step) panel[step] = values_at(step, dimension);
    for (int group = 0; group < groups_; ++group) {
      Vec* partial = task_.partials ? latent_partial(task_, first, group) : nullptr;
      PADDOCK_KEEP_LOOP for (int lane = 0; lane < kLanes; lane += kLatentTile) {
        const auto* words = reinterpret_cast<const uint32_t*>(panel) + lane;
        Vec sums[kLatentTile];
        multiply_lanes<Terms>(
            sums, weights_[group], steps,
            PADDOCK_LAMBDA(int i, size_t step) { return words + step * kLanes + i; });
        PADDOCK_UNROLL for (int i = 0; i < kLatentTile; ++i) {
          const Vec mixed = sums[i] * units_[group];
          partial ? void(partial[dimension + lane + i] = mixed)
                  : totals_.add(group, dimension + lane + i, mixed);
        }
      }
    }
  }

  const LatentTask& task_;
  const int groups_, size_;
  LatentScores<Terms> scores_;
  LatentTotals totals_;
  Vec units_[kLatentGroups];
  Vec weights_[kLatentGroups][kLatentSpan / kPack];
};

inline void finish_latent(const LatentTask& task) {
  LatentTotals totals(task, task.scratch);
  const int size = in_whole_vectors(task.form.value_size);
  for (int group = 0; group * kLanes < task.row_count; ++group) {
    for (int first = task.first; first < task.end; first += kLatentSpan) {
      const Vec* partial = latent_partial(task, first, group);
      totals.enter(group, partial[size], partial[size + 1]);
      for (int d = 0; d < size; ++d) totals.add(group, d, partial[d]);
    }
  }
  totals.write_output();
}

template <class Terms>
void rate_entries(const LatentTask& task, const float* weights, float* ratings) {
  LatentScores<Terms> scorer(task);
  for (int first = task.first; first < task.end; first += kLatentSpan) {
    scorer.enter(first);
    Vec scores[kLatentSpan], sums[kLatentSpan] = {};
    for (int row = 0; row < task.row_count; row += kLanes) {
      scorer.score(row / kLanes, scores);
      const Vec weight = load_partial(weights + row, task.row_count - row, 0.0f);
      for (int slot = 0; slot < scorer.slots; ++slot) {
        sums[slot] = sums[slot] + max(scores[slot], Vec{}) * weight;
      }
    }
    for (int slot = 0; slot < lesser(kLatentSpan, task.end - first); ++slot) {
      *ratings++ = fold_sum(sums[slot]);
    }
  }
}

template <class Terms>
constexpr LatentKernel kLatent = {LatentAttention<Terms>::attend, finish_latent,
                                  rate_entries<Terms>};

}  // namespace
}  // namespace paddock
