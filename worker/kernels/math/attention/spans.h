// What all attention kernels share.
//
// A query's context is cut into spans at fixed positions. Each span gets a softmax of its own, and
// the spans are merged in order. So a row's bits depend on neither the block size nor the rows
// beside it, and prefill and decode are the same arithmetic.
#pragma once

#include "math/softmax.h"

namespace paddock {
namespace {

// The slots [begin, end) of a span that one row sees. Both grow from row to row.
struct Visible {
  int begin, end;
};

// How many positions a task's row has before its end, its own included.
PADDOCK_INLINE int context_of(const AttentionTask& task, int r) {
  return task.horizon ? task.horizon : task.first_position + (task.first_row + r) / task.group + 1;
}

// `end` is a row's context, counted from the span's start.
PADDOCK_INLINE Visible visible_from(const AttentionTask& task, int end) {
  return {end > task.window ? end - task.window : 0, lesser(end, kSpan)};
}

struct RowRun {
  int first, end;
};

PADDOCK_INLINE RowRun rows_that_see(const AttentionTask& task, const int* context, int span_start) {
  int row = 0, end = task.rows;
  while (row < end && context[row] <= span_start) ++row;
  while (end > row && context[end - 1] - task.window >= span_start + kSpan) --end;
  return {row, end};
}

// Adds ALiBi, and masks the slots of the first vector that lie before the window.
PADDOCK_INLINE void bias_and_mask(const AttentionTask& task, int r, int end, Visible visible,
                                  float* scores) {
  const int first = visible.begin / kLanes * kLanes;
  if (task.slopes) {
    const float slope = task.slopes[(task.first_row + r) % task.group];
    for (int slot = first; slot < visible.end; ++slot) scores[slot] += slope * (slot + 1 - end);
  }
  for (int slot = first; slot < visible.begin; ++slot) scores[slot] = -kInfinity;
}

// A softmax over some positions: the largest score, and the sum of exp(score - peak).
struct Mass {
  float peak, sum;
};

// A task's rows, over the spans so far.
struct Totals {
  // A sink counts once, so partial results leave it out.
  Totals(const AttentionTask& task, bool is_partial) : task(task), head(task.cache.padded_head) {
    for (int r = 0; r < task.rows; ++r) {
      masses[r] = task.sinks && !is_partial
                      ? Mass{task.sinks[(task.first_row + r) % task.group], 1.0f}
                      : Mass{-kInfinity, 0.0f};
    }
    __builtin_memset(mixes, 0, task.rows * head * sizeof(float));
  }

  void merge(int r, Mass span, const float* span_mix) {
    const float peak = masses[r].peak > span.peak ? masses[r].peak : span.peak;
    const Vec old_share = exp(broadcast(masses[r].peak - peak));
    const Vec new_share = exp(broadcast(span.peak - peak));
    float* mix = mixes + r * head;
    for (int d = 0; d < head; d += kLanes) {
      store(mix + d, multiply_add(load(span_mix + d), new_share, load(mix + d) * old_share));
    }
    masses[r] = {peak, masses[r].sum * old_share.reg[0][0] + span.sum * new_share.reg[0][0]};
  }

  size_t offset(int r, size_t stride) const {
    const int row = task.first_row + r;
    return row / task.group * stride + row % task.group * task.cache.head_size;
  }

  void write_output() const {
    for (int r = 0; r < task.rows; ++r) {
      float* __restrict output = task.output + offset(r, task.output_stride);
      const float share = 1.0f / masses[r].sum;
      for (int d = 0; d < task.cache.head_size; ++d) output[d] = mixes[r * head + d] * share;
    }
  }

  float* partial(int span, int r) const {
    return task.partials + r * task.partial_stride + static_cast<size_t>(span) * (head + kLanes);
  }

  void write_partials() const {
    for (int r = 0; r < task.rows; ++r) {
      __builtin_memcpy(partial(0, r), mixes + r * head, head * sizeof(float));
      __builtin_memcpy(partial(0, r) + head, &masses[r], sizeof(Mass));
    }
  }

  const AttentionTask& task;
  const int head;
  Mass masses[kMaxAttentionRows];
  alignas(64) float mixes[kMaxAttentionRows * kMaxHeadSize];
};

void finish_attention(const AttentionTask& task) {
  Totals totals(task, false);
  for (int span = 0; span < task.end_span - task.first_span; ++span) {
    for (int r = 0; r < task.rows; ++r) {
      const float* mix = totals.partial(span, r);
      const Mass mass{mix[totals.head], mix[totals.head + 1]};
      if (mass.sum != 0) totals.merge(r, mass, mix);  // else the row sees none of this span
    }
  }
  totals.write_output();
}

}  // namespace
}  // namespace paddock
