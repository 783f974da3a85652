#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "number_formats.h"
#include "require.h"
#include "word_layouts.h"

namespace paddock {
namespace {

// Rows are read this many groups at a time, so that what is written stays in the L1 cache.
constexpr int kGroupsAtOnce = 16;
constexpr int kLineBytes = 4 * kLanes;

bool is_float(Format format) { return value_bits(format) >= 16; }
size_t size_of(Format format) { return value_bits(format) / 8; }

float read_float(const std::byte* values, size_t index, Format format) {
  uint32_t bits = 0;
  if (format == Format::f32) {
    std::memcpy(&bits, values + 4 * index, 4);
    return float_of(bits);
  }
  std::memcpy(&bits, values + 2 * index, 2);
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

// Copies part of a row into one lane of a panel, kBytes at a time.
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
    part.check(inputs);
    outputs += part.outputs;
  }
  require(outputs < 1 << 30, "a matrix has too many outputs");
  require(!gated || (parts.size() == 2 && parts[0].outputs == parts[1].outputs),
          "a gated matrix needs two parts of one shape");
  return gated ? outputs / 2 : outputs;
}

bool fits_unchanged(const std::vector<StoredMatrix>& parts, Format format) {
  return std::ranges::all_of(parts, [&](const StoredMatrix& part) {
    return part.nearest_format() == format ||
           (part.nearest_format() == Format::int4 && format == Format::offset4);
  });
}

Format choose_format(const std::vector<StoredMatrix>& parts, Format wanted) {
  require(wanted <= Format::int4, "weights cannot be converted to this format");
  for (Format format : {Format::int4, Format::offset4, Format::fp4}) {
    if (wanted == Format::int4 && fits_unchanged(parts, format)) return format;
  }
  return wanted;
}

}  // namespace

Matrix::Matrix(Runtime& runtime, const std::vector<StoredMatrix>& parts, int inputs, Format wanted,
               bool gated, std::span<const float> biases, std::span<const int32_t> order)
    : format(choose_format(parts, wanted)),
      gated(gated),
      inputs(inputs),
      outputs(count_outputs(parts, inputs, gated)),
      slabs(round_up(inputs, kSlab) / kSlab),
      panels(round_up(outputs, kSlab) / kLanes * (gated ? 2 : 1)),
      data_(runtime.weights.allocate<std::byte>(size_t{1} * panels * slabs * slab_bytes(format))) {
  require(biases.empty() || std::ssize(biases) == outputs * (gated ? 2 : 1),
          "there must be one bias for each output");
  if (!biases.empty()) bias = runtime.weights.allocate<float>(size_t{1} * panels * kLanes);
  if (!order.empty()) keep_order(runtime, order);
  const bool unchanged = fits_unchanged(parts, format);
  runtime.pool.run(panels, [&](int panel) {
    Rows rows;
    const int first = (gated ? panel / 2 : panel) * kLanes, half = gated ? panel % 2 : 0;
    for (int lane = 0; lane < kLanes && first + lane < outputs; ++lane) {
      Row& row = rows[lane] = {&parts[half], first + lane};
      while (row.output >= row.part->outputs) row.output -= (row.part++)->outputs;
      if (bias) bias[panel * kLanes + lane] = biases[half * outputs + first + lane];
    }
    if (!unchanged) return convert(runtime.kernels, panel, rows);
    is_float(format) ? copy_floats(panel, rows) : copy_integers(panel, rows);
  });
}

void Matrix::keep_order(Runtime& runtime, std::span<const int32_t> order) {
  require(!is_float(format) && inputs % kGroup == 0, "only whole groups of integers have an order");
  check_order(order, inputs);
  int32_t* kept = runtime.weights.allocate<int32_t>(inputs);
  std::ranges::copy(order, kept);
  input_order = kept;
}

std::byte* Matrix::slab_of(int panel, int input) const {
  const size_t place = panel % kStreams * (panels / kStreams) + panel / kStreams;
  return data_ + (place * slabs + input / kSlab) * slab_bytes(format);
}

uint16_t* Matrix::scales_of(int panel, int group) const {
  return reinterpret_cast<uint16_t*>(slab_of(panel, group * kGroup)) + group % 2 * kLanes;
}

std::byte* Matrix::values_of(int panel, int group) const {
  return slab_of(panel, group * kGroup) + header_bytes(format) +
         group % 2 * value_bits(format) * kLineBytes;
}

