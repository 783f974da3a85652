// Shares a linear layer out among the threads.
#pragma once

#include "buffer.h"
#include "matrix.h"

namespace paddock {

struct LinearOperands {
  Buffer input;
  Matrix weights;
  const float* residual;
  Buffer output;
};

class LinearRunner {
 public:
  explicit LinearRunner(Runtime& runtime) : runtime_(runtime) {}

  // Makes room, so that run() allocates nothing.
  void reserve(const Matrix& weights, int max_rows);
  void run(const LinearOperands& operands, int rows);

 private:
  const LinearKernel& kernel_for(const Matrix& weights) const;

  Runtime& runtime_;
  std::span<std::byte> prepared_;
};

}  // namespace paddock
