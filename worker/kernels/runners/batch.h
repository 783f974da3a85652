// The input of one run of a Program.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "attention_kernel.h"

namespace paddock {

class Adapter;

// A run of consecutive tokens of one sequence.
struct Segment {
  int first_position;
  int tokens;
  std::vector<std::vector<int32_t>> tables;  // of pages, for each group of layers
  // For recurrent layers: the slot that holds the sequence's state...
  int state = -1;
  // ...one to copy it from first, if any; at position 0 it starts from zeros...
  int restore = -1;
  // ...and slots to copy it to, each once the tokens before a position are in, by position.
  std::vector<std::pair<int, int>> snapshots = {};
  std::vector<Picture> pictures = {};  // all of the sequence's, in order
  int rope_offset = 0;                 // where its positions start in the tables of the ropes
  int second_text = 0;                 // where that of a pair starts, if there is one

  int end() const { return first_position + tokens; }
};

struct Batch {
  // One for each row: a token for Program::embed, or a row of the source for Program::gather.
  std::vector<int32_t> indices;
  // They cover the rows in order. Only what looks at positions needs them.
  std::vector<Segment> segments;
  // None, or one for each row, which may be null.
  std::vector<const Adapter*> adapters = {};

  int rows() const { return static_cast<int>(indices.size()); }
};

// Rows of equal length in memory that someone else owns: pages of the KV cache, or slots of state.
struct Slots {
  std::byte* data;
  int count;
  size_t bytes, stride;

  bool is_aligned() const { return (reinterpret_cast<uintptr_t>(data) | stride) % 64 == 0; }
};

// Where one of a step's rows belongs.
struct Place {
  const Segment* segment;
  int position;
};

}  // namespace paddock
