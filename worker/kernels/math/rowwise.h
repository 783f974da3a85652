// Operations on one token's row.
#pragma once

#include "math/activations.h"

namespace paddock {
namespace {

PADDOCK_INLINE float sum_squares(const float* values, int count, float mean = 0) {
  Vec squares = broadcast(0.0f);
  for (int i = 0; i < count; i += kLanes) {
    const Vec value = load_partial(values + i, count - i, mean) - broadcast(mean);
    squares = multiply_add(value, value, squares);
  }
  return sum_lanes(squares);
}

inline void normalize(const float* input, const float* gain, const float* shift, float* output,
                      int width, float epsilon) {
  const auto part = [&](const float* row, int i) { return load_partial(row + i, width - i, 0.0f); };
  Vec sums = broadcast(0.0f);
  for (int i = 0; shift && i < width; i += kLanes) sums = sums + part(input, i);
  const float mean = sum_lanes(sums) / width;
  const float scale = 1.0f / __builtin_sqrtf(sum_squares(input, width, mean) / width + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const Vec value = (part(input, i) - broadcast(mean)) * broadcast(scale) * part(gain, i);
    store_partial(output + i, width - i, shift ? value + part(shift, i) : value);
  }
}

// Dimension i turns with dimension i + size / 2. `cos_sin` is cosines, then sines.
inline void rotate(const float* __restrict input, float* __restrict output, const float* cos_sin,
                   int size) {
  const int half = size / 2;
  for (int i = 0; i < half; ++i) {
    const float cos = cos_sin[i], sin = cos_sin[half + i];
    output[i] = input[i] * cos - input[half + i] * sin;
    output[half + i] = input[half + i] * cos + input[i] * sin;
  }
}

inline void pointwise(Pointwise kind, const float* a, const float* b, int b_step, float c,
                      float* output, int width) {
  const auto apply = [&](auto function) {
    for (int i = 0; i < width; i += kLanes) {
      store(output + i, function(load(a + i), b_step ? load(b + i) : broadcast(*b)));
    }
  };
  const Vec constant = broadcast(c);
  switch (kind) {
    case Pointwise::add:
      return apply(PADDOCK_LAMBDA(Vec x, Vec y) { return (x + y) * constant; });
    case Pointwise::multiply:
      return apply(PADDOCK_LAMBDA(Vec x, Vec y) { return x * y; });
    case Pointwise::sigmoid_gate:
      return apply(PADDOCK_LAMBDA(Vec x, Vec y) { return gated_by(x, y); });
    case Pointwise::silu_gate:
      return apply(PADDOCK_LAMBDA(Vec x, Vec y) { return x * silu(y); });
    case Pointwise::gelu_gate:
      return apply(PADDOCK_LAMBDA(Vec x, Vec y) { return x * gelu(y); });
    case Pointwise::scale:
      return apply(PADDOCK_LAMBDA(Vec x, Vec) { return x * constant; });
    case Pointwise::soft_cap:
      return apply(PADDOCK_LAMBDA(Vec x, Vec) { return tanh(x / constant) * constant; });
    case Pointwise::sigmoid:
      return apply(PADDOCK_LAMBDA(Vec x, Vec) { return gated_by(constant, x); });
    case Pointwise::at_most:
      return apply(PADDOCK_LAMBDA(Vec x, Vec) { return min(constant, x); });
    case Pointwise::at_least:
      return apply(PADDOCK_LAMBDA(Vec x, Vec) { return max(constant, x); });
  }
}

}  // namespace
}  // namespace paddock
