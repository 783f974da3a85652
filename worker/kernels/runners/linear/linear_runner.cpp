#include "runners/linear/linear_runner.h"

#include <cstring>

namespace paddock {
namespace {

// A band of weights and a band of the input share the L2 cache.
const size_t kBandBytes = kL2Bytes / 2;
const bool kFetchesToL1 = prefers_fetching_to_l1();
// So many panels share each read of the input.
constexpr int kBandPanels = 2 * kStreams;
// This bounds the sums that a thread carries, to 1 MB.
constexpr int kMostTiledRows = 2048;
// In a small layer, handing activations from core to core costs more than reading the weights
// again. So a few threads each take a share of the rows.
constexpr int kMostRowShares = 4, kFewestSharedRows = 48;
// Deltas for so many rows of one column fit the L1 cache.
constexpr int kRowsOfDeltas = 128;

// Work is cut over rows and outputs, and the sums of a band of inputs go on in the next, so no cut
// changes a bit.
class PieceRunner {
 public:
  PieceRunner(const LinearOperands& operands, const BlockReader& reader, const Matrix& weights,
              int team, Epilogue& after)
      : operands_(operands),
        kernel_(operands.input->kernel),
        weights_(weights),
        shard_(weights.shards[team]),
        team_(team),
        input_(operands.input->rows(team)),
        after_(after) {
    task_.layout = &weights.layout;
    task_.reader = &reader;
    task_.fetches_to_l1 = kFetchesToL1;
    task_.panel_stride = shard_.panel_stride();
    task_.gated = weights.gated;
    task_.activation = operands.activation;
    task_.is_up = operands.is_up;
    task_.bias = weights.bias;
    task_.output_stride = operands.output.stride;
  }

  void run(const Piece& piece) {
    const auto [_, first_row, end_row, group] = piece.rows;
    end_panel_ = piece.end_panel;
    input_.data += size_t{1} * group * weights_.slabs * kernel_.input_slab_bytes;
    first_column_ = group * round_up(weights_.outputs, kSlab);
    const bool is_one_tile = end_row - first_row <= kernel_.tile_rows;
    const bool is_cached =
        is_one_tile ||
        size_t{1} * (end_row - first_row) * weights_.slabs * kernel_.input_slab_bytes <= kBandBytes;
    // An expert's rows lie apart.
    gathers_bands_ = operands_.input_rows && !is_cached;
    if (operands_.input_rows && is_cached) gather(first_row, end_row, 0, weights_.slabs);
    if (is_one_tile) return stream(piece);
    const int most = round_up(kMostTiledRows, kernel_.tile_rows);
    // An input that stays in the cache needs no wide band, whose first read nothing would hide.
    const int width = is_cached ? kStreams : kBandPanels;
    for (int panel = piece.first_panel, end; panel < piece.end_panel; panel = end) {
      end = std::min(piece.end_panel, panel / kStreams * kStreams + width);
      for (int row = first_row; row < end_row; row += most) {
        run_bands(panel, end, row, std::min(end_row, row + most));
      }
    }
  }

 private:
  // Calls visit(panel, count) for runs that lie in different streams.
  template <class Visit>
  static void for_each_column(int first, int end, const Visit& visit) {
    for (int count; first < end; first += count) {
      visit(first, count = std::min(end - first, kStreams - first % kStreams));
    }
  }

  // One tile reads each weight once, straight from memory.
  void stream(const Piece& piece) {
    take_rows(piece.rows.first, piece.rows.end, 0, weights_.slabs);
    for_each_column(piece.first_panel, piece.end_panel,
                    [&](int panel, int count) { multiply(panel, count, 0); });
    finish(piece.rows.first, piece.rows.end, piece.first_panel, piece.end_panel);
  }

