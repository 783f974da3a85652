#include "runners/attention/attention_runner.h"

namespace paddock {
namespace {

const AttentionKernel& kernel_for(const Runtime& runtime, const KvCache& cache) {
  return runtime.kernels.attention.by_format[static_cast<int>(cache.format)];
}

// One layer's attention, in one step.
struct Layer {
  const AttentionOperands& operands;
  const AttentionKernel& kernel;
  const AttentionPlan& plan;
  float* partials;
  const Epilogue& after;

  AttentionTask task_of(const Strip& strip, int head) const {
    const auto& [qkv, cache, scale, slopes, sinks, output, shape, biases] = operands;
    const Segment& segment = *strip.segment;
    const int group = shape.query_heads, column = head * group * cache.head_size;
    return {.cache = cache.view(head, segment),
            .queries = qkv.row(strip.segment_row) + column,
            .query_stride = qkv.stride,
            .output = output.row(strip.segment_row) + column,
            .output_stride = output.stride,
            .group = group,
            .first_position = segment.first_position,
            .first_row = strip.first_row,
            .rows = strip.rows,
            .scale = scale,
            .mask = shape.mask(segment),
            .slopes = slopes.empty() ? nullptr : &slopes[head * group],
            .sinks = sinks.empty() ? nullptr : &sinks[head * group],
            .distance_biases = biases ? biases->row(head) + biases->width / 2 : nullptr,
            .first_span = strip.first_span(),
            .end_span = strip.end_span(),
            .partials = nullptr,
            .partial_stride = plan.partial_floats() * strip.spans()};
  }

  void attend(const AttentionPlan::Part& part) const {
    const Strip& strip = plan.strips[part.strip];
    AttentionTask task = task_of(strip, part.head);
    if (TracedWork* work = Trace::current()) describe(task, strip, part, *work);
    if (part.split < 0) {
      kernel.attend(task);
      return finish(strip, part.head, 0, strip.rows);
    }
    task.first_span = part.first_span;
    task.end_span = part.end_span;
    task.partials = partials + plan.splits[part.split].partials +
                    (part.first_span - strip.first_span()) * plan.partial_floats();
    kernel.attend(task);
  }

  void merge(const AttentionPlan::Split& split, int first_row, int end_row) const {
    const Strip& strip = plan.strips[split.strip];
    AttentionTask task = task_of(strip, split.head);
    task.first_row += first_row;
    task.rows = end_row - first_row;
    task.partials = partials + split.partials + first_row * task.partial_stride;
    kernel.finish(task);
    if (TracedWork* work = Trace::current()) work->values += task.rows * task.partial_stride;
    finish(strip, split.head, first_row, end_row);
  }

  void finish(const Strip& strip, int head, int first_row, int end_row) const {
    const int group = plan.shape.query_heads, size = plan.shape.head_size;
    const int end = strip.first_row + end_row;
    for (int row = strip.first_row + first_row, heads; row < end; row += heads) {
      heads = std::min(end - row, group - row % group);
      const int token = strip.segment_row + row / group;
      const int left = (head * group + row % group) * size, right = left + heads * size;
      if (right == operands.output.width) operands.output.clear_padding(token);
      after.apply(token, token + 1, left, right);
    }
  }

  void describe(const AttentionTask& task, const Strip& strip, const AttentionPlan::Part& part,
                TracedWork& work) const {
    const int first = std::max(strip.first, part.first_span * kSpan);
    const int end = std::min<int64_t>(strip.end, int64_t{part.end_span} * kSpan);
    work.products += uint64_t{2} * strip.rows * (end - first) * task.cache.padded_head;
    const size_t tile_bytes = kv_tile_bytes(operands.cache.format, task.cache.padded_head);
    for (int tile = first / kLanes, each = task.cache.tiles_per_block; tile * kLanes < end;
         ++tile) {
      const std::byte* block =
          task.cache.first_block + task.cache.blocks[tile / each] * task.cache.block_stride;
      work.read(true, block + tile % each * tile_bytes, tile_bytes);
    }
  }
};

}  // namespace

void AttentionRunner::store(const AttentionOperands& operands, int row, Place place, int first,
                            int end) const {
  const KvCache& cache = operands.cache;
  const AttentionKernel& kernel = kernel_for(runtime_, cache);
  const int queries = operands.output.width, size = cache.head_size;
  for (int at = std::max(first, queries); at < std::min(end, operands.qkv.width); at += size) {
    const int head = (at - queries) / size;
    (head < cache.heads ? kernel.store_key : kernel.store_value)(
        cache.view(head % cache.heads, *place.segment), place.position, operands.qkv.row(row) + at);
  }
}

const AttentionPlan& AttentionRunner::plan_for(const AttentionOperands& operands,
                                               const Batch& batch) {
  const auto known = std::ranges::find(plans_, operands.shape, &AttentionPlan::shape);
  if (known != plans_.end()) return *known;
  const AttentionPlan& plan = plans_.emplace_back(operands.shape, operands.cache, batch,
                                                  runtime_.pool, runtime_.partial_floats());
  if (parts_done_.size() < plan.splits.size()) {
    parts_done_ = std::vector<std::atomic<int>>(plan.splits.size());
  }
  return plan;
}

void AttentionRunner::run(const AttentionOperands& operands, const Batch& batch,
                          const Epilogue& after) {
  const AttentionPlan& plan = plan_for(operands, batch);
  const Layer layer{operands, kernel_for(runtime_, operands.cache), plan,
                    runtime_.partials.take(runtime_.partial_floats()), after};
  runtime_.pool.run_teams("attention", plan.chunks, [&](int team, int chunk) {
    for (const AttentionPlan::Part& part : plan.parts_of(team, chunk)) {
      layer.attend(part);
      if (part.split < 0 || plan.merges_apart) continue;
      const AttentionPlan::Split& split = plan.splits[part.split];
      std::atomic<int>& done = parts_done_[part.split];
      if (done.fetch_add(1, std::memory_order_acq_rel) + 1 < split.parts) continue;
      done.store(0, std::memory_order_relaxed);
      layer.merge(split, 0, plan.strips[split.strip].rows);
    }
  });
  if (!plan.merges_apart) return;
  const int lots =
      std::min<int>(kMaxAttentionRows, divide_up(4 * runtime_.pool.threads(), plan.splits.size()));
  const auto merge = [&](int chunk) {
    const AttentionPlan::Split& split = plan.splits[chunk / lots];
    const int rows = plan.strips[split.strip].rows, lot = chunk % lots;
    const int first = rows * lot / lots, end = rows * (lot + 1) / lots;
    if (first < end) layer.merge(split, first, end);
  };
  runtime_.pool.run(plan.splits.size() * lots, merge, "merge");
}

}  // namespace paddock
