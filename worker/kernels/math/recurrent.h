// The recurrences of Gated DeltaNet and Mamba-2 layers. All take one token after another, in
// prefill too, so that no bit depends on where a chunk ends.
#pragma once

#include "math/rowwise.h"

namespace paddock {
namespace {

void convolve(const RowRange& range, const float* weights, size_t weight_stride, int taps,
              float* state) {
  for (int row = 0; row < range.rows; ++row) {
    for (int channel = 0; channel < kConvolvedChannels; channel += kLanes) {
      const Vec newest = load(range.input + row * range.input_stride + channel);
      Vec sum = multiply_add(newest, load(weights + (taps - 1) * weight_stride + channel),
                             load(weights + taps * weight_stride + channel));
      float* past = state + channel;
      for (int tap = 0; tap < taps - 1; ++tap, past += kConvolvedChannels) {
        sum = multiply_add(load(past), load(weights + tap * weight_stride + channel), sum);
        store(past, tap < taps - 2 ? load(past + kConvolvedChannels) : newest);
      }
      store(range.output + row * range.output_stride + channel, silu(sum));
    }
  }
}

inline float scalar_exp(float x) { return exp(broadcast(x)).reg[0][0]; }
// In f64, so that rounding hides the differences between C libraries.
inline float softplus(float x) { return x > 20 ? x : __builtin_log1p(scalar_exp(x)); }

// What one token does to every column of a head's state.
struct DeltaScalars {
  float decay, write;
  float query_scale, key_scale;  // these give both unit length, and the query attention's scale
};

// Of each of a state's rows.
inline void find_decays(const DeltaHead& head, int row, float* decays) {
  const float* gates = head.decay_gates + row * head.gate_stride;
  for (int i = 0; i < head.key_size; i += kLanes) {
    const Vec gate = load_partial(gates + i, head.key_size - i, 0.0f) +
                     load_partial(head.decay_biases + i, head.key_size - i, 0.0f);
    const Vec rate = broadcast(head.decay_rate);
    store(decays + i, exp(gated_by(broadcast(head.decay_floor), gate * rate)));
  }
}

inline DeltaScalars delta_scalars(const DeltaHead& head, const float* input, int row) {
  constexpr float kEpsilon = 1e-6f;
  const float gate = head.decay_gates[row * head.gate_stride] + head.decay_biases[0];
  const float query_squares = sum_squares(input + head.query, head.key_size) + kEpsilon;
  const float key_squares = sum_squares(input + head.key, head.key_size) + kEpsilon;
  return {.decay = head.decay_floor ? 1 : scalar_exp(-head.decay_rate * softplus(gate)),
          .write = 1 / (1 + scalar_exp(-head.write_gates[row * head.gate_stride])),
          .query_scale = 1 / __builtin_sqrtf(query_squares * head.key_size),
          .key_scale = 1 / __builtin_sqrtf(key_squares)};
}

// The state decays, what it recalls for the key moves toward the value, and the query reads it.
inline void delta_step(const DeltaHead& head, DeltaScalars scalars, const float* input, int column,
                       float* state, float* output) {
  constexpr int kWidth = kStateColumns / kLanes;
  const float *query = input + head.query, *key = input + head.key;
  Vec recalled[1][kWidth], read[kWidth], change[kWidth];
  clear(recalled);
  for (int i = 0; i < head.key_size; ++i) {
    // In decode the state comes from memory, and the next block follows this one.
    PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
      __builtin_prefetch(state + (head.key_size + i) * kStateColumns + v * kLanes, 1, 2);
    }
    accumulate(
        recalled, key + i, 0,
        PADDOCK_LAMBDA(int v) { return load(state + i * kStateColumns + v * kLanes); });
  }
  PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
    const int first = column + v * kLanes;
    const Vec value = load_partial(input + head.value + first, head.value_size - first, 0.0f);
    change[v] = (value - recalled[0][v] * broadcast(scalars.decay * scalars.key_scale)) *
                broadcast(scalars.write * scalars.key_scale);
    read[v] = broadcast(0.0f);
  }
  for (int i = 0; i < head.key_size; ++i) {
    PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
      float* at = state + i * kStateColumns + v * kLanes;
      const Vec next =
          multiply_add(broadcast(key[i]), change[v], load(at) * broadcast(scalars.decay));
      store(at, next);
      read[v] = multiply_add(broadcast(query[i]), next, read[v]);
    }
  }
  PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
    const int first = column + v * kLanes;
    store_partial(output + first, head.value_size - first,
                  read[v] * broadcast(scalars.query_scale));
  }
}

