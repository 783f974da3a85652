// A model's operations, recorded once and then run in one call a step.
#pragma once

#include <functional>
#include <limits>

#include "kv_cache.h"
#include "matrix.h"
#include "step.h"

namespace paddock {

// Activations: a row of f32 for each token.
struct Buffer {
  Buffer(Runtime& runtime, int rows, int width);
  float* row(int index) const { return data + index * stride; }

  int rows, width;
  size_t stride;
  float* data;
};

// Shapes are checked as operations are added, and indices before a run starts, so the kernels
// check nothing. Every operand must come from the program's runtime.
class Program {
 public:
  Program(Runtime& runtime, int max_rows);

  void embed(const Matrix& table, const Buffer& output);
  void gather(const Buffer& source, const Buffer& output);
  void rms_norm(const Buffer& input, const Buffer& gain, float epsilon, const Buffer& output);
  void linear(const Buffer& input, const Matrix& weights, const Buffer* residual,
              const Buffer& output);
  // Turns the first `heads` heads by the row of `table` at each token's position; copies the rest.
  void rotary(const Buffer& input, const Buffer& table, int heads, const Buffer& output);
  // Stores the keys and values of all rows, and only then attends, so one segment may read blocks
  // that another fills in the same step. A row of `qkv` is queries, then keys, then values.
  void attention(const Buffer& qkv, const KvCache& cache, float scale, const Buffer& output);

  void run(const Step& step);

 private:
  // Where a row belongs.
  struct Place {
    const Segment* segment;
    int position;
  };
  // Some query rows of one segment and one KV head.
  struct AttentionChunk {
    const Segment* segment;
    int segment_row, head, first_row, rows;
  };

  void require_rows(const Buffer& input, const Buffer& output, int output_width) const;
  void check(const Step& step) const;
  void multiply(LinearTask task, int rows, int panels, size_t row_bytes);
  void plan_attention(const Step& step, int heads, int group);
  template <class Body>
  void for_each_row(const Step& step, const Body& body);

  Runtime& runtime_;
  const int max_rows_;
  std::vector<std::function<void(const Step&)>> operations_;

  static constexpr int kUnlimited = std::numeric_limits<int>::max();
  int index_limit_ = kUnlimited, position_limit_ = kUnlimited, block_limit_ = kUnlimited;
  int block_size_ = 0;

  std::vector<Place> places_;
  std::vector<AttentionChunk> attention_chunks_;
  std::vector<uint16_t> rounded_input_;
};

}  // namespace paddock
