// The boundary between the runtime and the arithmetic. Each instruction set fills a KernelSet.
// Plain data and static functions only: an inline function here would be compiled once for each
// instruction set, and the linker would be free to keep the widest copy.
#pragma once

#include <cstddef>
#include <cstdint>

#include "adapter_kernel.h"
#include "attention_kernel.h"
#include "latent_kernel.h"
#include "linear_kernel.h"

namespace paddock {

// Some consecutive rows of one sequence.
struct RowRange {
  const float* input;
  size_t input_stride;
  float* output;
  size_t output_stride;
  int rows;
};

// A convolution over time keeps its last inputs for this many channels together, as [age][channel].
constexpr int kConvolvedChannels = kSlab;

// One value head of a Gated DeltaNet layer. Its state is [value / kStateColumns][key][column], so
// that a block of columns stays in the L1 cache from token to token.
constexpr int kStateColumns = 2 * kLanes, kMaxStateKeys = 512;
struct DeltaHead {
  int query, key, value;  // where each starts in a row of the input
  int key_size, value_size;
  const float *write_gates, *decay_gates;  // one of each for each row
  size_t gate_stride;
  float decay_rate;
  const float* decay_biases;
  // If not 0, it is Kimi's form: each of the key's dimensions has a gate and a bias, and the
  // logarithm of its decay is this times a sigmoid.
  float decay_floor = 0;
};

// One head of a Mamba-2 layer, whose state lies likewise. Its B is the key, and its C the query.
struct StateSpaceHead {
  int query, key, value;
  int key_size, value_size;
  const float* steps;  // one for each row
  size_t step_stride;
  float decay_rate, step_bias, skip;
  float least_step, most_step;
};

// What becomes of a and b, with a constant c.
enum class Pointwise {
  add,           // (a + b) * c
  multiply,      // a * b
  sigmoid_gate,  // a * sigmoid(b)
  silu_gate,     // a * silu(b)
  gelu_gate,     // a * gelu(b)
  scale,         // a * c
  soft_cap,      // tanh(a / c) * c
  sigmoid,       // sigmoid(a) * c
  at_most,       // min(a, c)
  at_least,      // max(a, c)
};

struct KernelSet {
  // With a shift it is a layer norm, which takes the mean out first. Without, it is an RMS norm.
  void (*normalize)(const float* input, const float* gain, const float* shift, float* output,
                    int width, float epsilon);
  void (*rotate)(const float* input, float* output, const float* cos_sin, int size);
  // Works on whole vectors. With a `b_step` of 0, b is one value for all of a.
  void (*pointwise)(Pointwise, const float* a, const float* b, int b_step, float c, float* output,
                    int width);
  // Each channel is weighed over its last `taps` inputs, oldest first, and goes through silu. The
  // row of weights after the taps has the biases.
  void (*convolve)(const RowRange&, const float* weights, size_t weight_stride, int taps,
                   float* state);
  void (*delta_rule)(const RowRange&, const DeltaHead&, float* state);
  void (*state_space)(const RowRange&, const StateSpaceHead&, float* state);
  float (*maximum)(const float* values, int count);
  // Writes exp((value - shift) * scale), padded to whole vectors, and returns the sum.
  float (*exponentiate)(const float* values, float* output, int count, float shift, float scale);
  AttentionKernels attention{};
  LatentKernels latent;
  PackingKernels packing;
  AdapterKernel f16_adapters, f32_adapters;
  BlockReader reader;
  LinearKernels linear;
};

// What an extension of an instruction set does better. An empty entry changes nothing.
struct Upgrade {
  LinearKernels linear{};
  AttentionKernels attention{};
  LatentKernel latent_levels{};
};

extern const KernelSet kPortable, kAvx2, kAvx512, kNeon, kSve128, kSve256, kSve512;
extern const Upgrade kAvx2Vnni, kAvx512Vnni, kAvx512Bf16, kAmx;
extern const Upgrade kSveMatrix128, kSveMatrix256, kSveMatrix512;

}  // namespace paddock
