// Reads neighbouring outputs of a stored matrix into the lanes of one panel.
#pragma once

#include "linear_kernel.h"
#include "weights/stored_matrix.h"

namespace paddock {

// Each call takes the block that starts at input `first`, and leaves other lanes as they are.
class PanelReader {
 public:
  PanelReader(const PackingKernels& kernels, const StoredMatrix& matrix, int inputs,
              int first_output, int first_lane, int lanes);

  // In its own layout.
  void copy(int first, std::byte* block) const;
  void widen(int first, FloatBlock& to) const;

 private:
  int groups_from(int first) const;
  void pack(int first, std::byte* block) const;
  void turn_blocks(int first, PanelWords& to) const;
  void copy_words(int first, PanelWords& to) const;
  void gather_header(const PanelWords& from, int groups, uint32_t* header) const;
  void copy_header(int first, uint32_t* header) const;
  void widen_floats(int first, float* lines) const;
  void copy_floats(int first, std::byte* block) const;
  void copy_own_lanes(const void* from, size_t bytes, size_t lane_bytes, void* to) const;

  const PackingKernels& kernels_;
  const StoredMatrix& matrix_;
  const int inputs_, first_lane_, lanes_;
  // The lanes of others repeat one of ours.
  int rows_[kLanes];
  const std::byte* starts_[kLanes];
};

}  // namespace paddock
