// Cuts one team's part of a layer into an equal share for each of its threads.
#pragma once

#include "weights/matrix.h"

namespace paddock {

// Rows [first, end) and the weights that they go through.
struct WeightedRows {
  const Matrix* weights;
  int first, end;
  int group = 0;  // if the rows have the inputs and outputs of several such matrices side by side
};

// Some rows, times some panels of the team's shard.
struct Piece {
  WeightedRows rows;
  int first_panel, end_panel;
};

// The work lies in a line: matrix by matrix, then by columns of panels, then by tiles of rows. So a
// thread keeps its panels for all their rows, and only the column at either end of its share is
// read by another thread too. Chunks are found from their number, so no list of them is made.
class Cuts {
 public:
  void plan(const LinearKernel& kernel, std::span<const WeightedRows> shares, int team,
            int threads);
  int chunks() const { return threads_ * chunks_each_; }

  template <class Visit>
  void for_each_piece(int chunk, const Visit& visit) const {
    const auto [first, end] = units_of(chunk);
    for (int64_t unit = first; unit < end;) visit(next_piece(unit, end));
  }

 private:
  // A unit is one column, or where rows are cut too, one tile of it.
  struct Run {
    WeightedRows rows;
    int panels, width;  // of the shard, and of a column
    int slices;         // units in a column
    int block;          // units that a chunk keeps together, but at the end of a thread's share
    int64_t first_unit, units;
    double first_cost, units_per_cost;
  };

  int64_t unit_at(double cost, bool by_blocks) const;
  std::pair<int64_t, int64_t> units_of(int chunk) const;
  Piece next_piece(int64_t& unit, int64_t end) const;

  std::vector<Run> runs_;
  int tile_rows_ = 1, threads_ = 1, chunks_each_ = 0;
  double thread_cost_ = 0;
};

}  // namespace paddock