inline void decay_rows(const DeltaHead& head, const float* decays, float* state) {
  for (int i = 0; i < head.key_size; ++i, state += kStateColumns) {
    PADDOCK_UNROLL for (int at = 0; at < kStateColumns; at += kLanes) {
      store(state + at, load(state + at) * broadcast(decays[i]));
    }
  }
}

void delta_rule(const RowRange& range, const DeltaHead& head, float* state) {
  constexpr int kRowsAtOnce = 32;
  for (int first = 0; first < range.rows; first += kRowsAtOnce) {
    const int end = lesser(range.rows, first + kRowsAtOnce);
    DeltaScalars scalars[kRowsAtOnce];
    float decays[kRowsAtOnce][kMaxStateKeys];
    for (int row = first; row < end; ++row) {
      if (head.decay_floor) find_decays(head, row, decays[row - first]);
      scalars[row - first] = delta_scalars(head, range.input + row * range.input_stride, row);
    }
    for (int column = 0; column < head.value_size; column += kStateColumns) {
      for (int row = first; row < end; ++row) {
        if (head.decay_floor) decay_rows(head, decays[row - first], state + column * head.key_size);
        delta_step(head, scalars[row - first], range.input + row * range.input_stride, column,
                   state + column * head.key_size, range.output + row * range.output_stride);
      }
    }
  }
}

// The state decays, takes in the value by the key, and the query reads it. Even and odd rows of it
// have sums of their own, so that no addition waits for the last.
inline void state_space_step(const StateSpaceHead& head, float step, float decay,
                             const float* input, int column, float* state, float* output) {
  constexpr int kWidth = kStateColumns / kLanes;
  const float *query = input + head.query, *key = input + head.key;
  Vec change[kWidth], read[2][kWidth];
  PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
    const int first = column + v * kLanes;
    const Vec value = load_partial(input + head.value + first, head.value_size - first, 0.0f);
    change[v] = value * broadcast(step);
    read[0][v] = value * broadcast(head.skip);
    read[1][v] = Vec{};
  }
  const int key_size = head.key_size;
  const auto advance = PADDOCK_LAMBDA(int i, Vec(&sums)[kWidth]) {
    PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
      float* at = state + i * kStateColumns + v * kLanes;
      __builtin_prefetch(at + key_size * kStateColumns, 1, 2);
      const Vec next = multiply_add(broadcast(key[i]), change[v], load(at) * broadcast(decay));
      store(at, next);
      sums[v] = multiply_add(broadcast(query[i]), next, sums[v]);
    }
  };
  for (int i = 0; i + 1 < key_size; i += 2) advance(i, read[0]), advance(i + 1, read[1]);
  if (key_size % 2) advance(key_size - 1, read[0]);
  PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
    const int first = column + v * kLanes;
    store_partial(output + first, head.value_size - first, read[0][v] + read[1][v]);
  }
}

void state_space(const RowRange& range, const StateSpaceHead& head, float* state) {
  constexpr int kRowsAtOnce = 32;
  for (int first = 0; first < range.rows; first += kRowsAtOnce) {
    const int rows = lesser(range.rows - first, kRowsAtOnce);
    float steps[kRowsAtOnce], decays[kRowsAtOnce];
    for (int r = 0; r < rows; ++r) {
      const float step = softplus(head.steps[(first + r) * head.step_stride] + head.step_bias);
      steps[r] = step < head.least_step  ? head.least_step
                 : step > head.most_step ? head.most_step
                                         : step;
      decays[r] = scalar_exp(-head.decay_rate * steps[r]);
    }
    for (int column = 0; column < head.value_size; column += kStateColumns) {
      for (int r = 0; r < rows; ++r) {
        state_space_step(head, steps[r], decays[r], range.input + (first + r) * range.input_stride,
                         column, state + column * head.key_size,
                         range.output + (first + r) * range.output_stride);
      }
    }
  }
}

}  // namespace
}  // namespace paddock
