// What the runtime asks of an instruction set for LoRA, which adds up * (down * input) to a layer.
// Plain data only, as kernel_set.h says.
#pragma once

#include <cstddef>

namespace paddock {

// Ranks are padded to a multiple of this.
constexpr int kRankGroup = 4;

// One group of ranks, for some rows.
struct ShrinkTask {
  const std::byte* weights;  // [input / kLanes][rank in the group][lane]
  const std::byte* next;     // as much is fetched from there meanwhile
  int vectors;               // of inputs
  float factor;
  const float* input;
  size_t input_stride;
  const int* rows;  // of the input
  int count;
  float* lows;  // the results, with a row for each of `rows`
  size_t low_stride;
};

// Adds to some panels of some rows.
struct ExpandTask {
  const std::byte* weights;  // [panel][rank][lane]
  const std::byte* next;
  int panels, rank;
  const float* lows;  // [row][rank]
  const int* rows;    // of the output, once `first_row` is taken off
  int count, first_row;
  float* output;
  size_t output_stride, panel_step;
};

struct AdapterKernel {
  void (*shrink)(const ShrinkTask&);
  void (*expand)(const ExpandTask&);
  // Stores whole vectors in the kernel's format.
  void (*narrow)(const float* values, size_t count, std::byte* to);
  int weight_bytes;
};

}  // namespace paddock