  // Each band of the weights stays in the L2 cache while all the rows go by.
  void run_bands(int first_panel, int end_panel, int first_row, int end_row) {
    thread_local Scratch<float> carried;
    const int slabs = weights_.slabs, tile_rows = kernel_.tile_rows;
    const int tiles = divide_up(end_row - first_row, tile_rows);
    const int blocks = divide_up(slabs, kBlockSlabs);
    const int bands = std::min<size_t>(
        blocks, (shard_.panel_bytes * (end_panel - first_panel) - 1) / kBandBytes + 1);
    const size_t tile_bytes =
        size_t{1} * divide_up(slabs, bands) * kernel_.input_slab_bytes * tile_rows;
    const int row_lots = divide_up(tiles, std::max<int>(1, kBandBytes / tile_bytes));
    const size_t column_sums = size_t{1} * tiles * tile_rows * kSlab;
    float* sums = bands > 1 ? carried.take(kBandPanels / kStreams * column_sums) : nullptr;
    task_.tiles_in_all = tiles;

    for (int band = 0; band < bands; ++band) {
      const int slab = blocks * band / bands * kBlockSlabs;
      const int end_slab = std::min(slabs, blocks * (band + 1) / bands * kBlockSlabs);
      task_.is_first = band == 0;
      task_.is_last = band == bands - 1;
      for (int row_lot = 0; row_lot < row_lots; ++row_lot) {
        const int tile = task_.tiles_before = tiles * row_lot / row_lots;
        const int row = first_row + tile * tile_rows;
        const int end = std::min(end_row, first_row + tiles * (row_lot + 1) / row_lots * tile_rows);
        take_rows(row, end, slab, end_slab);
        for_each_column(first_panel, end_panel, [&](int panel, int count) {
          const int column = panel / kStreams - first_panel / kStreams;
          if (sums) task_.carried = sums + column * column_sums + tile * tile_rows * kSlab;
          const int later = panel + round_up(end_panel - first_panel, kStreams);
          task_.next = !task_.is_last ? shard_.panel(panel) + bytes_of(weights_.layout, end_slab)
                                      : shard_.panel(later < shard_.panels ? later : panel);
          multiply(panel, count, slab);
        });
        if (task_.is_last) finish(row, end, first_panel, end_panel);
      }
    }
    task_.carried = nullptr;
  }

  void take_rows(int first, int end, int slab, int end_slab) {
    task_.slabs = end_slab - slab;
    task_.end_row = end - first;
    task_row_ = first;
    task_.output = operands_.output.row(first) + first_column_;
    if (operands_.residual) task_.residual = operands_.residual + first * task_.output_stride;
    if (gathers_bands_) gather(first, end, slab, end_slab);
    task_.input_stride = input_.stride;
    task_.input = input_.data + (first - first_row_) * input_.stride +
                  (slab - first_slab_) * kernel_.input_slab_bytes;
  }

  void gather(int first, int end, int slab, int end_slab) {
    thread_local Scratch<std::byte> scratch;
    const InputRows all = operands_.input->rows(team_);
    const auto source = [&](int row) {
      return all.data + operands_.input_rows[row] * all.stride + slab * kernel_.input_slab_bytes;
    };
    first_row_ = first;
    first_slab_ = slab;
    input_ = {source(first), all.stride};
    if (source(end - 1) == source(first) + (end - 1 - first) * all.stride) return;  // they ascend
    const size_t bytes = size_t{1} * (end_slab - slab) * kernel_.input_slab_bytes;
    const size_t stride = round_up(bytes, 64) | 64;
    std::byte* gathered = scratch.take((end - first + kMaxTileRows) * stride);
    for (int row = first; row < end; ++row) {
      std::memcpy(gathered + (row - first) * stride, source(row), bytes);
    }
    input_ = {gathered, stride};
  }

  void multiply(int panel, int count, int slab) {
    task_.first_panel = shard_.first_panel + panel;
    task_.panels = count;
    task_.weights = shard_.panel(panel) + bytes_of(weights_.layout, slab);
    if (operands_.adapters && task_.is_last) find_deltas(panel, count);
    kernel_.multiply(task_);
    if (traced_) {
      traced_->products += uint64_t{1} * task_.end_row * count * kLanes * task_.slabs * kSlab;
      for (int i = 0; i < count; ++i) {
        traced_->read(false, task_.weights + i * task_.panel_stride,
                      bytes_of(weights_.layout, task_.slabs));
      }
    }
  }

