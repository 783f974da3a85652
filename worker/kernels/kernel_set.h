// The boundary between the runtime and the arithmetic. Each instruction set fills a KernelSet.
// Plain data and static functions only: an inline function here would be compiled once for each
// instruction set, and the linker would be free to keep the widest copy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paddock {

// Every instruction set computes on vectors of this many floats, in as many registers as it takes.
constexpr int kLanes = 16;
// Rows are zero-padded to whole slabs of this many values, so that no kernel has a ragged edge.
constexpr int kSlab = 64;
// Quantized weights and inputs have one scale for each group of this many.
constexpr int kGroup = 32;
constexpr int kMaxTileRows = 32;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxAttentionRows = 48;
// Attention takes a softmax over each span of this many positions. It is part of the arithmetic:
// another length changes the last bits of every long answer.
constexpr int kSpan = 256;

enum class Format { bf16, f16, f32, int8, int4 };

// Weights lie in panels of kLanes outputs, and a panel is a run of slabs of kSlab inputs:
//   f32, f16   [input][lane]
//   bf16       [input / 2][lane][2], as the bf16 instructions want them
//   int8       f16 scales [group][lane], then [input / 4][lane][4], each value plus 128
//   int4       the same scales, then for each group [4][lane][4]; the low nibbles are its first
//              sixteen inputs and the high ones the rest, each value plus 8
// Neighbouring panels go to kStreams separate arrays in turn. A core reads several streams faster
// than one, and this way each runs on unbroken from task to task.
constexpr int kStreams = kSlab / kLanes;
constexpr int kScaleBytes = kSlab / kGroup * kLanes * 2;
static constexpr int value_bits(Format format) {
  return format == Format::f32 ? 32 : format == Format::int8 ? 8 : format == Format::int4 ? 4 : 16;
}
static constexpr int slab_bytes(Format format) {
  return kSlab * kLanes * value_bits(format) / 8 + (value_bits(format) < 16 ? kScaleBytes : 0);
}

struct LinearTask {
  const std::byte* input;    // f32, or what LinearKernel::prepare made of it
  size_t input_stride;       // in bytes
  const std::byte* weights;  // the first panel
  size_t panel_stride;       // from there to the next, in the next stream
  int slabs;
  bool gated;             // panels alternate gate and up; the output is silu(gate) * up
  const float* residual;  // optional, with the output's stride
  float* output;
  size_t output_stride;
  int first_row, end_row;
  int first_panel, panels;  // 2 or kStreams of them, all from different streams
};

struct LinearKernel {
  void (*multiply)(const LinearTask&);
  // Rounds or quantizes a row of inputs. Null where multiply reads f32. Otherwise it may read, and
  // ignore, up to kMaxTileRows rows past the task's last.
  void (*prepare)(const float* input, std::byte* output, int slabs);
  int input_slab_bytes;
  int tile_rows;
  int min_panels;  // with fewer in a task, a full tile would leave registers unused
};

// One head's share of the KV cache. A tile holds kLanes positions: keys as [padded_head][lane], so
// that positions fill the lanes, then values as [position][padded_head]. In int8 there follow an
// f32 scale for each key and then one for each value.
static constexpr size_t kv_tile_bytes(Format format, int padded_head) {
  return 2 * kLanes * (padded_head * value_bits(format) / 8 + (format == Format::int8 ? 4 : 0));
}

struct HeadCache {
  std::byte* first_block;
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
  int window;           // a token sees this many positions, its own included
  const float* slopes;  // ALiBi, one for each head of the group; may be null
  int first_span, end_span;
  // If not null, the result is left here for AttentionKernel::finish, as
  // [span][row][padded_head + kLanes], and the task has one span.
  float* partials;
};

struct AttentionKernel {
  void (*store)(const HeadCache&, int position, const float* key, const float* value);
  void (*attend)(const AttentionTask&);
  // Merges the partial results of all the task's spans, to the bits that attend alone would give.
  void (*finish)(const AttentionTask&);
};

struct KernelSet {
  void (*rms_norm)(const float* input, const float* gain, float* output, int width, float epsilon);
  void (*rotate)(const float* input, float* output, const float* cos_sin, int heads, int head_size);
  float (*maximum)(const float* values, int count);
  // Writes exp((value - shift) * scale), padded to whole vectors, and returns the sum.
  float (*exponentiate)(const float* values, float* output, int count, float shift, float scale);
  AttentionKernel attention[4];  // by Format
  LinearKernel linear[5];        // by Format
};

// What an extension of an instruction set does better. An entry without `multiply` changes nothing.
struct LinearUpgrade {
  LinearKernel bf16{}, int8{}, int4{};
};

extern const KernelSet kPortable, kAvx2, kAvx512, kNeon, kSve128, kSve256, kSve512;
extern const LinearUpgrade kAvx2Vnni, kAvx512Vnni, kAvx512Bf16, kAmx;
extern const LinearUpgrade kSveMatrix128, kSveMatrix256, kSveMatrix512;

}  // namespace paddock
