// A weight matrix, packed into the panels that the linear kernels read.
#pragma once

#include <span>

#include "runtime.h"

namespace paddock {

// A row-major [outputs][inputs] matrix of floats as a checkpoint stores it, at any alignment.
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
  const int slabs, panels;  // padded with zeros
  std::byte* slab_of(int panel, int input) const;

 private:
  struct Row {
    const std::byte* values = nullptr;
    Format format = Format::f32;
  };

  void copy_panel(int panel, const Row (&rows)[kLanes]);
  void convert_panel(int panel, const Row (&rows)[kLanes]);

  std::byte* data_;
};

}  // namespace paddock