  // With few rows they are made for many columns at once, so that the adapters' weights stream.
  void find_deltas(int panel, int count) {
    const std::pair rows{task_row_, task_row_ + task_.end_row};
    if (rows != delta_rows_ || panel < delta_first_ || panel + count > delta_end_) {
      const int columns = std::max(1, kRowsOfDeltas / task_.end_row);
      delta_rows_ = rows;
      delta_first_ = panel;
      delta_end_ = std::min(end_panel_, panel / kStreams * kStreams + columns * kStreams);
      deltas_ = operands_.adapters->expand(team_, rows.first, rows.second, task_.first_panel,
                                           delta_end_ - panel);
      task_.delta_stride = (delta_end_ - panel) * kLanes;
    }
    task_.deltas = deltas_ ? deltas_ + (panel - delta_first_) * kLanes : nullptr;
  }

  void finish(int first_row, int end_row, int first_panel, int end_panel) {
    const int each = weights_.gated ? kLanes / 2 : kLanes;
    after_.finish(first_row, end_row, kernel_.tile_rows, (shard_.first_panel + first_panel) * each,
                  (shard_.first_panel + end_panel) * each);
  }

  const LinearOperands& operands_;
  const LinearKernel& kernel_;
  const Matrix& weights_;
  const Shard& shard_;
  const int team_;
  InputRows input_;
  int first_row_ = 0, first_slab_ = 0;   // that it has
  int task_row_ = 0, first_column_ = 0;  // of the output
  bool gathers_bands_ = false;
  int end_panel_ = 0, delta_first_ = 0, delta_end_ = 0;
  std::pair<int, int> delta_rows_;
  const float* deltas_ = nullptr;
  Epilogue& after_;
  TracedWork* const traced_ = Trace::current();
  LinearTask task_{};
};

}  // namespace

void LinearRunner::run(const LinearOperands& operands, const Matrix& weights, int rows,
                       Prologue& before, Epilogue& after) {
  const int threads = runtime_.pool.threads(), tile_rows = operands.input->kernel.tile_rows;
  const size_t activations = sizeof(float) * rows * (weights.inputs + weights.outputs);
  const bool keeps_rows = runtime_.pool.teams() == 1 && threads <= kMostRowShares &&
                          rows >= threads * kFewestSharedRows &&
                          2 * activations >= weights.panels * weights.shards[0].panel_bytes;
  const int sharing = keeps_rows ? threads : 1, tiles = divide_up(rows, tile_rows);
  WeightedRows shares[kMostRowShares];
  for (int share = 0; share < sharing; ++share) {
    shares[share] = {&weights, tiles * share / sharing * tile_rows,
                     std::min(rows, tiles * (share + 1) / sharing * tile_rows)};
  }
  run("linear", operands, std::span(shares, sharing), before, after);
}

void LinearRunner::run(const char* name, const LinearOperands& operands,
                       std::span<const WeightedRows> shares, Prologue& before, Epilogue& after) {
  ThreadPool& pool = runtime_.pool;
  cuts_.resize(pool.teams());
  chunks_.clear();
  for (int team = 0; team < pool.teams(); ++team) {
    cuts_[team].plan(operands.input->kernel, shares, team, pool.threads(team));
    chunks_.push_back(cuts_[team].chunks());
  }
  pool.run_teams(name, chunks_, [&](int team, int chunk) {
    cuts_[team].for_each_piece(chunk, [&](const Piece& piece) {
      before.need(piece.rows.first, piece.rows.end, team,
                  (team + 1.0 * chunk / chunks_[team]) / pool.teams());
      PieceRunner(operands, runtime_.kernels.reader, *piece.rows.weights, team, after).run(piece);
    });
  });
}

}  // namespace paddock
