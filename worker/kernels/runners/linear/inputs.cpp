#include "runners/linear/inputs.h"

#include <cstring>
#include <utility>

namespace paddock {
namespace {

// With more rows, threads read the input again and again, so each team gets a copy in its own
// memory. Fewer cross between nodes only once either way.
constexpr int kMostSharedRows = 16;

// An odd number of cache lines, so that a tile's rows do not compete for the same sets.
size_t prepared_stride(const LinearKernel& kernel, int slabs) {
  return round_up(static_cast<size_t>(slabs) * kernel.input_slab_bytes, 64) | 64;
}

// Valid until this thread's next call.
const float* reordered(const float* input, const Matrix& weights) {
  thread_local std::vector<float> row;
  row.assign(weights.slabs * kSlab, 0.0f);
  for (int i = 0; i < weights.inputs; ++i) row[i] = input[weights.input_order[i]];
  return row.data();
}

}  // namespace

LayerInput::LayerInput(const LinearKernel& kernel, const Buffer& source, int max_rows)
    : kernel(kernel),
      source_(source),
      stride_(prepared_stride(kernel, source.stride / kSlab)),
      bytes_(is_prepared() ? (max_rows + kMaxTileRows) * stride_ : 0) {}

void LayerInput::write(int row, int first, int end, const Matrix& weights, int place) const {
  const float* values =
      weights.input_order ? reordered(source_.row(row), weights) : source_.row(row);
  const size_t group_bytes = kernel.input_slab_bytes / (kSlab / kGroup);
  const size_t at = place * stride_ + first / kGroup * group_bytes;
  const int groups = (end - first) / kGroup;
  if (end - first < source_.width) {  // an epilogue's, which goes on down the rows
    for (const size_t line : {size_t{0}, groups * group_bytes - 1}) {
      __builtin_prefetch(copies_[0] + at + kRowsAhead * stride_ + line, 1);
    }
  }
  kernel.prepare(values + first, copies_[0] + at, groups);
  for (int copy = 1; copy < copies_in_use_; ++copy) {
    std::memcpy(copies_[copy] + at, copies_[0] + at, groups * group_bytes);
  }
}

RowStep LayerInput::step(const Matrix& weights) const {
  return {[this, weights](int row, int first, int end) { write(row, first, end, weights, row); },
          source_, nullptr, weights.input_order ? 0 : kGroup};
}

InputRows LayerInput::rows(int team) const {
  if (is_prepared()) return {copies_[team < copies_in_use_ ? team : 0], stride_};
  return {reinterpret_cast<const std::byte*>(source_.data), source_.stride * sizeof(float)};
}

const LayerInput& LayerInputs::add(const Buffer& source, const Matrix& weights, int max_rows) {
  is_allocated_ = false;
  const LinearKernel& kernel =
      runtime_.kernels.linear.by_format[static_cast<int>(weights.layout.format)];
  return inputs_.emplace_back(kernel, source, max_rows);
}

void LayerInputs::allocate() {
  size_t bytes = 0, last = 0;
  for (LayerInput& input : inputs_) {
    bytes = std::max(bytes, std::exchange(last, input.bytes_) + input.bytes_);
    input.copies_.clear();
  }
  for (TeamMemory& team : runtime_.teams) {
    std::byte* memory = team.scratch.allocate<std::byte>(bytes);
    bool is_at_end = false;
    for (LayerInput& input : inputs_) {
      input.copies_.push_back(is_at_end ? memory + bytes - input.bytes_ : memory);
      is_at_end = !is_at_end;
    }
  }
  is_allocated_ = true;
}

void LayerInputs::start(int rows) {
  if (!is_allocated_) allocate();
  const int copies = rows > kMostSharedRows ? runtime_.teams.size() : 1;
  for (LayerInput& input : inputs_) {
    if (input.copies_in_use_ != copies)
      input.copies_in_use_ = copies;  // or all would miss the line
  }
}

}  // namespace paddock
