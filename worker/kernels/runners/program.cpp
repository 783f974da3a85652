#include "runners/program.h"

#include <algorithm>

namespace paddock {
namespace {

// With more, threads are bound by arithmetic, and prefetch as they go.
constexpr int kMostRowsToReadAhead = 8;

// The columns that an operation leaves as they are, and the padding.
void copy_rest(const Buffer& input, const Buffer& output, int row, int first, int end) {
  const int padding = std::clamp(input.width, first, std::max(first, end));
  std::copy(input.row(row) + first, input.row(row) + padding, output.row(row) + first);
  if (padding < end) std::fill(output.row(row) + padding, output.row(row) + end, 0.0f);
}

}  // namespace

Program::Program(Runtime& runtime, int max_rows)
    : runtime_(runtime),
      max_rows_(max_rows),
      inputs_(runtime),
      linear_(runtime),
      experts_(runtime, linear_),
      attention_(runtime),
      recurrent_(runtime) {
  require(max_rows > 0, "a program needs room for a row");
}

void Program::require_rows(const Buffer& input, const Buffer& output, int output_width) const {
  require(input.rows >= max_rows_ && output.rows >= max_rows_, "a buffer has too few rows");
  require(output.width == output_width, "the output has the wrong width");
  require(input.data != output.data, "an operation cannot write over its input");
}

Program::Job& Program::open_job() {
  return jobs_.empty() || jobs_.back().run ? jobs_.emplace_back() : jobs_.back();
}

void Program::add(RowStep step) {
  if (!jobs_.empty() && jobs_.back().after.try_to_add(step)) return;
  open_job().before.add(std::move(step), max_rows_);
}

void Program::embed(const Matrix& table, const Buffer& output) {
  require(!table.gated && output.width == table.inputs && output.rows >= max_rows_,
          "the output does not fit the embedding table");
  index_limit_ = std::min(index_limit_, table.outputs);
  add(output, [=, this](int row) {
    output.clear_padding(row);
    table.copy_row(batch_->indices[row], output.row(row));
  });
}

void Program::gather(const Buffer& source, const Buffer& output) {
  require(output.width == source.width && output.rows >= max_rows_ && output.data != source.data,
          "the output does not fit the gathered rows");
  index_limit_ = std::min(index_limit_, source.rows);
  add(output, [=, this](int row) {
    std::copy_n(source.row(batch_->indices[row]), source.stride, output.row(row));
  });
}

void Program::overlay(const Buffer& input, const Buffer& given, const Buffer& marks,
                      const Buffer& output) {
  require_rows(input, output, input.width);
  require_rows(given, output, given.width);
  require_rows(marks, output, output.width);
  add(output, [=](int row) {
    const Buffer& source = *marks.row(row) ? given : input;
    std::copy_n(source.row(row), output.stride, output.row(row));
  });
}

void Program::columns(const std::vector<ColumnRange>& ranges, const Buffer& output) {
  int64_t width = 0;
  for (const auto& [source, first, end] : ranges) {
    require_rows(source, output, output.width);
    require(0 <= first && first < end && end <= source.width, "a range of columns is not valid");
    width += end - first;
  }
  require(width == output.width, "the output has the wrong width");
  add(output, [=](int row) {
    float* to = output.row(row);
    for (const auto& [source, first, end] : ranges) {
      to = std::copy(source.row(row) + first, source.row(row) + end, to);
    }
    output.clear_padding(row);
  });
}

void Program::pointwise(Pointwise kind, const Buffer& a, const Buffer& b, float constant,
                        const Buffer& output) {
  require_rows(a, output, a.width);
  require_rows(b, output, b.width == 1 ? a.width : b.width);
  add(output, [=, this](int row) {
    runtime_.kernels.pointwise(kind, a.row(row), b.row(row), b.width > 1, constant, output.row(row),
                               a.width);
    output.clear_padding(row);
  });
}

void Program::norm(const Buffer& input, const Buffer& weights, int size, float epsilon,
                   const Buffer& output) {
  require_rows(input, output, input.width);
  require(
      size > 0 && weights.width % size == 0 && weights.width <= input.width && weights.rows <= 2,
      "the gain has the wrong width");
  const auto apply = [=, this](int row, int first, int end) {
    const float* from = input.row(row);
    for (; first < std::min(end, weights.width); first += size) {
      const float* shift = weights.rows == 2 ? weights.row(1) + first : nullptr;
      runtime_.kernels.normalize(from + first, weights.data + first, shift, output.row(row) + first,
                                 size, epsilon);
    }
    copy_rest(input, output, row, first, end);
  };
  // The last thread to end would be left with every whole row.
  add({apply, input, output.data, size < input.width ? size : 0});
}

void Program::linear(const Buffer& input, const Matrix& weights, Activation activation,
                     const Buffer* residual, const Buffer& output) {
  require_rows(input, output, weights.outputs);
  require(input.width == weights.inputs, "the input does not fit the weights");
  require(weights.gated || activation.kind != Activation::Kind::clamped,
          "this activation needs a gated matrix");
  if (residual) require_rows(*residual, output, residual->width);

  const LayerInput& rows = inputs_.add(input, weights, max_rows_);
  if (rows.is_prepared()) add(rows.step(weights));
  const LinearOperands operands{&rows, activation, residual ? residual->data : nullptr, output};
  Job& job = open_job();
  for (auto earlier = jobs_.rbegin() + 1; earlier != jobs_.rend() && earlier->next.empty();
       ++earlier) {
    earlier->next = weights.shards;
  }
  job.run = [=, this](Job& job) {
    linear_.run(operands, weights, batch_->rows(), job.before, job.after);
  };
  job.after.open(input, output, weights.gated ? kGroup : 0,
                 divide_up(max_rows_, rows.kernel.tile_rows));
}

void Program::experts(const Buffer& input, const Buffer& scores, const Experts& experts,
                      const Buffer* residual, const Buffer& output) {
  ExpertsRunner::Layer* layer = &experts_.add(experts, input, inputs_, max_rows_);
  require_rows(input, output, experts.down[0].outputs);
  require_rows(scores, output, input.width);
  require(scores.width == std::ssize(experts.down), "there must be one score for each expert");
  if (residual) require_rows(*residual, output, residual->width);
  const auto route = [=, this](int row, int, int) { experts_.route(*layer, row, scores.row(row)); };
  add({route, scores, nullptr, static_cast<int>(scores.stride)});
  add_after_all_rows([=, this](Job&) { experts_.run(*layer, batch_->rows()); });
  const float* added = residual ? residual->data : nullptr;
  add(output, [=, this](int row) {
    experts_.combine(*layer, row, added ? added + row * output.stride : nullptr, output.row(row));
  });
}

void Program::rotary(const Buffer& input, const Buffer& table, int heads, int head_size,
                     const Buffer& output) {
  require_rows(input, output, input.width);
  require(table.width % 2 == 0 && table.width <= head_size && heads > 0 &&
              heads <= input.width / head_size,
          "the heads do not fit the input");
  position_limit_ = std::min(position_limit_, table.rows);
  const auto apply = [=, this](int row, int first, int end) {
    for (; first < std::min(end, heads * head_size); first += head_size) {
      const float* from = input.row(row) + first;
      float* to = output.row(row) + first;
      runtime_.kernels.rotate(from, to, table.row(places_[row].position), table.width);
      std::copy(from + table.width, from + head_size, to + table.width);
    }
    copy_rest(input, output, row, first, end);
  };
  add({apply, input, output.data, head_size});
}

void Program::attention(const Buffer& qkv, const KvCache& cache, float scale, int window,
                        std::vector<float> slopes, std::vector<float> sinks, const Buffer& output,
                        bool causal) {
  const int kv_width = cache.heads * cache.head_size;
  require_rows(qkv, output, qkv.width == output.width ? qkv.width : qkv.width - 2 * kv_width);
  require(output.width % kv_width == 0, "the query heads must be a multiple of the KV heads");
  require(block_size_ == 0 || block_size_ == cache.block_size, "the caches' block sizes differ");
  block_size_ = cache.block_size;
  groups_ = std::max(groups_, cache.group + 1);
  block_limit_ = std::min(block_limit_, cache.blocks);
  require(window >= 0, "the window cannot be negative");
  require(causal || (!window && slopes.empty()), "a window or slopes need causal attention");
  for (const int count : {slopes.size(), sinks.size()}) {
    require(count == 0 || count == output.width / cache.head_size,
            "there must be one slope or sink for each query head");
  }
  runtime_.require_teams(cache.owners);
  const AttentionShape shape{cache.group,     output.width / kv_width,
                             cache.head_size, window ? window : kUnlimited,
                             causal,          cache.owners};
  const AttentionOperands operands{qkv, cache, scale, slopes, sinks, output, shape};
  const auto store = [=, this](int row, int first, int end) {
    attention_.store(operands, row, places_[row], first, end);
  };
  if (qkv.width > output.width) add({store, qkv, nullptr, cache.head_size});
  Job& job =
      add_after_all_rows([=, this](Job& job) { attention_.run(operands, *batch_, job.after); });
  // No head has the padding.
  if (output.width % kSlab == 0) job.after.open(qkv, output, cache.head_size);
}

States Program::view_states(const std::vector<Slots>& slices, const std::vector<int>& owners,
                            int parts, size_t part_floats) {
  runtime_.require_teams(owners);
  const States states(slices, owners, parts, part_floats);
  require(state_slots_ == 0 || state_slots_ == states.slots(),
          "the layers' numbers of slots differ");
  state_slots_ = states.slots();
  return states;
}

void Program::convolve(const Buffer& input, const Buffer& weights, const std::vector<Slots>& slices,
                       const Buffer& output, const std::vector<int>& owners) {
  require_rows(input, output, weights.width);
  require(weights.width <= input.width && weights.rows > 1, "the taps do not fit the input");
  const States states = view_states(slices, owners, divide_up(weights.width, kConvolvedChannels),
                                    size_t{kConvolvedChannels} * (weights.rows - 1));
  const ConvolutionOperands operands{input, weights, states, output};
  add_after_all_rows([=, this](Job&) { recurrent_.run(operands); });
}

void Program::delta_rule(const Buffer& qkv, const Buffer& gates, const Buffer& decays,
                         DeltaShape shape, const std::vector<Slots>& slices, const Buffer& output,
                         const std::vector<int>& owners) {
  const int64_t key_heads = shape.key_heads, heads = shape.value_heads;
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0 && shape.key_size > 0 &&
              heads * shape.value_size == output.width &&
              2 * key_heads * shape.key_size + output.width == qkv.width,
          "the heads do not fit the input");
  require(gates.width == 2 * heads && decays.width == heads && decays.rows == 2,
          "each value head needs two gates, a rate and a bias");
  require_rows(qkv, output, output.width);
  require_rows(gates, output, output.width);
  const States states = view_states(slices, owners, heads,
                                    shape.key_size * round_up(shape.value_size, kStateColumns));
  const DeltaOperands operands{qkv, gates, decays, shape, states, output};
  add_after_all_rows([=, this](Job&) { recurrent_.run(operands); });
}

