// Operations on one token's row.
#pragma once

#include "math/vec.h"

namespace paddock {
namespace {

// Reads and writes whole vectors: rows and gains are padded with zeros.
void rms_norm(const float* input, const float* gain, float* output, int width, float epsilon) {
  Vec squares = broadcast(0.0f);
  for (int i = 0; i < width; i += kLanes) {
    squares = multiply_add(load(input + i), load(input + i), squares);
  }
  const Vec scale = broadcast(1.0f / __builtin_sqrtf(sum_lanes(squares) / width + epsilon));
  for (int i = 0; i < width; i += kLanes) {
    store(output + i, load(input + i) * scale * load(gain + i));
  }
}

// Dimension i of a head turns with dimension i + head_size / 2. `cos_sin` is cosines, then sines.
void rotate(const float* __restrict input, float* __restrict output, const float* cos_sin,
            int heads, int head_size) {
  const int half = head_size / 2;
  for (int head = 0; head < heads; ++head, input += head_size, output += head_size) {
    for (int i = 0; i < half; ++i) {
      const float cos = cos_sin[i], sin = cos_sin[half + i];
      output[i] = input[i] * cos - input[half + i] * sin;
      output[half + i] = input[half + i] * cos + input[i] * sin;
    }
  }
}

}  // namespace
}  // namespace paddock
