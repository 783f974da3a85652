#include "weights/adapter.h"

#include <algorithm>
#include <cmath>

#include "runtime/buffer.h"

namespace paddock {
namespace {

// A power of two that brings the largest to near the top of f16's range, so that small ones keep
// their bits too.
float gain_for(std::span<const float> values) {
  float largest = 0;
  for (float value : values) largest = std::max(largest, std::abs(value));
  require(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
          "an adapter's weights are not finite");
  return largest ? std::ldexp(1.0f, std::min(40, 14 - std::ilogb(largest))) : 1;
}

// One panel of `up`, whose lanes are its outputs from `first` on. Those may be out of its range.
void fill_panel(const AdapterKernel& kernel, std::span<const float> up, int rank, int first,
                float gain, std::byte* to) {
  const int outputs = up.size() / rank;
  for (int r = 0; r < rank; ++r) {
    float lanes[kLanes] = {};
    for (int output = std::max(0, first); output < std::min(outputs, first + kLanes); ++output) {
      lanes[output - first] = up[size_t{1} * output * rank + r] * gain;
    }
    kernel.narrow(lanes, kLanes, to + r * kLanes * kernel.weight_bytes);
  }
}

}  // namespace

Adapter::Adapter(Runtime& runtime, bool is_f32)
    : kernel(is_f32 ? runtime.kernels.f32_adapters : runtime.kernels.f16_adapters),
      runtime_(runtime),
      arenas_(runtime.teams.size()) {}

// Any team may read these, so they are spread over all the nodes.
Arena& Adapter::next_arena() { return arenas_[turn_++ % arenas_.size()]; }

void Adapter::add(const Matrix& matrix, int first_output, int rank, std::span<const float> down,
                  std::span<const float> up, float scale) {
  require(rank > 0 && down.size() == size_t{1} * rank * matrix.inputs && up.size() % rank == 0,
          "an adapter's weights do not fit the matrix");
  const int step = matrix.gated ? 2 : 1, side = matrix.gated && first_output >= matrix.outputs;
  const int first = first_output - side * matrix.outputs;
  const int64_t end = first + static_cast<int64_t>(up.size() / rank);
  require(0 <= first && first < end && end <= matrix.outputs, "an adapter's outputs do not fit");
  const float down_gain = gain_for(down), up_gain = gain_for(up);
  LowRankPair pair{
      static_cast<int>(round_up(rank, kRankGroup)), scale / down_gain / up_gain, nullptr, step, {}};
  const int vectors = divide_up(matrix.inputs, kLanes);
  const size_t vector_bytes = kLanes * kernel.weight_bytes;
  const int down_team = turn_ % arenas_.size();
  pair.down = next_arena().allocate<std::byte>(size_t{1} * pair.rank * vectors * vector_bytes);
  for (const Shard& shard : matrix.shards) {
    // A gated matrix's shards have whole pairs of panels.
    const int from = std::max(first / kLanes, shard.first_panel / step);
    const int to = std::min(divide_up(end, kLanes), (shard.first_panel + shard.panels) / step);
    const size_t bytes = std::max(0, to - from) * vector_bytes * pair.rank;
    pair.up.push_back({from * step + side, std::max(from, to) * step + side,
                       arenas_[pair.up.size()].allocate<std::byte>(bytes)});
  }
  // Each team is the first to touch its own memory.
  const std::vector<int> chunks(arenas_.size(), 2);
  runtime_.pool.run_teams("pack", chunks, [&](int team, int is_down) {
    const LowRankPair::Panels& own = pair.up[team];
    for (int panel = own.first; !is_down && panel < own.end; panel += step) {
      fill_panel(kernel, up, rank, panel / step * kLanes - first, up_gain,
                 own.data + (panel - own.first) / step * vector_bytes * pair.rank);
    }
    for (int r = 0; is_down && team == down_team && r < rank; ++r) {
      const float* row = &down[size_t{1} * r * matrix.inputs];
      for (int v = 0; v < vectors; ++v) {
        float lanes[kLanes] = {};
        for (int i = 0; i < std::min(kLanes, matrix.inputs - v * kLanes); ++i) {
          lanes[i] = row[v * kLanes + i] * down_gain;
        }
        const size_t place = (size_t{1} * (r / kRankGroup) * vectors + v) * kRankGroup;
        kernel.narrow(lanes, kLanes, pair.down + (place + r % kRankGroup) * vector_bytes);
      }
    }
  });
  pairs_[matrix.id].push_back(std::move(pair));
}

void Adapter::add_to_table(const Matrix& table, int rank, std::span<const float> down,
                           std::span<const float> up, float scale) {
  require(rank > 0 && down.size() == size_t{1} * rank * table.outputs &&
              up.size() == size_t{1} * rank * table.inputs,
          "an adapter's weights do not fit the table");
  gain_for(down);
  const float gain = gain_for(up);
  float* rows = next_arena().allocate<float>(down.size());
  for (size_t i = 0; i < down.size(); ++i) {
    rows[i % table.outputs * rank + i / table.outputs] = down[i] * (scale / gain);
  }
  const int panels = divide_up(table.inputs, kLanes);
  const size_t panel_bytes = size_t{1} * rank * kLanes * kernel.weight_bytes;
  std::byte* data = next_arena().allocate<std::byte>(panels * panel_bytes);
  for (int panel = 0; panel < panels; ++panel) {
    fill_panel(kernel, up, rank, panel * kLanes, gain, data + panel * panel_bytes);
  }
  tables_[table.id].push_back(
      {rank, 1, reinterpret_cast<std::byte*>(rows), 1, {{0, panels, data}}});
}

std::span<const LowRankPair> Adapter::pairs(const Matrix& matrix) const {
  const auto found = pairs_.find(matrix.id);
  return found == pairs_.end() ? std::span<const LowRankPair>() : found->second;
}

void Adapter::add_to_row(const Matrix& table, int token, float* row) const {
  const auto found = tables_.find(table.id);
  if (found == tables_.end()) return;
  for (const LowRankPair& pair : found->second) {
    const float* lows = reinterpret_cast<const float*>(pair.down) + size_t{1} * token * pair.rank;
    const int only = 0;
    kernel.expand({pair.up[0].data, pair.up[0].data, pair.up[0].end, pair.rank, lows, &only, 1, 0,
                   row, 0, kLanes});
  }
}

}  // namespace paddock
