// A layer's input, rounded or quantized as its kernel wants it.
#pragma once

#include <deque>

#include "runners/row_steps.h"
#include "weights/matrix.h"

namespace paddock {

// Rows as a kernel reads them.
struct InputRows {
  const std::byte* data;
  size_t stride;
};

class LayerInput {
 public:
  LayerInput(const LinearKernel& kernel, const Buffer& source, int max_rows);

  bool is_prepared() const { return kernel.prepare; }
  // Prepares columns of a row of the source, for these weights, as the row `place`.
  void write(int row, int first, int end, const Matrix& weights, int place) const;
  RowStep step(const Matrix& weights) const;
  InputRows rows(int team) const;

  const LinearKernel& kernel;

 private:
  friend class LayerInputs;

  const Buffer source_;
  const size_t stride_, bytes_;
  std::vector<std::byte*> copies_;  // by team
  int copies_in_use_ = 1;
};

// Those of a program, in their order. One is read while the next is written, so they take turns at
// the two ends of one piece of memory on each team.
class LayerInputs {
 public:
  explicit LayerInputs(Runtime& runtime) : runtime_(runtime) {}

  const LayerInput& add(const Buffer& source, const Matrix& weights, int max_rows);
  // Before each run.
  void start(int rows);

 private:
  void allocate();

  Runtime& runtime_;
  std::deque<LayerInput> inputs_;
  bool is_allocated_ = false;
};

}  // namespace paddock
