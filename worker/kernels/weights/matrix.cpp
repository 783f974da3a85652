#include "weights/matrix.h"

#include <algorithm>
#include <cstring>

#include "math/number_formats.h"
#include "runtime/require.h"
#include "weights/word_layouts.h"

namespace paddock {
namespace {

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

// Where a float lies in its panel.
size_t index_of(Format format, int lane, size_t input) {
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

bool fits_unchanged(const MatrixSource& source) {
  return std::ranges::all_of(source.parts, [&](auto& part) { return part.fits(source.layout); });
}

Layout choose_layout(Runtime& runtime, const MatrixSource& source) {
  using enum Encoding;
  Layout layout = source.layout;
  const Encoding encoding = layout.encoding;
  require(encoding <= f32 || encoding == q8_0 || encoding == q4_k || encoding == q5_k ||
              encoding == int6 || fits_unchanged(source),
          "weights cannot be converted to this format");
  if (!source.parts.empty() && form_of(encoding).grid_entries) {
    const std::span grid = source.parts[0].grid;
    layout.grid = runtime.grids.emplace(grid.begin(), grid.end()).first->data();
  }
  return layout;
}

}  // namespace

Matrix::Matrix(Runtime& runtime, const std::vector<StoredMatrix>& parts, int inputs, Layout layout,
               bool gated, std::span<const float> biases, std::span<const int32_t> order)
    : Matrix(pack(runtime,
                  std::vector<MatrixSource>{{parts, inputs, layout, gated, biases, order}})[0]) {}

Matrix::Matrix(Runtime& runtime, const MatrixSource& source)
    : id(runtime.matrices++),
      layout(choose_layout(runtime, source)),
      gated(source.gated),
      inputs(source.inputs),
      outputs(count_outputs(source.parts, inputs, gated)),
      slabs(round_up(inputs, kSlab) / kSlab),
      panels(round_up(outputs, kSlab) / kLanes * (gated ? 2 : 1)),
      kernels_(&runtime.kernels.packing) {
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
  const size_t panel_bytes = bytes_of(layout, slabs);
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
    matrices[index].fill(sources[index], shard.first_panel + own, shard.panel(own));
  });
  return matrices;
}

void Matrix::fill(const MatrixSource& source, int index, std::byte* panel) const {
  const int first = (gated ? index / 2 : index) * kLanes, half = gated ? index % 2 : 0;
  const int lanes = std::min(kLanes, outputs - first);
  if (lanes <= 0) return;
  if (bias) std::copy_n(&source.biases[half * outputs + first], lanes, bias + index * kLanes);
  std::vector<PanelReader> readers;
  const StoredMatrix* part = &source.parts[half];
  for (int lane = 0, output = first; lane < lanes;) {
    while (output >= part->outputs) output -= (part++)->outputs;
    const int count = std::min(lanes - lane, part->outputs - output);
    readers.emplace_back(*kernels_, *part, inputs, output, lane, count);
    lane += count, output += count;
  }
  if (!fits_unchanged(source)) return convert(readers, panel);
  for (const PanelReader& reader : readers) {
    for (int input = 0; input < inputs; input += kBlock) reader.copy(input, block_of(panel, input));
  }
}

void Matrix::keep_order(Runtime& runtime, std::span<const int32_t> order) {
  require(layout.format >= Format::int8 && inputs % kGroup == 0,
          "only whole groups of integers have an order");
  check_order(order, inputs);
  int32_t* kept = runtime.teams[0].weights.allocate<int32_t>(inputs);
  std::ranges::copy(order, kept);
  input_order = kept;
}

std::byte* Matrix::block_of(std::byte* panel, int input) const {
  return panel + bytes_of(layout, input / kSlab);
}

void Matrix::convert(std::span<const PanelReader> readers, std::byte* panel) const {
  FloatBlock floats;
  for (int first = 0; first < inputs; first += kBlock) {
    const int count = std::min<int>(kBlock, round_up(inputs - first, kGroup));
    if (first == 0 || count < kBlock) floats = {};
    for (const PanelReader& reader : readers) reader.widen(first, floats);
    if (has_headers(layout.format)) {
      kernels_->quantize(floats, layout, count / kGroup, block_of(panel, first));
      continue;
    }
    for (int i = 0; i < count; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        write_float(panel, index_of(layout.format, lane, first + i), layout.format,
                    floats.weights[i][lane]);
      }
    }
  }
}

void Matrix::copy_row(int output, float* to) const {
  const int index = output / kLanes, lane = output % kLanes;
  const Shard& shard = *(std::ranges::upper_bound(shards, index, {}, &Shard::first_panel) - 1);
  std::byte* panel = shard.panel(index - shard.first_panel);
  const Format format = layout.format;
  for (int input = 0; !has_headers(format) && input < inputs; ++input) {
    to[input] = read_float(panel, index_of(format, lane, input), format);
  }
  for (int first = 0; has_headers(format) && first < inputs; first += kBlock) {
    const int count = std::min(kBlock, inputs - first);
    FloatBlock floats;
    kernels_->widen(layout, block_of(panel, first), round_up(count, kGroup) / kGroup, floats);
    for (int i = 0; i < count; ++i) {
      to[input_order ? input_order[first + i] : first + i] = floats.weights[i][lane];
    }
  }
}

}  // namespace paddock
