#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "number_formats.h"
#include "quantize.h"
#include "require.h"

namespace paddock {
namespace {

bool is_float(Format format) { return value_bits(format) >= 16; }
size_t size_of(Format format) { return value_bits(format) / 8; }

template <class T>
T read(const std::byte* values, size_t index) {
  T value;
  std::memcpy(&value, values + sizeof(T) * index, sizeof(T));
  return value;
}

float read_float(const std::byte* values, size_t index, Format format) {
  if (format == Format::f32) return read<float>(values, index);
  const auto bits = read<uint16_t>(values, index);
  return format == Format::bf16 ? from_bf16(bits) : from_f16(bits);
}

void write_float(std::byte* values, size_t index, Format format, float value) {
  if (format == Format::f32) {
    std::memcpy(values + 4 * index, &value, 4);
  } else {
    const uint16_t bits = format == Format::bf16 ? to_bf16(value) : to_f16(value);
    std::memcpy(values + 2 * index, &bits, 2);
  }
}

// Where a float lies in its slab.
int index_in_slab(Format format, int lane, int input) {
  input %= kSlab;
  if (format != Format::bf16) return input * kLanes + lane;
  return input / 2 * 2 * kLanes + lane * 2 + input % 2;
}

// Where a quantized group's values start in its slab.
int group_offset(Format format, int input) {
  return kScaleBytes + input % kSlab / kGroup * kGroup * kLanes * value_bits(format) / 8;
}

// Copies a row into one lane of a panel, kBytes at a time.
template <size_t kBytes>
void scatter(const std::byte* row, size_t row_bytes, std::byte* lane) {
  size_t at = 0;
  for (; at + kBytes <= row_bytes; at += kBytes) std::memcpy(lane + at * kLanes, row + at, kBytes);
  if (at < row_bytes) std::memcpy(lane + at * kLanes, row + at, row_bytes - at);
}

int count_outputs(const std::vector<StoredMatrix>& parts, int inputs, bool gated) {
  require(inputs > 0 && inputs < 1 << 24 && !parts.empty(), "a matrix needs inputs and outputs");
  size_t outputs = 0;
  for (const StoredMatrix& part : parts) {
    require(is_float(part.format), "a stored matrix must hold floats");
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
      slabs(round_up(inputs, kSlab) / kSlab),
      panels(round_up(outputs, kSlab) / kLanes * (gated ? 2 : 1)),
      data_(runtime.weights.allocate<std::byte>(size_t{1} * panels * slabs * slab_bytes(format))) {
  const bool as_stored =
      std::ranges::all_of(parts, [&](const StoredMatrix& part) { return part.format == format; });
  runtime.pool.run(panels, [&](int panel) {
    Row rows[kLanes];
    const int first = (gated ? panel / 2 : panel) * kLanes;
    for (int lane = 0; lane < kLanes && first + lane < outputs; ++lane) {
      const StoredMatrix* part = &parts[gated ? panel % 2 : 0];
      int row = first + lane;
      while (row >= part->outputs) row -= (part++)->outputs;
      rows[lane] = {&part->bytes[size_of(part->format) * row * inputs], part->format};
    }
    as_stored ? copy_panel(panel, rows) : convert_panel(panel, rows);
  });
}

std::byte* Matrix::slab_of(int panel, int input) const {
  const size_t place = panel % kStreams * (panels / kStreams) + panel / kStreams;
  return data_ + (place * slabs + input / kSlab) * slab_bytes(format);
}

void Matrix::copy_panel(int panel, const Row (&rows)[kLanes]) {
  for (int lane = 0; lane < kLanes && rows[lane].values; ++lane) {
    std::byte* to = slab_of(panel, 0) + size_of(format) * index_in_slab(format, lane, 0);
    (format == Format::f16 ? scatter<2> : scatter<4>)(rows[lane].values, size_of(format) * inputs,
                                                      to);
  }
}

void Matrix::convert_panel(int panel, const Row (&rows)[kLanes]) {
  for (int first = 0; first < inputs; first += kGroup) {
    WeightGroup weights = {};
    const int count = std::min(kGroup, inputs - first);
    for (int lane = 0; lane < kLanes && rows[lane].values; ++lane) {
      const auto [values, stored] = rows[lane];
      for (int i = 0; i < count; ++i) weights[i][lane] = read_float(values, first + i, stored);
    }
    std::byte* slab = slab_of(panel, first);
    if (!is_float(format)) {
      quantize_group(weights, format,
                     reinterpret_cast<uint16_t*>(slab) + first % kSlab / kGroup * kLanes,
                     reinterpret_cast<uint32_t*>(slab + group_offset(format, first)));
      continue;
    }
    for (int i = 0; i < count; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        write_float(slab, index_in_slab(format, lane, first + i), format, weights[i][lane]);
      }
    }
  }
}

void Matrix::copy_row(int output, float* to) const {
  const int lane = output % kLanes;
  for (int input = 0; input < inputs; ++input) {
    const std::byte* slab = slab_of(output / kLanes, input);
    if (is_float(format)) {
      to[input] = read_float(slab, index_in_slab(format, lane, input), format);
      continue;
    }
    const int quad = input % kGroup / 4, line = format == Format::int4 ? quad % 4 : quad;
    const int byte =
        read<uint8_t>(slab + group_offset(format, input), (line * kLanes + lane) * 4 + input % 4);
    const int level = format == Format::int4 ? (byte >> quad / 4 * 4 & 15) - 8 : byte - 128;
    to[input] = level * read_float(slab, input % kSlab / kGroup * kLanes + lane, Format::f16);
  }
}

}  // namespace paddock
