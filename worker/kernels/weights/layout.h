// How weights lie in memory. Files of every instruction set include this, so it has plain data and
// static functions only.
//
// A panel holds kLanes outputs, in lines that have 32 bits for each of them. It is a run of blocks
// of kBlock inputs, and the last may lack some slabs. A block has a header, with its scales as the
// checkpoint packs them, and then for each group as many lines as a value has bits:
//   f32, f16   [input][lane]
//   bf16, fp8  [input / 2][lane][2]
//   integers   a byte has a bit field of one or more inputs, as math/weights/levels.h says
// So a kernel is made for a width, and serves any header. A coded block is all header.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lanes.h"

namespace paddock {

// Rows are zero-padded to whole slabs of this many values, so that no kernel has a ragged edge.
constexpr int kSlab = 64;
// Quantized inputs and weights have one or two scales for each group of this many.
constexpr int kGroup = 32;
constexpr int kBlock = 256;
constexpr int kBlockSlabs = kBlock / kSlab, kBlockGroups = kBlock / kGroup;
// A quad is four neighbouring inputs, which a lane holds as bytes.
constexpr int kGroupQuads = kGroup / 4;
constexpr int kLineBytes = 4 * kLanes;
// Neighbouring panels go to so many separate arrays in turn. A core reads several streams faster
// than one, and this way each runs on unbroken from task to task.
constexpr int kStreams = kSlab / kLanes;

// Each has a linear kernel.
enum class Format {
  bf16,
  f16,
  f32,
  fp8,
  int8,
  int6,
  int5,
  offset5,
  int4,
  offset4,
  iq4,
  fp4,
  nvfp4,
  int3,
  offset2,
  // GGUF's own blocks, whose levels take more than shifts and masks to get.
  coded,
  coded_halves,
};

// Twice the values of the four-bit floats, which makes them whole.
constexpr int8_t kFp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};

// An integer weight is (level - zero) * step + offset. Levels are unsigned.
struct FormatInfo {
  const char* name;
  int bits;
  int zero = 0;
  int parts = 1;  // of a group, each with its own step and offset
  bool has_offsets = false;
  const int8_t* table = nullptr;  // if the bits are an index: the levels, less `zero`
};

// By Format.
constexpr FormatInfo kFormats[] = {
    {"bf16", 16},
    {"f16", 16},
    {"f32", 32},
    {"fp8", 8},
    {"int8", 8, 128},
    {"int6", 6, 32, 2},
    {"int5", 5, 16},
    {"offset5", 5, 16, 1, true},
    {"int4", 4, 8},
    {"offset4", 4, 0, 1, true},
    {"iq4", 4, 128, 1, false, kIq4Levels},
    {"fp4", 4, 12, 1, false, kFp4Levels},
    {"nvfp4", 4, 12, 2, false, kFp4Levels},
    {"int3", 3, 4, 2},
    {"offset2", 2, 0, 2, true},
    {"coded", 0, 128},
    {"coded_halves", 0, 128, 2},
};
constexpr int kFormatCount = sizeof kFormats / sizeof kFormats[0];

static constexpr const FormatInfo& info_of(Format format) {
  return kFormats[static_cast<int>(format)];
}
static constexpr bool has_headers(Format format) { return format > Format::f32; }
static constexpr int group_bytes(Format format) { return info_of(format).bits * kLineBytes; }
// But for headers.
static constexpr int slab_bytes(Format format) { return kSlab / kGroup * group_bytes(format); }

// In encodings.h.
enum class Encoding;

// A header that lists its scales: so many, each for an equal part of the block, in a format of
// floats. Any zero points follow from the next word on, a signed byte for each scale, less 8.
struct ScaleList {
  Format format = Format::f16;
  int count = kBlockGroups;
  bool has_zero_points = false;
};

struct Layout {
  Encoding encoding;  // whose header it has
  Format format;
  int header_lines;
  ScaleList scales = {};
  const uint16_t* grid = nullptr;
};

// Of one panel, from the start of a block.
static constexpr size_t bytes_of(const Layout& layout, size_t slabs) {
  return (slabs + kBlockSlabs - 1) / kBlockSlabs * layout.header_lines * kLineBytes +
         slabs * slab_bytes(layout.format);
}

// One panel's block, with a byte for each level and floats for each part of a group. No step has
// more than 22 significant bits.
struct alignas(64) UnpackedBlock {
  float steps[2 * kBlockGroups][kLanes], offsets[2 * kBlockGroups][kLanes];
  uint32_t quads[kBlock / 4][kLanes];
};

struct alignas(64) FloatBlock {
  float weights[kBlock][kLanes];
};

}  // namespace paddock
