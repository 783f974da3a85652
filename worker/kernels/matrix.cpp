#include "matrix.h"

#include <cstring>

#include "number_formats.h"
#include "require.h"

namespace paddock {
namespace {

size_t size_of(Format format) { return format == Format::f32 ? 4 : 2; }

float read(const std::byte* values, size_t index, Format format) {
  if (format == Format::f32) {
    float value;
    std::memcpy(&value, values + 4 * index, 4);
    return value;
  }
  uint16_t bits;
  std::memcpy(&bits, values + 2 * index, 2);
  return format == Format::bf16 ? from_bf16(bits) : from_f16(bits);
}

void write(std::byte* values, size_t index, Format format, float value) {
  if (format == Format::f32) {
    std::memcpy(values + 4 * index, &value, 4);
  } else {
    const uint16_t bits = format == Format::bf16 ? to_bf16(value) : to_f16(value);
    std::memcpy(values + 2 * index, &bits, 2);
  }
}

// Copies a row into one lane of a panel, kBytes at a time.
template <size_t kBytes>
void scatter(const std::byte* row, size_t row_bytes, std::byte* lane) {
  size_t at = 0;
  for (; at + kBytes <= row_bytes; at += kBytes) std::memcpy(lane + at * kLanes, row + at, kBytes);
  if (at < row_bytes) std::memcpy(lane + at * kLanes, row + at, row_bytes - at);
}

int count_outputs(const std::vector<StoredMatrix>& parts, int inputs, bool gated) {
  require(inputs > 0 && !parts.empty(), "a matrix needs inputs and outputs");
  size_t outputs = 0;
  for (const StoredMatrix& part : parts) {
    require(part.outputs > 0 && part.bytes.size() == size_of(part.format) * part.outputs * inputs,
            "a matrix's bytes do not match its shape");
    outputs += part.outputs;
  }
  require(outputs < 1 << 30, "a matrix has too many outputs");
  require(!gated || (parts.size() == 2 && parts[0].outputs == parts[1].outputs),
          "a gated matrix needs two parts of one shape");
  return gated ? outputs / 2 : outputs;
}

}  // namespace

Matrix::Matrix(Runtime& runtime, const std::vector<StoredMatrix>& parts, int inputs, Format format,
               bool gated)
    : format(format),
      gated(gated),
      inputs(inputs),
      outputs(count_outputs(parts, inputs, gated)),
      depth(round_up(inputs, 2)),
      panels(round_up(outputs, kRowPadding) / kLanes * (gated ? 2 : 1)),
      data_(runtime.arena.allocate<std::byte>(size_of(format) * panels * kLanes * depth)) {
  runtime.pool.run(panels, [&](int panel) {
    const int first = (gated ? panel / 2 : panel) * kLanes;
    for (int lane = 0; lane < kLanes && first + lane < outputs; ++lane) {
      const StoredMatrix* part = &parts[gated ? panel % 2 : 0];
      int row = first + lane;
      while (row >= part->outputs) row -= (part++)->outputs;
      pack_row(&part->bytes[size_of(part->format) * row * inputs], part->format,
               panel * kLanes + lane);
    }
  });
}

size_t Matrix::index_of(int slot, int input) const {
  const size_t panel = static_cast<size_t>(slot / kLanes) * kLanes * depth;
  if (format != Format::bf16) return panel + input * kLanes + slot % kLanes;
  return panel + input / 2 * 2 * kLanes + slot % kLanes * 2 + input % 2;
}

void Matrix::pack_row(const std::byte* row, Format stored, int slot) {
  if (stored == format) {
    std::byte* lane = data_ + size_of(format) * index_of(slot, 0);
    return (format == Format::f16 ? scatter<2> : scatter<4>)(row, size_of(format) * inputs, lane);
  }
  for (int input = 0; input < inputs; ++input) {
    write(data_, index_of(slot, input), format, read(row, input, stored));
  }
}

void Matrix::copy_row(int output, float* to) const {
  for (int input = 0; input < inputs; ++input) {
    to[input] = read(data_, index_of(output, input), format);
  }
}

}  // namespace paddock