void Matrix::copy_floats(int panel, const Rows& rows) {
  const size_t size = size_of(format);
  for (int first = 0; first < inputs; first += kGroupsAtOnce * kGroup) {
    const int count = std::min(kGroupsAtOnce * kGroup, inputs - first);
    for (int lane = 0; lane < kLanes && rows[lane].part; ++lane) {
      (format == Format::f16
           ? scatter<2>
           : scatter<4>)(rows[lane].part->row_start(rows[lane].output, inputs) + size * first,
                         size * count,
                         slab_of(panel, first) + size * index_in_slab(format, lane, 0));
    }
  }
}

void Matrix::copy_integers(int panel, const Rows& rows) {
  const int lines = value_bits(format);
  PackedGroup groups[kLanes][kGroupsAtOnce] = {};
  for (int first = 0; first < inputs / kGroup; first += kGroupsAtOnce) {
    const int count = std::min(kGroupsAtOnce, inputs / kGroup - first);
    for (int lane = 0; lane < kLanes && rows[lane].part; ++lane) {
      rows[lane].part->read_packed(rows[lane].output, inputs, first, count, groups[lane]);
    }
    for (int i = 0; i < count; ++i) {
      uint16_t* scales = scales_of(panel, first + i);
      auto* words = reinterpret_cast<uint32_t*>(values_of(panel, first + i));
      for (int lane = 0; lane < kLanes; ++lane) {
        scales[lane] = to_f16(groups[lane][i].scale);
        if (format == Format::offset4)
          scales[kScaleBytes / 2 + lane] = to_f16(groups[lane][i].offset);
      }
      for (int line = 0; line < lines; ++line) {
        for (int lane = 0; lane < kLanes; ++lane) *words++ = groups[lane][i].words[line];
      }
    }
  }
}

void Matrix::convert(const KernelSet& kernels, int panel, const Rows& rows) {
  // Floats of one kind are read where they lie. All else is decoded to f32 first.
  const bool in_place = std::ranges::all_of(rows, [&](const Row& row) {
    return row.part && row.part->holds_floats() && row.part->encoding == rows[0].part->encoding;
  });
  const std::byte *stored[kLanes], *decoded_rows[kLanes];
  float decoded[kLanes][kGroup] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    stored[lane] = in_place ? rows[lane].part->row_start(rows[lane].output, inputs) : nullptr;
    decoded_rows[lane] = reinterpret_cast<const std::byte*>(decoded[lane]);
  }
  for (int group = 0; group * kGroup < inputs; ++group) {
    alignas(64) WeightGroup weights;
    if (in_place && (group + 1) * kGroup <= inputs) {
      const auto stored_format = static_cast<Format>(rows[0].part->encoding);
      kernels.transpose_group(stored, stored_format, weights);
      for (const std::byte*& row : stored) {
        row += kGroup * size_of(stored_format);
        __builtin_prefetch(row + 128);
      }
    } else {
      for (int lane = 0; lane < kLanes && rows[lane].part; ++lane) {
        rows[lane].part->read_floats(rows[lane].output, inputs, group, 1, decoded[lane]);
      }
      kernels.transpose_group(decoded_rows, Format::f32, weights);
    }
    if (!is_float(format)) {
      kernels.quantize_group(weights, format, scales_of(panel, group), values_of(panel, group));
      continue;
    }
    std::byte* slab = slab_of(panel, group * kGroup);
    for (int i = 0; i < kGroup; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        write_float(slab, index_in_slab(format, lane, group * kGroup + i), format,
                    weights[i][lane]);
      }
    }
  }
}

void Matrix::copy_row(int output, float* to) const {
  const int panel = output / kLanes, lane = output % kLanes;
  for (int input = 0; is_float(format) && input < inputs; ++input) {
    to[input] = read_float(slab_of(panel, input), index_in_slab(format, lane, input), format);
  }
  for (int group = 0; !is_float(format) && group * kGroup < inputs; ++group) {
    const uint16_t* scale = scales_of(panel, group) + lane;
    PackedGroup packed{{}, from_f16(*scale), 0};
    if (format == Format::offset4) packed.offset = from_f16(scale[kScaleBytes / 2]);
    for (int line = 0; line < value_bits(format); ++line) {
      std::memcpy(&packed.words[line], values_of(panel, group) + line * kLineBytes + 4 * lane, 4);
    }
    float weights[kGroup];
    unpack_group(packed, format, weights);
    for (int i = 0, place = group * kGroup; i < kGroup && place < inputs; ++i, ++place) {
      to[input_order ? input_order[place] : place] = weights[i];
    }
  }
}

}  // namespace paddock
