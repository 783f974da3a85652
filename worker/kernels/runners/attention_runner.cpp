#include "runners/attention_runner.h"

namespace paddock {

void AttentionRunner::run(const AttentionOperands& operands, const Batch& batch,
                          std::span<const Place> places) {
  const KvCache& cache = operands.cache;
  const AttentionKernel& kernel = runtime_.kernels.attention[static_cast<int>(cache.format)];
  const bool stores = operands.qkv.width > operands.output.width;
  for_each_row(runtime_.pool, batch.rows(), [&](int row) {
    const auto [segment, position] = places[row];
    const float* key = operands.qkv.row(row) + operands.output.width;
    for (int head = 0; stores && head < cache.heads; ++head, key += cache.head_size) {
      kernel.store_key(cache.view(head, *segment), position, key);
      kernel.store_value(cache.view(head, *segment), position, key + cache.heads * cache.head_size);
    }
    operands.output.clear_padding(row);
  });

  plan(operands, batch);
  // A lone long sequence has too few heads to keep the threads evenly busy.
  const int threads = runtime_.pool.threads();
  const auto is_long = [](const AttentionTask& task) {
    return task.end_span - task.first_span > 1;
  };
  if (threads > 1 && std::ssize(tasks_) < 4 * threads && std::ranges::any_of(tasks_, is_long)) {
    return run_by_spans(kernel, cache.padded_head());
  }
  runtime_.pool.run(tasks_.size(), [&](int index) { kernel.attend(tasks_[index]); });
}

void AttentionRunner::plan(const AttentionOperands& operands, const Batch& batch) {
  const auto& [qkv, cache, scale, window, slopes, sinks, causal, output] = operands;
  const int group = output.width / (cache.heads * cache.head_size);
  tasks_.clear();
  // Heads come first, so that each thread's share has some of every segment, long or short.
  for (int head = 0; head < cache.heads; ++head) {
    const int column = head * group * cache.head_size;
    int segment_row = 0;
    for (const Segment& segment : batch.segments) {
      const int horizon = causal ? 0 : segment.first_position + segment.tokens;
      for (int row = 0; row < segment.tokens * group; row += kMaxAttentionRows) {
        const int rows = std::min(kMaxAttentionRows, segment.tokens * group - row);
        const int first = segment.first_position + row / group;
        const int last = causal ? segment.first_position + (row + rows - 1) / group : horizon - 1;
        tasks_.push_back({.cache = cache.view(head, segment),
                          .queries = qkv.row(segment_row) + column,
                          .query_stride = qkv.stride,
                          .output = output.row(segment_row) + column,
                          .output_stride = output.stride,
                          .group = group,
                          .first_position = segment.first_position,
                          .first_row = row,
                          .rows = rows,
                          .scale = scale,
                          .window = window,
                          .slopes = slopes.empty() ? nullptr : &slopes[head * group],
                          .sinks = sinks.empty() ? nullptr : &sinks[head * group],
                          .first_span = std::max(0, first + 1 - window) / kSpan,
                          .end_span = last / kSpan + 1,
                          .partials = nullptr,
                          .partial_stride = 0,
                          .horizon = horizon});
      }
      segment_row += segment.tokens;
    }
  }
}

void AttentionRunner::run_by_spans(const AttentionKernel& kernel, int padded_head) {
  size_t rows = 0;
  for (const AttentionTask& task : tasks_) rows += task.rows * (task.end_span - task.first_span);
  partials_.resize(std::max(partials_.size(), rows * (padded_head + kLanes)));

  span_tasks_.clear();
  float* unused = partials_.data();
  for (AttentionTask& task : tasks_) {
    task.partials = unused;
    task.partial_stride = size_t{1} * (task.end_span - task.first_span) * (padded_head + kLanes);
    for (int span = task.first_span; span < task.end_span; ++span) {
      AttentionTask& part = span_tasks_.emplace_back(task);
      part.first_span = span;
      part.end_span = span + 1;
      part.partials += (span - task.first_span) * (padded_head + kLanes);
    }
    unused += task.rows * task.partial_stride;
  }
  runtime_.pool.run(span_tasks_.size(), [&](int index) { kernel.attend(span_tasks_[index]); });
  runtime_.pool.run(tasks_.size(), [&](int index) { kernel.finish(tasks_[index]); });
}

}  // namespace paddock
