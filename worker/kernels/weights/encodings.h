// The ways in which checkpoints store weights, and the layout that holds each unchanged.
// Files of every instruction set include this, so it has plain data and static functions only.
#pragma once

#include "weights/layout.h"

namespace paddock {

enum class Encoding {
  // Rows of floats. These have the values of their Formats.
  bf16,
  f16,
  f32,
  // Rows of GGUF's blocks.
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q8_0,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  iq4_xs,
  mxfp4,
  nvfp4,
  // Those of GGUF that stay coded: in base three, or as indices into a grid of runs of levels.
  tq1_0,
  tq2_0,
  iq1_s,
  iq1_m,
  iq2_xxs,
  iq2_xs,
  iq2_s,
  iq3_xxs,
  iq3_s,
  // Values in 32-bit words, the first in the lowest bits, with their scales apart.
  nibbles,       // each plus 8, or an index into kFp4Levels
  bytes,         // each plus 128
  signed_bytes,  // in two's complement
  fp8,           // E4M3
  // No file has it: Q6_K with scales of seven bits, which makes its header whole words.
  int6,
};

// Places are counted from a block's first whole word, so bytes that lie before it come last.
struct BlockForm {
  const char* name;
  Format format;
  int weights, bytes;
  int lead = 0;                        // the bytes before its first whole word
  int scales_at = 0, scale_bytes = 0;  // what goes into the header; it may wrap around
  int grid_entries = 0;
};

// By Encoding.
constexpr BlockForm kBlockForms[] = {
    {"bf16", Format::bf16, 1, 2},
    {"f16", Format::f16, 1, 2},
    {"f32", Format::f32, 1, 4},
    {"q4_0", Format::int4, 32, 18, 2, 16, 2},
    {"q4_1", Format::offset4, 32, 20, 0, 0, 4},
    {"q5_0", Format::int5, 32, 22, 2, 20, 2},
    {"q5_1", Format::offset5, 32, 24, 0, 0, 4},
    {"q8_0", Format::int8, 32, 34, 2, 32, 2},
    {"q2_k", Format::offset2, 256, 84, 0, 80, 20},
    {"q3_k", Format::int3, 256, 110, 0, 96, 14},
    {"q4_k", Format::offset4, 256, 144, 0, 0, 16},
    {"q5_k", Format::offset5, 256, 176, 0, 0, 16},
    {"q6_k", Format::int6, 256, 210, 0, 192, 18},
    {"iq4_nl", Format::iq4, 32, 18, 2, 16, 2},
    {"iq4_xs", Format::iq4, 256, 136, 0, 0, 8},
    {"mxfp4", Format::fp4, 32, 17, 1, 16, 1},
    {"nvfp4", Format::nvfp4, 64, 36, 0, 0, 4},
    {"tq1_0", Format::coded, 256, 54, 0, 0, 54},
    {"tq2_0", Format::coded, 256, 66, 0, 0, 66},
    {"iq1_s", Format::coded, 256, 50, 2, 0, 50, 2048},
    {"iq1_m", Format::coded_halves, 256, 56, 0, 0, 56, 2048},
    {"iq2_xxs", Format::coded, 256, 66, 2, 0, 66, 256},
    {"iq2_xs", Format::coded_halves, 256, 74, 2, 0, 74, 512},
    {"iq2_s", Format::coded_halves, 256, 82, 2, 0, 82, 1024},
    {"iq3_xxs", Format::coded, 256, 98, 2, 0, 98, 256},
    {"iq3_s", Format::coded, 256, 110, 2, 0, 110, 512},
    {"nibbles", Format::int4, 32, 16},
    {"bytes", Format::int8, 32, 32},
    {"signed_bytes", Format::int8, 32, 32},
    {"fp8", Format::fp8, 32, 32},
    {"int6", Format::int6, 256, 208, 0, 0, 16},
};

static constexpr const BlockForm& form_of(Encoding encoding) {
  return kBlockForms[static_cast<int>(encoding)];
}
static constexpr bool has_scales_apart(Encoding encoding) {
  return encoding >= Encoding::nibbles && encoding <= Encoding::fp8;
}
static constexpr int words_of(int bytes) { return (bytes + 3) / 4; }

// NVFP4's header ends with an f32 factor, which the whole tensor shares.
static constexpr Layout layout_of(Encoding encoding, ScaleList scales = {}) {
  const BlockForm& form = form_of(encoding);
  if (!has_scales_apart(encoding)) {
    const int lines = words_of(kBlock / form.weights * form.scale_bytes);
    return {encoding, form.format, lines + (encoding == Encoding::nvfp4)};
  }
  const int lines = words_of(scales.count * info_of(scales.format).bits / 8);
  if (!scales.has_zero_points) return {encoding, form.format, lines, scales};
  return {encoding, Format::offset4, lines + words_of(scales.count), scales};
}

// What a panel's rows store of one block, turned so that each row has a lane.
struct alignas(64) PanelWords {
  uint32_t words[kBlockGroups * words_of(form_of(Encoding::q8_0).bytes)][kLanes];
};

}  // namespace paddock
