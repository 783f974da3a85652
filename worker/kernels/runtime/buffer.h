// Activations: a row of f32 for each token.
#pragma once

#include <algorithm>

#include "runtime/require.h"
#include "runtime/runtime.h"

namespace paddock {

struct Buffer {
  Buffer(Runtime& runtime, int rows, int width, bool is_constant = false)
      : rows(rows), width(width), stride(round_up(width, kSlab)) {
    require(rows > 0 && width > 0 && 1.0 * rows * width < 0x1p56, "a buffer's shape is not valid");
    data = (is_constant ? runtime.constants : runtime.scratch).allocate<float>(rows * stride);
  }

  float* row(int index) const { return data + index * stride; }
  // An earlier use of the buffer may have left a NaN there.
  void clear_padding(int index) const { std::fill(row(index) + width, row(index + 1), 0.0f); }
  // For the columns that an operation leaves as they are, and the padding.
  void copy_rest(const Buffer& from, int index, int first, int end) const {
    const int padding = std::clamp(width, first, std::max(first, end));
    std::copy(from.row(index) + first, from.row(index) + padding, row(index) + first);
    if (padding < end) std::fill(row(index) + padding, row(index) + end, 0.0f);
  }

  int rows, width;
  size_t stride;
  float* data;
};

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

}  // namespace paddock
