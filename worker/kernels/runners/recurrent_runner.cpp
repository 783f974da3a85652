#include "runners/recurrent_runner.h"

namespace paddock {

States::States(std::vector<Slots> slices, const std::vector<int>& owners, int parts,
               size_t part_floats)
    : floats(part_floats), slices_(std::move(slices)), owners_(owners) {
  require(!owners.empty() && owners.size() == slices_.size() && parts % owners.size() == 0 &&
              std::ranges::is_sorted(owners),
          "each slice of the state needs whole parts and an owner");
  parts_each_ = parts / owners.size();
  for (const Slots& slice : slices_) {
    require(slice.count > 0 && slice.count == slots() &&
                slice.bytes == parts_each_ * floats * sizeof(float) && slice.is_aligned(),
            "the slots do not fit the state");
  }
}

void RecurrentRunner::plan(const Batch& batch) {
  tasks_.clear();
  wave_ends_.clear();
  read_.clear();
  written_.clear();
  const auto has = [](const std::vector<int>& slots, int slot) {
    return std::ranges::find(slots, slot) != slots.end();
  };
  const auto is_in_use = [&](int slot) { return has(read_, slot) || has(written_, slot); };
  int row = 0;
  for (const Segment& segment : batch.segments) {
    if (has(written_, segment.restore) || is_in_use(segment.state) ||
        std::ranges::any_of(segment.snapshots, is_in_use, &std::pair<int, int>::second)) {
      wave_ends_.push_back(tasks_.size());
      read_.clear();
      written_.clear();
    }
    read_.push_back(segment.restore);
    written_.push_back(segment.state);
    for (const auto& [position, slot] : segment.snapshots) written_.push_back(slot);
    tasks_.push_back({&segment, row});
    row += segment.tokens;
  }
  wave_ends_.push_back(tasks_.size());
}

template <class Advance>
void RecurrentRunner::run(const States& states, int pieces, const Advance& advance) {
  const size_t floats = states.floats / pieces;
  int first = 0;
  for (const int end : wave_ends_) {
    chunks_.clear();
    for (int team = 0; team < runtime_.pool.teams(); ++team) {
      const int parts = states.first_part(team + 1) - states.first_part(team);
      chunks_.push_back(parts * pieces * (end - first));
    }
    // Parts come first, so that each thread's share has some of every segment, long or short.
    runtime_.pool.run_teams("recurrent", chunks_, [&](int team, int chunk) {
      const int piece = chunk / (end - first) % pieces;
      const int part = states.first_part(team) + chunk / (end - first) / pieces;
      const auto at = [&](int slot) { return states.at(slot, part) + piece * floats; };
      const auto [segment, first_row] = tasks_[first + chunk % (end - first)];
      float* state = at(segment->state);
      if (segment->first_position == 0) {
        std::fill_n(state, floats, 0.0f);
      } else if (segment->restore >= 0 && segment->restore != segment->state) {
        std::copy_n(at(segment->restore), floats, state);
      }
      int done = 0;
      for (const auto& [position, slot] : segment->snapshots) {
        advance(part, piece, first_row + done, position - segment->first_position - done, state);
        done = position - segment->first_position;
        std::copy_n(state, floats, at(slot));
      }
      if (done < segment->tokens) {
        advance(part, piece, first_row + done, segment->tokens - done, state);
      }
      if (TracedWork* work = Trace::current()) {
        work->products += 3 * floats * segment->tokens;
        work->read(true, reinterpret_cast<std::byte*>(state), floats * sizeof(float));
      }
    });
    first = end;
  }
}

void RecurrentRunner::run(const ConvolutionOperands& operands) {
  const auto& [input, weights, states, output] = operands;
  run(states, 1, [&](int part, int, int row, int rows, float* state) {
    const int channel = part * kConvolvedChannels;
    const RowRange range{input.row(row) + channel, input.stride, output.row(row) + channel,
                         output.stride, rows};
    runtime_.kernels.convolve(range, weights.data + channel, weights.stride, weights.rows - 1,
                              state);
  });
}

template <class Advance>
void RecurrentRunner::run_heads(const States& states, const DeltaShape& shape, const Buffer& output,
                                const Advance& advance) {
  // With few heads for the threads, each block of columns is a task, which repeats a little work.
  const bool by_blocks = shape.value_heads < 4 * runtime_.pool.threads();
  const int width = by_blocks ? kStateColumns : shape.value_size;
  const int pieces = divide_up(shape.value_size, width);
  run(states, pieces, [&](int head, int piece, int row, int rows, float* state) {
    const int sharing = shape.value_heads / shape.key_heads;
    const int column = head * shape.value_size + piece * width;
    advance(head, shape.in_turn ? head % shape.key_heads : head / sharing, column,
            std::min(width, shape.value_size - piece * width), row, rows, state);
    for (int r = row; column == 0 && r < row + rows; ++r) output.clear_padding(r);
  });
}

void RecurrentRunner::run(const DeltaOperands& operands) {
  const auto& [qkv, gates, decays, shape, states, output] = operands;
  const int key_width = shape.key_heads * shape.key_size;
  const auto advance = [&](int head, int key, int column, int size, int row, int rows,
                           float* state) {
    runtime_.kernels.delta_rule(
        {qkv.row(row), qkv.stride, output.row(row) + column, output.stride, rows},
        {.query = key * shape.key_size,
         .key = key_width + key * shape.key_size,
         .value = 2 * key_width + column,
         .key_size = shape.key_size,
         .value_size = size,
         .write_gates = gates.row(row) + head,
         .decay_gates = gates.row(row) + shape.value_heads + head * shape.decays_a_head(),
         .gate_stride = gates.stride,
         .decay_rate = decays.row(0)[head],
         .decay_biases = decays.row(1) + head * shape.decays_a_head(),
         .decay_floor = shape.decay_floor},
        state);
  };
  run_heads(states, shape, output, advance);
}

void RecurrentRunner::run(const StateSpaceOperands& operands) {
  const auto& [input, steps, constants, shape, least_step, most_step, states, output] = operands;
  const auto advance = [&](int head, int key, int column, int size, int row, int rows,
                           float* state) {
    runtime_.kernels.state_space(
        {input.row(row), input.stride, output.row(row) + column, output.stride, rows},
        {.query = output.width + (shape.key_heads + key) * shape.key_size,
         .key = output.width + key * shape.key_size,
         .value = column,
         .key_size = shape.key_size,
         .value_size = size,
         .steps = steps.row(row) + head,
         .step_stride = steps.stride,
         .decay_rate = constants.row(0)[head],
         .step_bias = constants.row(1)[head],
         .skip = constants.row(2)[head],
         .least_step = least_step,
         .most_step = most_step},
        state);
  };
  run_heads(states, shape, output, advance);
}

}  // namespace paddock
