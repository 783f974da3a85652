// Applies each row's own adapter to a linear layer. The products with `down` are a job before the
// layer's. Those with `up` are made within it, a few columns at a time, so they are never stored.
#pragma once

#include "runners/row_steps.h"
#include "weights/adapter.h"

namespace paddock {

class AdapterRunner {
 public:
  explicit AdapterRunner(Runtime& runtime) : runtime_(runtime) {}

  // Before each run: one for each row, which may be null, or none at all.
  void start(std::span<const Adapter* const> by_row);
  // Returns whether any adapter changes this layer. `before` must have started.
  bool shrink(const Buffer& input, const Matrix& weights, Prologue& before);
  // What the last shrunk layer's sums gain, in rows of so many panels. It is valid until this
  // thread's next call, and null if they gain nothing.
  const float* expand(int team, int first_row, int end_row, int first_panel, int panels) const;

 private:
  struct Group {
    const Adapter* adapter;
    std::vector<int> rows;
  };
  struct Use {
    const Group* group;
    const LowRankPair* pair;
    size_t lows;
  };
  struct Chunk {
    int use, first, rank;  // `first` is among the group's rows
  };

  Runtime& runtime_;
  std::vector<Group> groups_;
  std::vector<Use> uses_;
  std::vector<Chunk> chunks_;
  Scratch<float> scratch_;
  float* lows_ = nullptr;
};

}  // namespace paddock
