#include "weights/stored_matrix.h"

#include "runtime/arena.h"
#include "runtime/require.h"

namespace paddock {
namespace {

size_t row_bytes(Encoding encoding, int inputs) {
  const BlockForm& form = form_of(encoding);
  return static_cast<size_t>(inputs / form.weights) * form.bytes;
}

}  // namespace

Layout checked_layout(Encoding encoding, ScaleList scales) {
  require(!has_headers(scales.format) && scales.count > 0 && kBlockGroups % scales.count == 0,
          "a block cannot have these scales");
  require(!scales.has_zero_points || encoding == Encoding::nibbles,
          "only nibbles can have zero points");
  return layout_of(encoding, scales);
}

void StoredMatrix::check(int inputs) const {
  require(inputs % form_of(encoding).weights == 0, "a matrix's rows are not whole blocks");
  const size_t length = row_bytes(encoding, inputs);
  size_t stored_rows = bytes.size() / length;
  if (has_scales_apart(encoding)) {
    require(info_of(layout.format).bits == info_of(form_of(encoding).format).bits &&
                (layout.format == Format::fp8) == (encoding == Encoding::fp8),
            "a matrix's values do not fit its layout");
    require(headers.columns == round_up(inputs, kBlock) / kBlock * layout.header_lines,
            "a matrix's scales do not match its shape");
    stored_rows = headers.rows;
  } else {
    require(layout.encoding == encoding && encoding != Encoding::int6 && !is_in_panels,
            "a matrix's blocks do not fit its layout");
  }
  require(outputs > 0 &&
              bytes.size() == round_up(stored_rows, is_in_panels ? kLanes : 1) * length &&
              (rows.empty() ? stored_rows : rows.size()) == static_cast<size_t>(outputs),
          "a matrix's bytes or scales do not match its shape");
  for (size_t row : rows) require(row < stored_rows, "a matrix has no such row");
  require(std::ssize(grid) == form_of(layout.encoding).grid_entries,
          "a matrix's grid has the wrong size");
}

bool StoredMatrix::fits(const Layout& other) const {
  const ScaleList &ours = layout.scales, &theirs = other.scales;
  return layout.encoding == other.encoding && ours.format == theirs.format &&
         ours.count == theirs.count && ours.has_zero_points == theirs.has_zero_points;
}

const std::byte* StoredMatrix::row_start(int output, int inputs) const {
  const int row = stored_row(output), lane = is_in_panels ? row % kLanes : 0;
  return &bytes[(row - lane) * row_bytes(encoding, inputs) + 4 * lane];
}

}  // namespace paddock
