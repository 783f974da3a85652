// Reads GGUF's quantized types, a group of a row at a time.
#pragma once

#include "stored_matrix.h"

namespace paddock {

// Whether a group's weights are whole multiples of one scale, as in a Format.
bool has_exact_groups(Encoding encoding);

// Groups [first, first + count). Those that are not exact are rounded to int8.
void read_gguf_packed(Encoding encoding, const std::byte* row, int first, int count,
                      PackedGroup* groups);
// For a type whose groups are not exact.
void read_gguf_floats(Encoding encoding, const std::byte* row, int group, float* weights);

}  // namespace paddock
