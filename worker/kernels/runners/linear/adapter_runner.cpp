#include "runners/linear/adapter_runner.h"

namespace paddock {
namespace {

// So many rows of the input stay in the cache while all their ranks go by.
constexpr int kRowsInAChunk = 12;

}  // namespace

void AdapterRunner::start(std::span<const Adapter* const> by_row) {
  groups_.clear();
  for (int row = 0; row < std::ssize(by_row); ++row) {
    if (!by_row[row]) continue;
    auto group = std::ranges::find(groups_, by_row[row], &Group::adapter);
    if (group == groups_.end()) group = groups_.insert(group, {by_row[row], {}});
    group->rows.push_back(row);
  }
}

bool AdapterRunner::shrink(const Buffer& input, const Matrix& weights, Prologue& before) {
  if (groups_.empty()) return false;
  uses_.clear();
  chunks_.clear();
  size_t lows = 0;
  for (const Group& group : groups_) {
    const int first_use = uses_.size();
    for (const LowRankPair& pair : group.adapter->pairs(weights)) {
      uses_.push_back({&group, &pair, lows});
      lows += round_up(group.rows.size() * pair.rank, kLanes);
    }
    for (int first = 0; first < std::ssize(group.rows); first += kRowsInAChunk) {
      for (int use = first_use; use < std::ssize(uses_); ++use) {
        for (int rank = 0; rank < uses_[use].pair->rank; rank += kRankGroup) {
          chunks_.push_back({use, first, rank});
        }
      }
    }
  }
  if (uses_.empty()) return false;
  lows_ = scratch_.take(lows);
  const int vectors = divide_up(weights.inputs, kLanes);
  const auto down = [&](size_t index) {
    const auto [use, _, rank] = chunks_[std::min(index, chunks_.size() - 1)];
    const size_t vector_bytes = kLanes * uses_[use].group->adapter->kernel.weight_bytes;
    return uses_[use].pair->down + vector_bytes * rank * vectors;
  };
  const auto body = [&](int index) {
    const auto [use, first, rank] = chunks_[index];
    const auto& [group, pair, start] = uses_[use];
    const AdapterKernel& kernel = group->adapter->kernel;
    const int* rows = &group->rows[first];
    const int count = std::min<int>(kRowsInAChunk, group->rows.size() - first);
    for (int i = 0; i < count; ++i) before.need(rows[i], rows[i] + 1, 0, 0);
    kernel.shrink({down(index), down(index + 1), vectors, pair->factor, input.data, input.stride,
                   rows, count, lows_ + start + size_t{1} * first * pair->rank + rank,
                   size_t(pair->rank)});
  };
  runtime_.pool.run(chunks_.size(), body, "adapters");
  return true;
}

const float* AdapterRunner::expand(int team, int first_row, int end_row, int first_panel,
                                   int panels) const {
  thread_local Scratch<float> scratch;
  const size_t stride = panels * kLanes, size = (end_row - first_row) * stride;
  float* deltas = nullptr;
  // Each product waits for the next to be known, so that it can fetch that one's weights.
  const AdapterKernel* kernel = nullptr;
  ExpandTask waiting{};
  for (const auto& [group, pair, start] : uses_) {
    const auto& [own_first, own_end, data] = pair->up[team];
    const int step = pair->panel_step;
    const int skipped = divide_up(std::max(0, first_panel - own_first), step);
    const int from = own_first + skipped * step, to = std::min(own_end, first_panel + panels);
    if (from >= to) continue;
    const auto first = std::ranges::lower_bound(group->rows, first_row);
    const int count = std::lower_bound(first, group->rows.end(), end_row) - first;
    if (!count) continue;
    const std::byte* weights =
        data + size_t{1} * skipped * pair->rank * kLanes * group->adapter->kernel.weight_bytes;
    if (kernel) {
      waiting.next = weights;
      kernel->expand(waiting);
    } else {
      // Adding -0 changes no bit of the other rows; +0 would change a -0.
      std::fill_n(deltas = scratch.take(size), size, -0.0f);
    }
    kernel = &group->adapter->kernel;
    const float* lows = lows_ + start + (first - group->rows.begin()) * size_t(pair->rank);
    waiting = {weights,
               weights,
               divide_up(to - from, step),
               pair->rank,
               lows,
               &*first,
               count,
               first_row,
               deltas + (from - first_panel) * kLanes,
               stride,
               size_t{1} * step * kLanes};
  }
  if (kernel) kernel->expand(waiting);
  return deltas;
}

}  // namespace paddock
