// What the runtime asks of an instruction set's linear layers. Plain data only, as kernel_set.h
// says.
#pragma once

#include "weights/encodings.h"

namespace paddock {

constexpr int kMaxTileRows = 32;

struct Activation {
  // gelu is the form with tanh. The last two are only for gated layers, and hold gate and up within
  // the limit. `clamped` is gpt-oss's: gate * sigmoid(alpha * gate) * (up + 1).
  enum class Kind { none, silu, gelu, exact_gelu, squared_relu, limited_silu, clamped };
  Kind kind = Kind::none;
  float alpha = 0, limit = 0;
};

// Reads one block of each of so many panels. An extension of an instruction set uses its base's.
struct BlockReader {
  // Not for a coded format.
  void (*read_scales)(const Layout&, const std::byte* block, size_t stride, int panels,
                      UnpackedBlock* to);
  // The scales, and so many groups of levels.
  void (*unpack)(const Layout&, const std::byte* block, size_t stride, int panels, int groups,
                 UnpackedBlock* to);
};

// Some rows, times some panels, over a band of the inputs that starts with a block. No bit depends
// on where any is cut.
struct LinearTask {
  const Layout* layout;
  const BlockReader* reader;
  const std::byte* input;    // row 0 at the band's start: f32, or what `prepare` made of it
  size_t input_stride;       // in bytes
  const std::byte* weights;  // the first panel, at the band's start
  size_t panel_stride;       // from there to the next
  int slabs;                 // in the band
  bool gated;                // panels alternate gate and up; the output is activation(gate) * up
  bool is_up;                // or else they are all up, and the output holds the gates so far
  Activation activation;
  const float* bias;    // optional, [panel][lane]
  const float* deltas;  // optional, and added like it: by row, from `first_panel` on
  size_t delta_stride;
  const float* residual;  // optional, with the output's stride
  float* output;
  size_t output_stride;
  int first_row, end_row;
  int first_panel, panels;  // 1 to kStreams of them; an even number if gated
  // Where the sums wait between bands: kSlab floats a row, in whole tiles. Null for a lone band.
  float* carried = nullptr;
  bool is_first = true, is_last = true;  // of the bands
  // While these panels serve several tiles, as much is fetched from `next`, at an even pace over
  // the tiles of all the tasks that use them. Null where one tile streams through its panels.
  const std::byte* next = nullptr;
  int tiles_before = 0, tiles_in_all = 1;
  bool fetches_to_l1 = false;  // or else to the L2 cache
};

struct LinearKernel {
  void (*multiply)(const LinearTask&);
  // Rounds or quantizes any run of a row's groups, each to half of `input_slab_bytes`. Null where
  // multiply reads f32. Otherwise it may read, and ignore, up to kMaxTileRows rows past the task's.
  void (*prepare)(const float* input, std::byte* output, int groups);
  int input_slab_bytes;
  int tile_rows;
};

struct LinearKernels {
  LinearKernel by_format[kFormatCount];
};

// For loading. Nothing here is fused or summed across lanes, so every set gives the same bits.
struct PackingKernels {
  // Reads a group from each of kLanes rows of floats, at any alignment, into kGroup lines.
  void (*transpose_group)(const std::byte* const* rows, Format format, float* lines);
  // Writes the lines of so many groups' values.
  void (*pack_values)(Encoding, const PanelWords&, int groups, std::byte* lines);
  // To Q8_0, Q4_K, Q5_K or int6.
  void (*quantize)(const FloatBlock&, const Layout&, int groups, std::byte* block);
  void (*widen)(const Layout&, const std::byte* block, int groups, FloatBlock& to);
};

}  // namespace paddock
