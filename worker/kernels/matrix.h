// A weight matrix, packed into the panels that the linear kernel reads.
#pragma once

#include <span>

#include "runtime.h"

namespace paddock {

// A row-major [outputs][inputs] matrix as a checkpoint stores it, at any alignment.
struct StoredMatrix {
  std::span<const std::byte> bytes;
  Format format;
  int outputs;
};

class Matrix {
 public:
  // Stacks the parts' outputs. A gated matrix has two parts, gate and up, and interleaves them.
  Matrix(Runtime& runtime, const std::vector<StoredMatrix>& parts, int inputs, Format format,
         bool gated);

  // Writes one output's weights as f32: an embedding shares the output layer's copy this way.
  void copy_row(int output, float* to) const;

  const Format format;
  const bool gated;
  const int inputs, outputs;
  const int depth, panels;  // padded with zeros
  const std::byte* data() const { return data_; }

 private:
  size_t index_of(int slot, int input) const;
  void pack_row(const std::byte* row, Format stored, int slot);

  std::byte* data_;
};

}  // namespace paddock
