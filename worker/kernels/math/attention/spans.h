// A query's context is cut into spans at fixed positions. Each span gets a softmax of its own, and
// the spans are merged in order. So a row's bits depend on neither the block size nor the rows
// beside it, and prefill and decode are the same arithmetic.
#pragma once

#include "math/attention/butterflies.h"
#include "math/number_formats.h"

namespace paddock {
namespace {

PADDOCK_INLINE Vec affine(Vec x, Vec scale, Vec shift) {
  PADDOCK_EACH_REG(scale_and_shift(x.reg[i], scale.reg[i], shift.reg[i]));
}
PADDOCK_INLINE Vec unless_zero(Vec test, Vec value, Vec otherwise) {
  PADDOCK_EACH_REG(test.reg[i] != 0 ? value.reg[i] : otherwise.reg[i]);
}

// For x up to 0. It is exactly 1 there, and exactly 0 from -88 down. It is within 2e-7 of its value
// where that matters, or 1e-4 if kRough, in about half the operations of exp().
template <bool kRough = false>
PADDOCK_INLINE Vec decay(Vec x) {
  // Fitted to (2^f - 1) / f, for f within a half of 0.
  constexpr float kCubic[] = {0.693282928f, 0.242210969f, 0.0550089309f};
  constexpr float kQuintic[] = {0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151281f,
                                0.00132647272f};
  const float* terms = kRough ? kCubic : kQuintic;
  constexpr int kLast = kRough ? 2 : 4;
  // The magic number rounds x / ln 2 to an integer n, and leaves n + 127 in the low bits.
  const Vec log2_e = broadcast(1.44269504f), magic = broadcast(kRoundingMagic + 127.0f);
  // Against a constant that it knows, GCC compares and blends, where one instruction would do.
  RegBits least = RegBits{} + bits_of(-88.0f);
  settle(least);
  PADDOCK_UNROLL for (Reg& reg : x.reg) reg = (Reg)least > reg ? (Reg)least : reg;
  const Vec biased = affine(x, log2_e, magic), rest = affine(x, log2_e, magic - biased);
  Vec series = broadcast(terms[kLast]);
  PADDOCK_UNROLL for (int i = kLast - 1; i >= 0; --i) {
    series = affine(series, rest, broadcast(terms[i]));
  }
  return affine(series, rest, broadcast(1.0f)) * shift_bits_left(biased, 23);
}

// For each row, a softmax over some positions: the largest score, and the sum of exp(score - peak).
// A sum of 0 means that the row sees none of them.
struct Masses {
  alignas(64) float peaks[kMaxAttentionRows] = {}, sums[kMaxAttentionRows] = {};
};

PADDOCK_INLINE size_t row_offset(const AttentionTask& task, int r, size_t stride) {
  const int row = task.first_row + r;
  return row / task.group * stride + row % task.group * task.cache.head_size;
}

// A row's mix of values, followed by its peak and its sum.
PADDOCK_INLINE float* partial_of(const AttentionTask& task, int span, int r) {
  return task.partials + r * task.partial_stride +
         static_cast<size_t>(span - task.first_span) * (task.cache.padded_head + kLanes);
}

// A task's rows, over the spans so far.
class Totals {
 public:
  explicit Totals(const AttentionTask& task) : task_(task), head_(task.cache.padded_head) {
    for (int r = 0; r < task.rows; ++r) {
      masses_.peaks[r] = task.sinks ? task.sinks[(task.first_row + r) % task.group] : -kInfinity;
      masses_.sums[r] = task.sinks != nullptr;
    }
    __builtin_memset(mixes_, 0, task.rows * head_ * sizeof(float));
  }

  // Starts on another span. Each row that sees it must then add its mix.
  void enter(const Masses& span) {
    for (int r = 0; r < task_.rows; r += kLanes) {
      const Vec old_peak = load(masses_.peaks + r), old_sum = load(masses_.sums + r);
      const Vec new_peak = load(span.peaks + r), new_sum = load(span.sums + r);
      const Vec peak = max(old_peak, new_peak);
      const Vec old_share = decay(old_peak - peak), new_share = decay(new_peak - peak);
      store(old_shares_ + r, old_share);
      store(new_shares_ + r, new_share);
      store(masses_.peaks + r, unless_zero(new_sum, peak, old_peak));
      store(masses_.sums + r,
            unless_zero(new_sum, old_sum * old_share + new_sum * new_share, old_sum));
    }
  }

  template <class MixAt>
  PADDOCK_INLINE void add(int r, MixAt mix_at) {
    const Vec old_share = broadcast(old_shares_[r]), new_share = broadcast(new_shares_[r]);
    float* mix = mixes_ + r * head_;
    for (int d = 0, head = head_; d < head; d += kLanes) {
      store(mix + d, affine(mix_at(d), new_share, load(mix + d) * old_share));
    }
  }

  void write_output(bool is_rotated) {
    for (int r = 0; r < task_.rows; ++r) {
      float* __restrict output = task_.output + row_offset(task_, r, task_.output_stride);
      float* mix = mixes_ + r * head_;
      if (is_rotated) hadamard(mix, head_);
      const float share = 1.0f / masses_.sums[r] / (is_rotated ? hadamard_block(head_) : 1);
      for (int d = 0; d < task_.cache.head_size; ++d) output[d] = mix[d] * share;
    }
  }

 private:
  const AttentionTask& task_;
  const int head_;
  Masses masses_;
  alignas(64) float old_shares_[kMaxAttentionRows], new_shares_[kMaxAttentionRows];
  alignas(64) float mixes_[kMaxAttentionRows * kMaxHeadSize];
};

template <bool kRotated>
void finish_attention(const AttentionTask& task) {
  Totals totals(task);
  Masses masses;
  for (int span = task.first_span; span < task.end_span; ++span) {
    for (int r = 0; r < task.rows; ++r) {
      const float* mass = partial_of(task, span, r) + task.cache.padded_head;
      masses.peaks[r] = mass[0];
      masses.sums[r] = mass[1];
    }
    totals.enter(masses);
    for (int r = 0; r < task.rows; ++r) {
      const float* mix = partial_of(task, span, r);
      if (masses.sums[r] != 0) totals.add(r, PADDOCK_LAMBDA(int d) { return load(mix + d); });
    }
  }
  totals.write_output(kRotated);
}

}  // namespace
}  // namespace paddock
