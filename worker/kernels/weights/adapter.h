// A LoRA adapter, packed for the matrices that it changes. Unlike those, it can be freed.
#pragma once

#include <unordered_map>

#include "weights/matrix.h"

namespace paddock {

// What an adapter adds to one part of a matrix, or to the rows of an embedding table.
struct LowRankPair {
  // Some of the part's panels of `up`, in the memory of the team that has them in the matrix.
  struct Panels {
    int first = 0, end = 0;  // among the matrix's; in a gated one, only every other is the part's
    std::byte* data = nullptr;
  };

  int rank;  // padded
  float factor;
  // By group of ranks, as ShrinkTask has it. For a table, it is [token][rank] in f32.
  std::byte* down;
  int panel_step;
  std::vector<Panels> up;
};

class Adapter {
 public:
  Adapter(Runtime& runtime, bool is_f32);
  Adapter(const Adapter&) = delete;

  // `down` is [rank][input], and `up` is [output][rank] for the outputs from `first_output` on. In
  // a gated matrix, those of its second part come after all of the first's.
  void add(const Matrix& matrix, int first_output, int rank, std::span<const float> down,
           std::span<const float> up, float scale);
  // `down` is [rank][token], and `up` is [column][rank].
  void add_to_table(const Matrix& table, int rank, std::span<const float> down,
                    std::span<const float> up, float scale);

  std::span<const LowRankPair> pairs(const Matrix& matrix) const;
  void add_to_row(const Matrix& table, int token, float* row) const;

  const Runtime& runtime() const { return runtime_; }
  const AdapterKernel& kernel;

 private:
  Arena& next_arena();

  Runtime& runtime_;
  std::deque<Arena> arenas_;  // by team
  size_t turn_ = 0;
  std::unordered_map<int, std::vector<LowRankPair>> pairs_, tables_;
};

}  // namespace paddock
