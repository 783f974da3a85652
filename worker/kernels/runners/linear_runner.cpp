#include "runners/linear_runner.h"

namespace paddock {
namespace {

// The inputs that one pass over the weights serves should stay in the L2 cache...
constexpr size_t kInputBlockBytes = 256 << 10;
// ...but with fewer rows than this, a pass would wait for memory.
constexpr int kMinRowsPerBlock = 48;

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

const LinearKernel& LinearRunner::kernel_for(const Matrix& weights) const {
  return runtime_.kernels.linear[static_cast<int>(weights.format)];
}

void LinearRunner::reserve(const Matrix& weights, int max_rows) {
  const LinearKernel& kernel = kernel_for(weights);
  const size_t bytes = (max_rows + kMaxTileRows) * prepared_stride(kernel, weights.slabs);
  if (kernel.prepare) reserved_ = std::max(reserved_, bytes);
}

// Work is split over rows and outputs, never over inputs, so the thread count changes no sum.
void LinearRunner::run(const LinearOperands& operands, std::span<const WeightedRows> shares) {
  const Matrix& weights = *shares[0].weights;
  const LinearKernel& kernel = kernel_for(weights);
  LinearTask task{};
  task.input = reinterpret_cast<const std::byte*>(operands.input.data);
  task.input_stride = operands.input.stride * sizeof(float);
  task.panel_stride = weights.slab_of(1, 0) - weights.slab_of(0, 0);
  task.slabs = weights.slabs;
  task.gated = weights.gated;
  task.activation = operands.activation;
  task.residual = operands.residual;
  task.output = operands.output.data;
  task.output_stride = operands.output.stride;
  if (kernel.prepare) {
    if (prepared_.size() < reserved_) {
      prepared_ = {runtime_.scratch.allocate<std::byte>(reserved_), reserved_};
    }
    task.input = prepared_.data();
    task.input_stride = prepared_stride(kernel, weights.slabs);
    for_each_row(runtime_.pool, shares.back().end, [&](int row) {
      const Matrix& own = *std::ranges::upper_bound(shares, row, {}, &WeightedRows::end)->weights;
      const float* input = operands.input.row(row);
      kernel.prepare(own.input_order ? reordered(input, own) : input,
                     &prepared_[row * task.input_stride], 2 * weights.slabs);
    });
  }

  const int block_rows = std::max<int>(kInputBlockBytes / task.input_stride, kMinRowsPerBlock);
  passes_.clear();
  int chunks = 0;
  for (const auto& [matrix, first, end] : shares) {
    const int tiles = divide_up(end - first, kernel.tile_rows);
    const int blocks = divide_up(tiles, divide_up(block_rows, kernel.tile_rows));
    // One tile waits for memory, and wants all the streams. More want fine chunks, for balance.
    task.panels = tiles == 1 ? kStreams : kernel.min_panels;
    task.bias = matrix->bias;
    for (int block = 0; block < blocks; ++block, chunks += weights.panels / task.panels) {
      task.first_row = first + tiles * block / blocks * kernel.tile_rows;
      task.end_row = std::min(end, first + tiles * (block + 1) / blocks * kernel.tile_rows);
      passes_.push_back({matrix, task, chunks});
    }
  }
  runtime_.pool.run(chunks, [&](int chunk) {
    const Pass& pass = *(std::ranges::upper_bound(passes_, chunk, {}, &Pass::first_chunk) - 1);
    LinearTask part = pass.task;
    part.first_panel = (chunk - pass.first_chunk) * part.panels;
    part.weights = pass.weights->slab_of(part.first_panel, 0);
    part.tiles_in_all = divide_up(part.end_row - part.first_row, kernel.tile_rows);
    if (part.tiles_in_all > 1) part.next = part.weights + part.slabs * slab_bytes(weights.format);
    kernel.multiply(part);
  });
}

}  // namespace paddock
