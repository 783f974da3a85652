#include "runners/linear/cuts.h"

#include <cmath>

#include "runtime/buffer.h"

namespace paddock {
namespace {

// On a busy server, reading a panel takes about as long as multiplying so many rows by it. A
// kernel's tiles are as tall as it is fast.
int rows_for_a_read(const LinearKernel& kernel, const Layout& layout) {
  const int bits = bytes_of(layout, kBlockSlabs) / (kBlockGroups * kLineBytes);
  return kernel.tile_rows * bits / 4;
}

}  // namespace

void Cuts::plan(const LinearKernel& kernel, std::span<const WeightedRows> shares, int team,
                int threads) {
  runs_.clear();
  tile_rows_ = kernel.tile_rows;
  threads_ = threads;
  int64_t all_panels = 0, all_tiles = 0, units = 0, blocks = 0;
  for (const auto& [weights, first, end, group] : shares) {
    all_panels += weights->shards[team].panels;
    all_tiles += int64_t{weights->shards[team].panels} * divide_up(end - first, tile_rows_);
  }
  double cost = 0;
  for (const WeightedRows& share : shares) {
    const int panels = share.weights->shards[team].panels, rows = share.end - share.first;
    if (!panels) continue;
    const int narrowest = share.weights->shards[team].unit;
    const int read = rows_for_a_read(kernel, share.weights->layout);
    // With few rows, a second read of a column would cost more than an uneven share does.
    const bool cuts_rows = rows > 2 * read || all_panels < narrowest * threads;
    const bool is_wide = cuts_rows && all_tiles >= 8 * kStreams * threads;
    const int width = is_wide ? kStreams : narrowest;
    const int slices = cuts_rows ? divide_up(rows, tile_rows_) : 1;
    const int block = kStreams / width * slices;
    const int64_t own = int64_t{divide_up(panels, width)} * slices;
    const double own_cost = 1.0 * panels * (rows + read);
    runs_.push_back({share, panels, width, slices, block, units, own, cost, own / own_cost});
    units += own;
    cost += own_cost;
    blocks += divide_up(panels, kStreams);
  }
  chunks_each_ = std::ceil(std::sqrt(1.0 * blocks / threads));
  thread_cost_ = cost / threads;
}

int64_t Cuts::unit_at(double cost, bool by_blocks) const {
  const Run& run = *(std::ranges::upper_bound(runs_, cost, {}, &Run::first_cost) - 1);
  const int step = by_blocks ? run.block : 1;
  const double exact = (cost - run.first_cost) * run.units_per_cost;
  return run.first_unit + std::min(run.units, static_cast<int64_t>(exact / step + 0.5) * step);
}

// A share's chunks shrink toward its end, to about one block. So its own thread makes few claims,
// and what is left for others to even out is fine.
std::pair<int64_t, int64_t> Cuts::units_of(int chunk) const {
  const int thread = chunk / chunks_each_, own = chunk % chunks_each_;
  const int64_t first = unit_at(thread * thread_cost_, false);
  const int64_t end = unit_at((thread + 1) * thread_cost_, false);
  const auto edge = [&](int at) {
    if (at == 0 || at == chunks_each_) return at == 0 ? first : end;
    const double left = 1 - 1.0 * at / chunks_each_;
    return std::clamp(unit_at((thread + 1 - left * left) * thread_cost_, true), first, end);
  };
  return {edge(own), edge(own + 1)};
}

// Part of a column, or as many whole ones as there are.
Piece Cuts::next_piece(int64_t& unit, int64_t end) const {
  const Run& run = *(std::ranges::upper_bound(runs_, unit, {}, &Run::first_unit) - 1);
  const int64_t own = unit - run.first_unit, left = std::min(run.units - own, end - unit);
  const int column = own / run.slices, slice = own % run.slices;
  const int columns = slice ? 0 : left / run.slices;
  WeightedRows rows = run.rows;
  if (columns) {
    unit += int64_t{columns} * run.slices;
  } else {
    const int slices = std::min<int64_t>(left, run.slices - slice);
    rows.first += slice * tile_rows_;
    rows.end = std::min(rows.end, rows.first + slices * tile_rows_);
    unit += slices;
  }
  return {rows, column * run.width,
          std::min(run.panels, (column + std::max(1, columns)) * run.width)};
}

}  // namespace paddock
