// A weight matrix as a checkpoint stores it, and how to read each of its encodings.
#pragma once

#include <span>
#include <vector>

#include "kernel_set.h"

namespace paddock {

enum class Encoding {
  // Rows of floats. These have the values of their Formats.
  bf16,
  f16,
  f32,
  // Rows of GGUF's blocks.
  q4_0,
  q4_1,
  q4_k,
  q5_0,
  q8_0,
  iq4_nl,
  iq4_xs,
  // The same, but no Format holds these exactly.
  q2_k,
  q3_k,
  q5_1,
  q5_k,
  q6_k,
  // Integers in 32-bit words, the first in the lowest bits, with their scales apart.
  nibbles,       // each value plus 8
  bytes,         // each value plus 128
  signed_bytes,  // in two's complement
  fp4,           // indices into kFp4Levels
};

// One group of a row, in a quantized Format: the row's word of each line.
struct PackedGroup {
  uint32_t words[8];
  float scale, offset;
};

struct StoredMatrix {
  std::span<const std::byte> bytes;  // at any alignment
  Encoding encoding;
  int outputs;
  // The stored row of each output. If there are none, all rows are taken in order.
  std::span<const int32_t> rows = {};

  // The rest is for integers in words. Their scales, and the offsets that nibbles may have, lie as
  // [row][input / group_size].
  int group_size = 0;
  std::span<const float> scales = {}, offsets = {};

  // Raises unless all that the other methods read is there.
  void check(int inputs) const;

  bool holds_floats() const { return encoding <= Encoding::f32; }
  int stored_row(int output) const { return rows.empty() ? output : rows[output]; }
  const std::byte* row_start(int output, int inputs) const;
  // The format that holds the stored numbers as they are, or else int8.
  Format nearest_format() const;

  // Both read groups [first, first + count) of an output. The first is not for floats, and gives
  // the nearest format.
  void read_packed(int output, int inputs, int first, int count, PackedGroup* groups) const;
  void read_floats(int output, int inputs, int first, int count, float* weights) const;
};

void unpack_group(const PackedGroup& group, Format format, float* weights);

}  // namespace paddock
