#include "program.h"

#include <algorithm>

namespace paddock {
namespace {

// Handing a few rows of a light operation to another thread costs more than it saves.
constexpr int kRowsPerChunk = 8;
// The inputs that one pass over the weights serves should stay in the L2 cache...
constexpr size_t kInputBlockBytes = 256 << 10;
// ...but with fewer tiles than this, a pass would wait for memory.
constexpr int kMinTilesPerBlock = 8;

int divide_up(int a, int b) { return (a + b - 1) / b; }

}  // namespace

Buffer::Buffer(Runtime& runtime, int rows, int width)
    : rows(rows), width(width), stride(round_up(width, kRowPadding)) {
  require(rows > 0 && width > 0 && 1.0 * rows * width < 0x1p56, "a buffer's shape is out of range");
  data = runtime.arena.allocate<float>(rows * stride);
}

Program::Program(Runtime& runtime, int max_rows) : runtime_(runtime), max_rows_(max_rows) {
  require(max_rows > 0, "a program needs room for a row");
}

void Program::require_rows(const Buffer& input, const Buffer& output, int output_width) const {
  require(input.rows >= max_rows_ && output.rows >= max_rows_, "a buffer has too few rows");
  require(output.width == output_width, "the output has the wrong width");
  require(input.data != output.data, "an operation cannot write over its input");
}

template <class Body>
void Program::for_each_row(const Step& step, const Body& body) {
  runtime_.pool.run(divide_up(step.rows(), kRowsPerChunk), [&](int chunk) {
    const int end = std::min(step.rows(), (chunk + 1) * kRowsPerChunk);
    for (int row = chunk * kRowsPerChunk; row < end; ++row) body(row);
  });
}

void Program::embed(const Matrix& table, const Buffer& output) {
  require(!table.gated && output.width == table.inputs && output.rows >= max_rows_,
          "the output does not fit the embedding table");
  index_limit_ = std::min(index_limit_, table.outputs);
  operations_.push_back([=, this](const Step& step) {
    for_each_row(step, [&](int row) {
      std::fill(output.row(row) + output.width, output.row(row + 1), 0.0f);
      table.copy_row(step.indices[row], output.row(row));
    });
  });
}

void Program::gather(const Buffer& source, const Buffer& output) {
  require(output.width == source.width && output.rows >= max_rows_ && output.data != source.data,
          "the output does not fit the gathered rows");
  index_limit_ = std::min(index_limit_, source.rows);
  operations_.push_back([=, this](const Step& step) {
    for_each_row(step, [&](int row) {
      std::copy_n(source.row(step.indices[row]), source.stride, output.row(row));
    });
  });
}

void Program::rms_norm(const Buffer& input, const Buffer& gain, float epsilon,
                       const Buffer& output) {
  require_rows(input, output, input.width);
  require(gain.width == input.width, "the gain has the wrong width");
  operations_.push_back([=, this](const Step& step) {
    for_each_row(step, [&](int row) {
      runtime_.kernels.rms_norm(input.row(row), gain.data, output.row(row), input.width, epsilon);
    });
  });
}

void Program::linear(const Buffer& input, const Matrix& weights, const Buffer* residual,
                     const Buffer& output) {
  require_rows(input, output, weights.outputs);
  require(input.width == weights.inputs, "the input does not fit the weights");
  if (residual) require_rows(*residual, output, residual->width);

  const bool rounds = weights.format == Format::bf16 && runtime_.kernels.round_to_bf16;
  if (rounds) rounded_input_.resize(std::max(rounded_input_.size(), max_rows_ * input.stride));
  LinearTask task{};
  task.input = input.data;
  task.input_stride = input.stride;
  task.weights = weights.data();
  task.format = weights.format;
  task.depth = weights.depth;
  task.gated = weights.gated;
  task.residual = residual ? residual->data : nullptr;
  task.output = output.data;
  task.output_stride = output.stride;

  operations_.push_back([=, this, panels = weights.panels](const Step& step) mutable {
    if (rounds) {
      for_each_row(step, [&](int row) {
        runtime_.kernels.round_to_bf16(input.row(row), &rounded_input_[row * input.stride],
                                       task.depth);
      });
      task.input = rounded_input_.data();
    }
    multiply(task, step.rows(), panels, input.stride * (rounds ? 2 : 4));
  });
}

// Work is split over rows and outputs, never over inputs, so the thread count changes no sum.
void Program::multiply(LinearTask task, int rows, int panels, size_t row_bytes) {
  const KernelSet& kernels = runtime_.kernels;
  const int tiles = divide_up(rows, kernels.tile_rows);
  const int fitting = kInputBlockBytes / row_bytes / kernels.tile_rows;
  const int blocks = divide_up(tiles, std::max(fitting, kMinTilesPerBlock));
  const int groups = panels / kernels.panel_group;
  runtime_.pool.run(blocks * groups, [&](int chunk) {
    const int block = chunk / groups;
    LinearTask part = task;
    part.first_row = tiles * block / blocks * kernels.tile_rows;
    part.end_row = std::min(rows, tiles * (block + 1) / blocks * kernels.tile_rows);
    part.first_panel = chunk % groups * kernels.panel_group;
    kernels.linear(part);
  });
}

void Program::rotary(const Buffer& input, const Buffer& table, int heads, const Buffer& output) {
  require_rows(input, output, input.width);
  require(table.width % 2 == 0 && heads > 0 && heads <= input.width / table.width,
          "the heads do not fit the input");
  position_limit_ = std::min(position_limit_, table.rows);
  const int turned = heads * table.width;
  operations_.push_back([=, this](const Step& step) {
    for_each_row(step, [&](int row) {
      runtime_.kernels.rotate(input.row(row), output.row(row), table.row(places_[row].position),
                              heads, table.width);
      std::copy(input.row(row) + turned, input.row(row + 1), output.row(row) + turned);
    });
  });
}

void Program::plan_attention(const Step& step, int heads, int group) {
  attention_chunks_.clear();
  // Heads come first, so that each thread's share has some of every segment, long or short.
  for (int head = 0; head < heads; ++head) {
    int segment_row = 0;
    for (const Segment& segment : step.segments) {
      const int rows = segment.tokens * group;
      for (int row = 0; row < rows; row += kMaxAttentionRows) {
        attention_chunks_.push_back(
            {&segment, segment_row, head, row, std::min(kMaxAttentionRows, rows - row)});
      }
      segment_row += segment.tokens;
    }
  }
}

void Program::attention(const Buffer& qkv, const KvCache& cache, float scale,
                        const Buffer& output) {
  const int kv_width = cache.heads * cache.head_size;
  require_rows(qkv, output, qkv.width - 2 * kv_width);
  require(output.width % kv_width == 0, "the query heads must be a multiple of the KV heads");
  require(block_size_ == 0 || block_size_ == cache.block_size, "the caches' block sizes differ");
  block_size_ = cache.block_size;
  block_limit_ = std::min(block_limit_, cache.blocks);
  const int group = output.width / kv_width;

  operations_.push_back([=, this](const Step& step) {
    for_each_row(step, [&](int row) {
      const auto [segment, position] = places_[row];
      for (int head = 0; head < cache.heads; ++head) {
        const float* key = qkv.row(row) + output.width + head * cache.head_size;
        runtime_.kernels.store_kv(cache.view(head, segment->blocks.data()), position, key,
                                  key + kv_width);
      }
      std::fill(output.row(row) + output.width, output.row(row + 1), 0.0f);
    });
    plan_attention(step, cache.heads, group);
    runtime_.pool.run(attention_chunks_.size(), [&](int index) {
      const AttentionChunk& chunk = attention_chunks_[index];
      const int column = chunk.head * group * cache.head_size;
      runtime_.kernels.attend({.cache = cache.view(chunk.head, chunk.segment->blocks.data()),
                               .queries = qkv.row(chunk.segment_row) + column,
                               .query_stride = qkv.stride,
                               .output = output.row(chunk.segment_row) + column,
                               .output_stride = output.stride,
                               .group = group,
                               .first_position = chunk.segment->first_position,
                               .first_row = chunk.first_row,
                               .rows = chunk.rows,
                               .scale = scale});
    });
  });
}

void Program::check(const Step& step) const {
  require(step.rows() > 0 && step.rows() <= max_rows_, "a step has no rows, or too many");
  for (int32_t index : step.indices) {
    require(index >= 0 && index < index_limit_, "a token or row is out of range");
  }
  if (position_limit_ == kUnlimited && block_size_ == 0 && step.segments.empty()) return;
  int64_t rows = 0;
  for (const Segment& segment : step.segments) {
    const int64_t end = int64_t{segment.first_position} + segment.tokens;
    require(segment.first_position >= 0 && segment.tokens > 0 && end <= position_limit_,
            "a position is out of range");
    require(block_size_ == 0 || end <= std::ssize(segment.blocks) * block_size_,
            "a block table is too short");
    for (int32_t block : segment.blocks) {
      require(block >= 0 && block < block_limit_, "a block number is out of range");
    }
    rows += segment.tokens;
  }
  require(rows == step.rows(), "the segments do not cover the rows");
}

void Program::run(const Step& step) {
  check(step);
  places_.clear();
  for (const Segment& segment : step.segments) {
    for (int i = 0; i < segment.tokens; ++i) {
      places_.push_back({&segment, segment.first_position + i});
    }
  }
  for (auto& operation : operations_) operation(step);
}

}  // namespace paddock
