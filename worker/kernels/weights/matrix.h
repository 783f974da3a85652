// A weight matrix, packed into the panels that the linear kernels read.
#pragma once

#include "runtime/runtime.h"
#include "weights/panel_reader.h"
#include "weights/shard.h"

namespace paddock {

// The parts' outputs are stacked. A gated matrix has two parts, gate and up, and interleaves them.
struct MatrixSource {
  std::vector<StoredMatrix> parts;
  int inputs;
  // Parts that it does not fit are converted, which only floats, Q8_0, Q4_K, Q5_K and int6 allow.
  Layout layout;
  bool gated;
  std::span<const float> biases = {};   // the parts', one after the other, or none
  std::span<const int32_t> order = {};  // if any, the parts' weights are those of these inputs
};

class Matrix {
 public:
  Matrix(Runtime& runtime, const std::vector<StoredMatrix>& parts, int inputs, Layout layout,
         bool gated, std::span<const float> biases = {}, std::span<const int32_t> order = {});
  // In one job, since a small matrix cannot keep many threads busy. Each team packs its own shards.
  static std::vector<Matrix> pack(Runtime& runtime, std::span<const MatrixSource> sources);

  // Writes one output's weights as f32: an embedding shares the output layer's copy this way.
  void copy_row(int output, float* to) const;

  const int id;  // within its runtime; copies share it
  const Layout layout;
  const bool gated;
  const int inputs, outputs;
  const int slabs, panels;  // padded with zeros
  float* bias = nullptr;    // [panel][lane]
  const int32_t* input_order = nullptr;
  std::vector<Shard> shards;  // by team

 private:
  Matrix(Runtime& runtime, const MatrixSource& source);
  void allocate_shards(Runtime& runtime);
  void keep_order(Runtime& runtime, std::span<const int32_t> order);
  void fill(const MatrixSource& source, int index, std::byte* panel) const;
  void convert(std::span<const PanelReader> readers, std::byte* panel) const;
  std::byte* block_of(std::byte* panel, int input) const;

  const PackingKernels* const kernels_;
};

}  // namespace paddock
