// Shares recurrent layers out among the threads.
#pragma once

#include "runners/batch.h"
#include "runtime/buffer.h"

namespace paddock {

// A view of one layer's state. Its parts do not depend on each other. They lie in equal slices, as
// [slot][part][float], each in one team's memory.
class States {
 public:
  // The owners must not fall.
  States(std::vector<Slots> slices, const std::vector<int>& owners, int parts, size_t part_floats);

  float* at(int slot, int part) const {
    const Slots& slice = slices_[part / parts_each_];
    return reinterpret_cast<float*>(slice.data + slot * slice.stride) + part % parts_each_ * floats;
  }
  int slots() const { return slices_[0].count; }
  int first_part(int team) const {
    return (std::ranges::lower_bound(owners_, team) - owners_.begin()) * parts_each_;
  }

  const size_t floats;

 private:
  std::vector<Slots> slices_;
  std::vector<int> owners_;
  int parts_each_;
};

struct ConvolutionOperands {
  Buffer input;    // its first columns are the channels
  Buffer weights;  // a row for each tap, oldest first, and one of biases
  States states;
  Buffer output;
};

struct DeltaShape {
  int key_heads, key_size, value_heads, value_size;
  // Neighbouring value heads share a key head; or with this, they take the key heads in turn.
  bool in_turn = false;
  float decay_floor = 0;  // as in DeltaHead

  int decays_a_head() const { return decay_floor ? key_size : 1; }
};

struct DeltaOperands {
  Buffer qkv;
  Buffer gates;   // each value head's gate for writing, then each one's gates for decay
  Buffer decays;  // a row of rates, and a row of biases for the gates
  DeltaShape shape;
  States states;
  Buffer output;
};

struct StateSpaceOperands {
  Buffer input;  // values, then keys, then queries
  Buffer steps;
  Buffer constants;  // rows of the decays' rates, the steps' biases, and the skips
  DeltaShape shape;
  float least_step, most_step;
  States states;
  Buffer output;
};

// Segments behave as if they ran one after another, so one may restore a snapshot that an earlier
// one takes in the same step, or take over a slot that an earlier one restores from.
class RecurrentRunner {
 public:
  explicit RecurrentRunner(Runtime& runtime) : runtime_(runtime) {}

  // Call it once a step, before the layers.
  void plan(const Batch& batch);
  void run(const ConvolutionOperands& operands);
  void run(const DeltaOperands& operands);
  void run(const StateSpaceOperands& operands);

 private:
  // Calls advance(part, piece, first_row, rows, state) for each piece of each part of each segment.
  template <class Advance>
  void run(const States& states, int pieces, const Advance& advance);

  // Calls advance(head, key head, column, size, row, rows, state) for blocks of each head's
  // columns.
  template <class Advance>
  void run_heads(const States& states, const DeltaShape& shape, const Buffer& output,
                 const Advance& advance);

  struct Task {
    const Segment* segment;
    int first_row;
  };

  Runtime& runtime_;
  std::vector<Task> tasks_;
  std::vector<int> wave_ends_;  // the tasks of a wave share no slot that any of them writes
  std::vector<int> read_, written_, chunks_;
};

}  // namespace paddock
