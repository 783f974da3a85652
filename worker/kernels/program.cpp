#include "program.h"

#include <algorithm>

namespace paddock {

Program::Program(Runtime& runtime, int max_rows)
    : runtime_(runtime), max_rows_(max_rows), linear_(runtime), attention_(runtime) {
  require(max_rows > 0, "a program needs room for a row");
}

void Program::require_rows(const Buffer& input, const Buffer& output, int output_width) const {
  require(input.rows >= max_rows_ && output.rows >= max_rows_, "a buffer has too few rows");
  require(output.width == output_width, "the output has the wrong width");
  require(input.data != output.data, "an operation cannot write over its input");
}

void Program::embed(const Matrix& table, const Buffer& output) {
  require(!table.gated && output.width == table.inputs && output.rows >= max_rows_,
          "the output does not fit the embedding table");
  index_limit_ = std::min(index_limit_, table.outputs);
  operations_.push_back([=, this](const Step& step) {
    for_each_row(runtime_.pool, step.rows(), [&](int row) {
      output.clear_padding(row);
      table.copy_row(step.indices[row], output.row(row));
    });
  });
}

void Program::gather(const Buffer& source, const Buffer& output) {
  require(output.width == source.width && output.rows >= max_rows_ && output.data != source.data,
          "the output does not fit the gathered rows");
  index_limit_ = std::min(index_limit_, source.rows);
  operations_.push_back([=, this](const Step& step) {
    for_each_row(runtime_.pool, step.rows(), [&](int row) {
      std::copy_n(source.row(step.indices[row]), source.stride, output.row(row));
    });
  });
}

void Program::rms_norm(const Buffer& input, const Buffer& gain, float epsilon,
                       const Buffer& output) {
  require_rows(input, output, input.width);
  require(gain.width == input.width, "the gain has the wrong width");
  operations_.push_back([=, this](const Step& step) {
    for_each_row(runtime_.pool, step.rows(), [&](int row) {
      runtime_.kernels.rms_norm(input.row(row), gain.data, output.row(row), input.width, epsilon);
      output.clear_padding(row);
    });
  });
}

void Program::linear(const Buffer& input, const Matrix& weights, const Buffer* residual,
                     const Buffer& output) {
  require_rows(input, output, weights.outputs);
  require(input.width == weights.inputs, "the input does not fit the weights");
  if (residual) require_rows(*residual, output, residual->width);

  linear_.reserve(weights, max_rows_);
  const LinearOperands operands{input, weights, residual ? residual->data : nullptr, output};
  operations_.push_back([=, this](const Step& step) { linear_.run(operands, step.rows()); });
}

void Program::rotary(const Buffer& input, const Buffer& table, int heads, const Buffer& output) {
  require_rows(input, output, input.width);
  require(table.width % 2 == 0 && heads > 0 && heads <= input.width / table.width,
          "the heads do not fit the input");
  position_limit_ = std::min(position_limit_, table.rows);
  const int turned = heads * table.width;
  operations_.push_back([=, this](const Step& step) {
    for_each_row(runtime_.pool, step.rows(), [&](int row) {
      runtime_.kernels.rotate(input.row(row), output.row(row), table.row(places_[row].position),
                              heads, table.width);
      std::copy(input.row(row) + turned, input.row(row + 1), output.row(row) + turned);
    });
  });
}

void Program::attention(const Buffer& qkv, const KvCache& cache, float scale, int window,
                        std::vector<float> slopes, const Buffer& output) {
  const int kv_width = cache.heads * cache.head_size;
  require_rows(qkv, output, qkv.width - 2 * kv_width);
  require(output.width % kv_width == 0, "the query heads must be a multiple of the KV heads");
  require(block_size_ == 0 || block_size_ == cache.block_size, "the caches' block sizes differ");
  block_size_ = cache.block_size;
  block_limit_ = std::min(block_limit_, cache.blocks);
  require(window >= 0, "the window cannot be negative");
  require(slopes.empty() || std::ssize(slopes) == output.width / cache.head_size,
          "there must be one slope for each query head");
  const AttentionOperands operands{qkv, cache, scale, window ? window : kUnlimited, slopes, output};
  operations_.push_back([=, this](const Step& step) { attention_.run(operands, step, places_); });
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
