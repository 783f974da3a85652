// A Program's operations that depend on where a token is.
#include <array>
#include <cmath>

#include "runners/program.h"

namespace paddock {

namespace {

// A picture takes as many places as its longer side has tokens. Within it, the first axis stands
// still, and the others count its rows and its columns.
std::array<int, 3> place_on_axes(Place place) {
  int saved = 0;
  for (const auto& [first, tokens, columns] : place.segment->pictures) {
    const int within = place.position - first, start = first - saved;
    if (within < 0) break;
    if (within < tokens) return {start, start + within / columns, start + within % columns};
    saved += tokens - std::max(columns, tokens / columns);
  }
  return {place.position - saved, place.position - saved, place.position - saved};
}

// Valid until this thread's next call.
const float* turns_of(const Buffer& table, const RotaryShape& shape, Place place) {
  const int offset = place.segment->rope_offset;
  if (shape.axes.empty() || place.segment->pictures.empty()) {
    return table.row(std::max(0, place.position - shape.lag) + offset);
  }
  thread_local std::vector<float> turns;
  turns.resize(table.width);
  const std::array<int, 3> places = place_on_axes(place);
  for (int i = 0; i < table.width; ++i) {
    turns[i] = table.row(places[shape.axes[i % shape.axes.size()]] + offset)[i];
  }
  return turns.data();
}

void rotate_neighbours(const float* input, float* output, const float* cos_sin, int size,
                       float sign) {
  for (int i = 0; i < size / 2; ++i) {
    const float cos = cos_sin[i], sin = sign * cos_sin[size / 2 + i];
    output[2 * i] = input[2 * i] * cos - input[2 * i + 1] * sin;
    output[2 * i + 1] = input[2 * i + 1] * cos + input[2 * i] * sin;
  }
}

}  // namespace

void Program::embed_places(const Buffer& table, bool by_text, const Buffer& output) {
  require(output.width == table.width && output.rows >= max_rows_ && output.data != table.data,
          "the output does not fit the table");
  needs_segments_ = true;
  if (!by_text) position_limit_ = std::min(position_limit_, table.rows);
  add(output, [=, this](int row) {
    const auto [segment, position] = places_[row];
    const bool is_second =
        table.rows > 1 && segment->second_text && position >= segment->second_text;
    std::copy_n(table.row(by_text ? is_second : position), table.stride, output.row(row));
  });
}

void Program::rotary(const Buffer& input, const Buffer& table, const RotaryShape& shape,
                     const Buffer& output) {
  require_rows(input, output, input.width);
  const int size = shape.head_size, start = shape.first, stop = start + table.width;
  require(table.width % 2 == 0 && start >= 0 && stop <= size && shape.heads > 0 &&
              shape.heads <= input.width / size,
          "the heads do not fit the input");
  require(shape.lag >= 0 && (shape.is_interleaved || !shape.is_inverse) &&
              (shape.axes.empty() || std::ssize(shape.axes) == table.width / 2) &&
              std::ranges::all_of(shape.axes, [](int axis) { return axis >= 0 && axis < 3; }),
          "this kind of rope is not supported");
  position_limit_ = std::min(position_limit_, table.rows);
  const auto apply = [=, this](int row, int first, int end) {
    const float* turns = turns_of(table, shape, places_[row]);
    for (; first < std::min(end, shape.heads * size); first += size) {
      const float* from = input.row(row) + first;
      float* to = output.row(row) + first;
      std::copy(from, from + start, to);
      if (shape.is_interleaved) {
        rotate_neighbours(from + start, to + start, turns, table.width, shape.is_inverse ? -1 : 1);
      } else {
        runtime_.kernels.rotate(from + start, to + start, turns, table.width);
      }
      std::copy(from + stop, from + size, to + stop);
    }
    output.copy_rest(input, row, first, end);
  };
  add({apply, input, output.data, size});
}

void Program::scale_by_position(const Buffer& input, int columns, float strength, int period,
                                int lead, const Buffer& output) {
  require_rows(input, output, input.width);
  require(columns > 0 && columns <= input.width && period > 0 && lead >= 0,
          "the scaling does not fit the input");
  needs_segments_ = true;
  const auto apply = [=, this](int row, int first, int end) {
    const float factor = 1 + strength * std::log1p((places_[row].position + lead) / period);
    for (; first < std::min(end, columns); ++first) {
      output.row(row)[first] = input.row(row)[first] * factor;
    }
    output.copy_rest(input, row, first, end);
  };
  add({apply, input, output.data, 1});
}

}  // namespace paddock
