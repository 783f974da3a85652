#include "weights/matrix.h"

#include <algorithm>
#include <cstring>

#include "math/number_formats.h"
#include "runtime/require.h"
#include "weights/word_layouts.h"

namespace paddock {
namespace {

// Rows of floats are copied this many at a time, so that what is written stays in the L1 cache.
constexpr int kInputsAtOnce = 512;
constexpr int kLineBytes = 4 * kLanes;

bool is_float(Format format) { return value_bits(format) >= 16; }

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

// From one lane of a group's values.
int read_level(const std::byte* values, int input, Format format) {
  const int line = format == Format::int8 ? input / 4 : input / 4 % 4;
  const int byte = std::to_integer<int>(values[line * kLineBytes + input % 4]);
  if (format == Format::int8) return byte - 128;
  const int nibble = byte >> input / 16 * 4 & 15;
  return format == Format::fp4 ? kFp4Levels[nibble] : nibble - 8;
}

// Where a float lies in its slab.
int index_in_slab(Format format, int lane, int input) {
  input %= kSlab;
  if (format != Format::bf16) return input * kLanes + lane;
  return input / 2 * 2 * kLanes + lane * 2 + input % 2;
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

Matrix::Matrix(Runtime& runtime, const std::vector<StoredMatrix>& parts, int inputs, Format format,
               bool gated, std::span<const float> biases, std::span<const int32_t> order)
    : Matrix(pack(runtime,
                  std::vector<MatrixSource>{{parts, inputs, format, gated, biases, order}})[0]) {}

Matrix::Matrix(Runtime& runtime, const MatrixSource& source)
    : format(choose_format(source.parts, source.format)),
      gated(source.gated),
      inputs(source.inputs),
      outputs(count_outputs(source.parts, inputs, gated)),
      slabs(round_up(inputs, kSlab) / kSlab),
      panels(round_up(outputs, kSlab) / kLanes * (gated ? 2 : 1)) {
  require(source.biases.empty() || std::ssize(source.biases) == outputs * (gated ? 2 : 1),
          "there must be one bias for each output");
  allocate_shards(runtime);
  if (!source.biases.empty()) {
    bias = runtime.teams[0].weights.allocate<float>(size_t{1} * panels * kLanes);
  }
  if (!source.order.empty()) keep_order(runtime, source.order);
}

void Matrix::allocate_shards(Runtime& runtime) {
  // A gated layer's unit makes a whole group of the next layer's inputs.
  const int unit = gated ? 2 * kGroup / kLanes : 1;
  // A panel of each stream reads fastest. But a narrow matrix, a router, would leave teams out.
  const int lot = panels / kStreams >= 4 * std::ssize(runtime.teams) ? kStreams : unit;
  const size_t panel_bytes = size_t{1} * slabs * slab_bytes(format);
  int first = 0;
  for (const int lots : runtime.deal_weights(panels / lot)) {
    Arena& arena = runtime.teams[shards.size()].weights;
    const int count = lots * lot;
    shards.push_back(
        {first, count, unit, panel_bytes, arena.allocate<std::byte>(count * panel_bytes)});
    first += count;
  }
}

std::vector<Matrix> Matrix::pack(Runtime& runtime, std::span<const MatrixSource> sources) {
  std::vector<Matrix> matrices;
  std::vector<int> chunks(runtime.teams.size());
  std::vector<std::vector<int>> ends(chunks.size());  // of each matrix's chunks, by team
  for (const MatrixSource& source : sources) {
    matrices.push_back(Matrix(runtime, source));
    for (size_t team = 0; team < chunks.size(); ++team) {
      ends[team].push_back(chunks[team] += matrices.back().shards[team].panels);
    }
  }
  runtime.pool.run_teams("pack", chunks, [&](int team, int chunk) {
    const int index = std::ranges::upper_bound(ends[team], chunk) - ends[team].begin();
    const Shard& shard = matrices[index].shards[team];
    const int own = chunk - (ends[team][index] - shard.panels);
    matrices[index].fill(runtime.kernels, sources[index], shard.first_panel + own,
                         shard.panel(own));
  });
  return matrices;
}

void Matrix::fill(const KernelSet& kernels, const MatrixSource& source, int index,
                  std::byte* panel) {
  const int first = (gated ? index / 2 : index) * kLanes, half = gated ? index % 2 : 0;
  const int lanes = std::min(kLanes, outputs - first);
  if (lanes <= 0) return;
  if (bias) std::copy_n(&source.biases[half * outputs + first], lanes, bias + index * kLanes);
  std::vector<PanelReader> readers;
  const StoredMatrix* part = &source.parts[half];
  for (int lane = 0, output = first; lane < lanes;) {
    while (output >= part->outputs) output -= (part++)->outputs;
    const int count = std::min(lanes - lane, part->outputs - output);
    readers.emplace_back(kernels, *part, inputs, output, lane, count);
    lane += count, output += count;
  }
  if (!fits_unchanged(source.parts, format)) return convert(kernels, panel, readers);
  for (PanelReader& reader : readers) copy(panel, reader);
}

void Matrix::keep_order(Runtime& runtime, std::span<const int32_t> order) {
  require(!is_float(format) && inputs % kGroup == 0, "only whole groups of integers have an order");
  check_order(order, inputs);
  int32_t* kept = runtime.teams[0].weights.allocate<int32_t>(inputs);
  std::ranges::copy(order, kept);
  input_order = kept;
}

std::byte* Matrix::slab_of(std::byte* panel, int input) const {
  return panel + size_t{1} * (input / kSlab) * slab_bytes(format);
}

uint16_t* Matrix::scales_of(std::byte* panel, int group) const {
  return reinterpret_cast<uint16_t*>(slab_of(panel, group * kGroup)) + group % 2 * kLanes;
}

std::byte* Matrix::values_of(std::byte* panel, int group) const {
  return slab_of(panel, group * kGroup) + header_bytes(format) +
         group % 2 * value_bits(format) * kLineBytes;
}

void Matrix::copy(std::byte* panel, PanelReader& reader) {
  for (int first = 0; is_float(format) && first < inputs; first += kInputsAtOnce) {
    reader.copy_floats(first, std::min(kInputsAtOnce, inputs - first), slab_of(panel, first));
  }
  for (int group = 0; !is_float(format) && group * kGroup < inputs; ++group) {
    reader.pack(group, format, scales_of(panel, group), values_of(panel, group));
  }
}

void Matrix::convert(const KernelSet& kernels, std::byte* panel, std::span<PanelReader> readers) {
  alignas(64) WeightGroup weights = {};
  for (int group = 0; group * kGroup < inputs; ++group) {
    for (PanelReader& reader : readers) reader.widen(group, weights);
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
  const int index = output / kLanes, lane = output % kLanes;
  const Shard& shard = *(std::ranges::upper_bound(shards, index, {}, &Shard::first_panel) - 1);
  std::byte* panel = shard.panel(index - shard.first_panel);
  for (int input = 0; is_float(format) && input < inputs; ++input) {
    to[input] = read_float(slab_of(panel, input), index_in_slab(format, lane, input), format);
  }
  for (int group = 0; !is_float(format) && group * kGroup < inputs; ++group) {
    const uint16_t* scales = scales_of(panel, group) + lane;
    const float scale = from_f16(*scales);
    const float offset = format == Format::offset4 ? from_f16(scales[kScaleBytes / 2]) : 0;
    const std::byte* values = values_of(panel, group) + 4 * lane;
    for (int i = 0, place = group * kGroup; i < kGroup && place < inputs; ++i, ++place) {
      to[input_order ? input_order[place] : place] = read_level(values, i, format) * scale + offset;
    }
  }
}

}  // namespace paddock
