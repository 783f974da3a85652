// Shares a linear layer out among the teams and their threads.
#pragma once

#include "runners/linear/adapter_runner.h"
#include "runners/linear/cuts.h"
#include "runners/linear/inputs.h"

namespace paddock {

struct LinearOperands {
  const LayerInput* input;
  Activation activation;
  const float* residual;
  Buffer output;
  const int* input_rows = nullptr;          // for each row of the output, if it is not the same row
  bool is_up = false;                       // as in LinearTask
  const AdapterRunner* adapters = nullptr;  // if any of them changes this layer
};

class LinearRunner {
 public:
  explicit LinearRunner(Runtime& runtime) : runtime_(runtime) {}

  // In both, `before` must have started.
  void run(const LinearOperands& operands, const Matrix& weights, int rows, Prologue& before,
           Epilogue& after);
  // The shares have weights of one shape and format.
  void run(const char* name, const LinearOperands& operands, std::span<const WeightedRows> shares,
           Prologue& before, Epilogue& after);

 private:
  Runtime& runtime_;
  std::vector<Cuts> cuts_;  // by team
  std::vector<int> chunks_;
};

}  // namespace paddock
