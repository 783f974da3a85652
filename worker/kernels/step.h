// The input of one run of a Program.
#pragma once

#include <cstdint>
#include <vector>

namespace paddock {

// A run of consecutive tokens of one sequence.
struct Segment {
  int first_position;
  int tokens;
  std::vector<int32_t> blocks;
};

struct Step {
  // One for each row: a token for Program::embed, or a row of the source for Program::gather.
  std::vector<int32_t> indices;
  // They cover the rows in order. Only rotary and attention need them.
  std::vector<Segment> segments;

  int rows() const { return static_cast<int>(indices.size()); }
};

// Where one of a step's rows belongs.
struct Place {
  const Segment* segment;
  int position;
};

}  // namespace paddock
