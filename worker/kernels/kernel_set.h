// The boundary between the runtime and the arithmetic. Each instruction set fills one KernelSet.
// Plain data only: an inline function here would be compiled once for each instruction set, and
// the linker would be free to keep the widest copy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paddock {

// Every instruction set computes on vectors of this many floats, in as many registers as it takes.
constexpr int kLanes = 16;
// Rows of activations are zero-padded to this many floats, so that no kernel has a ragged edge.
constexpr int kRowPadding = 64;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxAttentionRows = 48;

enum class Format { bf16, f16, f32 };

// Weights lie in panels of kLanes outputs. A panel is [depth][lane], except in bf16, where it is
// [depth / 2][lane][2]: one 32-bit lane holds two inputs, as the bf16 instructions want them.
struct LinearTask {
  const void* input;  // f32, or bf16 where KernelSet::round_to_bf16 applies
  size_t input_stride;
  const std::byte* weights;
  Format format;
  int depth;
  bool gated;             // panels alternate gate and up; the output is silu(gate) * up
  const float* residual;  // optional, with the output's stride
  float* output;
  size_t output_stride;
  int first_row, end_row;
  int first_panel;  // of the KernelSet::panel_group panels that one task covers
};

// One head's share of the KV cache, in f16. A tile holds kLanes positions: keys as
// [padded_head][lane], so that positions fill the lanes, then values as [position][padded_head].
struct HeadCache {
  uint16_t* first_block;
  size_t block_stride;
  int tiles_per_block;
  int head_size, padded_head;
  const int32_t* blocks;  // the sequence's block table
};

// Row r is query head r % group of the sequence's token r / group, counted within this step.
struct AttentionTask {
  HeadCache cache;
  const float* queries;
  size_t query_stride;
  float* output;
  size_t output_stride;
  int group;
  int first_position;
  int first_row, rows;
  float scale;
};

struct KernelSet {
  const char* name;
  int tile_rows;
  int panel_group;
  void (*linear)(const LinearTask&);
  // Null unless linear takes bf16 inputs for bf16 weights.
  void (*round_to_bf16)(const float* input, uint16_t* output, int count);
  void (*rms_norm)(const float* input, const float* gain, float* output, int width, float epsilon);
  void (*rotate)(const float* input, float* output, const float* cos_sin, int heads, int head_size);
  void (*store_kv)(const HeadCache&, int position, const float* key, const float* value);
  void (*attend)(const AttentionTask&);
  float (*maximum)(const float* values, int count);
  // Writes exp((value - shift) * scale), padded to whole vectors, and returns the sum.
  float (*exponentiate)(const float* values, float* output, int count, float shift, float scale);
};

extern const KernelSet kPortableKernels;
extern const KernelSet kAvx2Kernels;
extern const KernelSet kAvx512Kernels;
extern const KernelSet kAvx512Bf16Kernels;

}  // namespace paddock
