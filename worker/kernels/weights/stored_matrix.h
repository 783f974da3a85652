// A weight matrix as a checkpoint stores it.
#pragma once

#include <span>

#include "weights/encodings.h"

namespace paddock {

// Words for each stored row, at any strides.
struct WordTable {
  const uint32_t* words = nullptr;
  size_t rows = 0, columns = 0;
  ptrdiff_t row_stride = 0, column_stride = 0;
};

struct StoredMatrix {
  std::span<const std::byte> bytes;  // at any alignment
  Encoding encoding;
  int outputs;
  // The stored row of each output. If there are none, all rows are taken in order.
  std::span<const int32_t> rows = {};
  std::span<const uint16_t> grid = {};
  float factor = 1;  // for GGUF's NVFP4

  // The rest is for values whose scales lie apart. Those come as the headers of this layout.
  Layout layout = layout_of(encoding);
  WordTable headers = {};
  bool is_in_panels = false;  // as arrange_words leaves it, and not row after row

  // Raises unless all that its encoding needs is there.
  void check(int inputs) const;

  bool holds_floats() const { return encoding <= Encoding::f32; }
  // Whether it goes into that layout unchanged.
  bool fits(const Layout& other) const;
  int stored_row(int output) const { return rows.empty() ? output : rows[output]; }
  // In panels, a row's words lie a line apart.
  const std::byte* row_start(int output, int inputs) const;
};

// layout_of, for arguments that may be wrong.
Layout checked_layout(Encoding encoding, ScaleList scales);

}  // namespace paddock
