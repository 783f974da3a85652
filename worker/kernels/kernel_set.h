// The boundary between the runtime and the arithmetic. Each instruction set fills a KernelSet.
// Plain data and static functions only: an inline function here would be compiled once for each
// instruction set, and the linker would be free to keep the widest copy.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention_kernel.h"
#include "lanes.h"

namespace paddock {

// Rows are zero-padded to whole slabs of this many values, so that no kernel has a ragged edge.
constexpr int kSlab = 64;
// Quantized weights and inputs have one scale for each group of this many.
constexpr int kGroup = 32;
constexpr int kMaxTileRows = 32;

// The last two hold checkpoints that come quantized that way; nothing is ever converted to them.
enum class Format { bf16, f16, f32, int8, int4, offset4, fp4 };

// Weights lie in panels of kLanes outputs, and a panel is a run of slabs of kSlab inputs:
//   f32, f16   [input][lane]
//   bf16       [input / 2][lane][2], as the bf16 instructions want them
//   int8       f16 scales [group][lane], then [input / 4][lane][4], each value plus 128
//   int4       the same scales, then for each group [4][lane][4]; the low nibbles are its first
//              sixteen inputs and the high ones the rest, each value plus 8
//   offset4    as int4, with f16 offsets [group][lane] after the scales, added to each weight
//   fp4        as int4, but a nibble is an index into kFp4Levels
// Neighbouring panels go to kStreams separate arrays in turn. A core reads several streams faster
// than one, and this way each runs on unbroken from task to task.
constexpr int kStreams = kSlab / kLanes;
constexpr int kScaleBytes = kSlab / kGroup * kLanes * 2;
static constexpr int value_bits(Format format) {
  return format == Format::f32 ? 32 : format == Format::int8 ? 8 : format >= Format::int4 ? 4 : 16;
}
// What a slab holds before its values.
static constexpr int header_bytes(Format format) {
  return format == Format::offset4 ? 2 * kScaleBytes : value_bits(format) < 16 ? kScaleBytes : 0;
}
static constexpr int group_bytes(Format format) { return kGroup * kLanes * value_bits(format) / 8; }
static constexpr int slab_bytes(Format format) {
  return kSlab / kGroup * group_bytes(format) + header_bytes(format);
}

// Twice the values of MXFP4's four-bit floats, which makes them whole.
constexpr int8_t kFp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// One group of inputs, for the outputs of one panel.
using WeightGroup = float[kGroup][kLanes];

// In encodings.h.
enum class Encoding;
struct PanelWords;
struct LevelGroup;

struct Activation {
  // gelu is the form with tanh. `clamped` is gpt-oss's, and only for gated layers: with both held
  // within the limit, gate * sigmoid(alpha * gate) * (up + 1).
  enum class Kind { none, silu, gelu, clamped } kind = Kind::none;
  float alpha = 0, limit = 0;
};

// Some rows, times some panels, over one block of the inputs. No bit depends on where any is cut.
struct LinearTask {
  const std::byte* input;    // row 0 at the block's start: f32, or what `prepare` made of it
  size_t input_stride;       // in bytes
  const std::byte* weights;  // the first panel, at the block's start
  size_t panel_stride;       // from there to the next
  int slabs;                 // in the block
  bool gated;                // panels alternate gate and up; the output is activation(gate) * up
  Activation activation;
  const float* bias;      // optional, [panel][lane]
  const float* residual;  // optional, with the output's stride
  float* output;
  size_t output_stride;
  int first_row, end_row;
  int first_panel, panels;  // 1 to kStreams of them; an even number if gated
  // Where the sums wait between blocks: kSlab floats a row, in whole tiles. Null for a lone block.
  float* carried = nullptr;
  bool is_first = true, is_last = true;  // of the blocks
  // While these panels serve several tiles, as much is fetched from `next`, at an even pace over
  // the tiles of all the tasks that use them. Null where one tile streams through its panels.
  const std::byte* next = nullptr;
  int tiles_before = 0, tiles_in_all = 1;
};

struct LinearKernel {
  void (*multiply)(const LinearTask&);
  // Rounds or quantizes any run of a row's groups, each to half of `input_slab_bytes`. Null where
  // multiply reads f32. Otherwise it may read, and ignore, up to kMaxTileRows rows past the task's.
  void (*prepare)(const float* input, std::byte* output, int groups);
  int input_slab_bytes;
  int tile_rows;
};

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
constexpr int kStateColumns = 2 * kLanes;
struct DeltaHead {
  int query, key, value;  // where each starts in a row of the input
  int key_size, value_size;
  const float *write_gates, *decay_gates;  // one of each for each row
  size_t gate_stride;
  float decay_rate, decay_bias;
};

// What becomes of a and b, with a constant c.
enum class Pointwise {
  add,           // (a + b) * c
  multiply,      // a * b
  sigmoid_gate,  // a * sigmoid(b)
  silu_gate,     // a * silu(b)
  scale,         // a * c
  soft_cap,      // tanh(a / c) * c
};

struct KernelSet {
  // With a shift it is a layer norm, which takes the mean out first. Without, it is an RMS norm.
  void (*normalize)(const float* input, const float* gain, const float* shift, float* output,
                    int width, float epsilon);
  void (*rotate)(const float* input, float* output, const float* cos_sin, int size);
  // Works on whole vectors. With a `b_step` of 0, b is one value for all of a.
  void (*pointwise)(Pointwise, const float* a, const float* b, int b_step, float c, float* output,
                    int width);
  // Each channel is weighed over its last `taps` inputs, oldest first, and goes through silu.
  void (*convolve)(const RowRange&, const float* weights, size_t weight_stride, int taps,
                   float* state);
  void (*delta_rule)(const RowRange&, const DeltaHead&, float* state);
  // Reads a group from each of kLanes rows of floats, at any alignment.
  void (*transpose_group)(const std::byte* const* rows, Format format, WeightGroup& weights);
  // Writes a group's f16 scales and its int8 or int4 values. Every set gives the same bits.
  void (*quantize_group)(const WeightGroup&, Format format, uint16_t* scales, std::byte* values);
  // Decodes so many groups. Where an encoding has its scales apart, it leaves them unset.
  void (*decode_levels)(Encoding, const PanelWords&, const uint32_t* grid, int count, LevelGroup*);
  // As quantize_group, with any offsets where a slab has them. It keeps the levels where it can.
  void (*pack_levels)(const LevelGroup&, Encoding, Format, uint16_t* scales, std::byte* values);
  void (*widen_levels)(const LevelGroup&, Encoding, WeightGroup&);
  float (*maximum)(const float* values, int count);
  // Writes exp((value - shift) * scale), padded to whole vectors, and returns the sum.
  float (*exponentiate)(const float* values, float* output, int count, float shift, float scale);
  AttentionKernels attention;
  LinearKernel linear[7];  // by Format
};

// What an extension of an instruction set does better. An empty entry changes nothing.
struct Upgrade {
  LinearKernel bf16{}, f16{}, int8{}, int4{}, offset4{}, fp4{};
  AttentionKernels attention{};
};

extern const KernelSet kPortable, kAvx2, kAvx512, kNeon, kSve128, kSve256, kSve512;
extern const Upgrade kAvx2Vnni, kAvx512Vnni, kAvx512Bf16, kAmx;
extern const Upgrade kSveMatrix128, kSveMatrix256, kSveMatrix512;

}  // namespace paddock
