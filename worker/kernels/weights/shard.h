// One team's panels of a matrix, in that team's memory.
#pragma once

#include "kernel_set.h"

namespace paddock {

struct Shard {
  int first_panel = 0, panels = 0;
  int unit = 1;  // the fewest panels that a thread takes
  size_t panel_bytes = 0;
  std::byte* data = nullptr;

  // Counted within the shard. An odd lot lies in one stream.
  size_t offset(int index) const {
    if (panels % kStreams) return index * panel_bytes;
    return (index % kStreams * (panels / kStreams) + index / kStreams) * panel_bytes;
  }
  std::byte* panel(int index) const { return data + offset(index); }
  size_t panel_stride() const { return offset(1); }
};

}  // namespace paddock
