// A model's operations, recorded once and then run in one call a step.
#pragma once

#include <functional>
#include <limits>

#include "attention_runner.h"
#include "linear_runner.h"

namespace paddock {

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
  // A window of 0 is none, and `slopes` may be empty.
  void attention(const Buffer& qkv, const KvCache& cache, float scale, int window,
                 std::vector<float> slopes, const Buffer& output);

  void run(const Step& step);

 private:
  void require_rows(const Buffer& input, const Buffer& output, int output_width) const;
  void check(const Step& step) const;

  Runtime& runtime_;
  const int max_rows_;
  std::vector<std::function<void(const Step&)>> operations_;

  static constexpr int kUnlimited = std::numeric_limits<int>::max();
  int index_limit_ = kUnlimited, position_limit_ = kUnlimited, block_limit_ = kUnlimited;
  int block_size_ = 0;

  std::vector<Place> places_;
  LinearRunner linear_;
  AttentionRunner attention_;
};

}  // namespace paddock