void Program::check_states(const Segment& segment) const {
  const auto is_slot = [&](int slot) { return slot >= 0 && slot < state_slots_; };
  require(is_slot(segment.state) && (segment.restore == -1 || is_slot(segment.restore)),
          "a state's slot is out of range");
  int last = segment.first_position;
  for (const auto& [position, slot] : segment.snapshots) {
    require(is_slot(slot) && slot != segment.state, "a snapshot's slot is out of range");
    require(position > last && position <= segment.first_position + segment.tokens,
            "a snapshot's position is out of order");
    last = position;
  }
}

void Program::check(const Batch& batch) const {
  require(batch.rows() > 0 && batch.rows() <= max_rows_, "a step has no rows, or too many");
  for (int32_t index : batch.indices) {
    require(index >= 0 && index < index_limit_, "a token or row is out of range");
  }
  const bool needs_segments = position_limit_ != kUnlimited || block_size_ || state_slots_;
  if (!needs_segments && batch.segments.empty()) return;
  int64_t rows = 0;
  for (const Segment& segment : batch.segments) {
    const int64_t end = int64_t{segment.first_position} + segment.tokens;
    require(segment.first_position >= 0 && segment.tokens > 0 && end <= position_limit_,
            "a position is out of range");
    require(std::ssize(segment.tables) >= groups_, "a block table is missing");
    for (const auto& table : std::span(segment.tables).first(groups_)) {
      require(end <= std::ssize(table) * block_size_, "a block table is too short");
      const auto is_page = [&](int32_t page) { return page >= 0 && page < block_limit_; };
      require(std::ranges::all_of(table, is_page), "a block number is out of range");
    }
    if (state_slots_) check_states(segment);
    rows += segment.tokens;
  }
  require(rows == batch.rows(), "the segments do not cover the rows");
}

void Program::run(const Batch& batch, int first, int end) {
  require(0 <= first && first <= end && end <= jobs(), "a job is out of range");
  check(batch);
  places_.clear();
  for (const Segment& segment : batch.segments) {
    for (int i = 0; i < segment.tokens; ++i) {
      places_.push_back({&segment, segment.first_position + i});
    }
  }
  if (state_slots_) recurrent_.plan(batch);
  batch_ = &batch;
  inputs_.start(batch.rows());
  attention_.start();
  const bool reads_ahead = batch.rows() <= kMostRowsToReadAhead;
  for (int index = first; index < end; ++index) {
    Job& job = jobs_[index];
    runtime_.pool.read_ahead(std::span(job.next).first(reads_ahead ? job.next.size() : 0));
    job.run ? job.run(job) : job.before.run(runtime_.pool, batch.rows());
  }
}

}  // namespace paddock
