// Gathers the arithmetic into the KernelSet of the instruction set that includes this file.
#pragma once

#include "math/attention.h"
#include "math/linear.h"
#include "math/rowwise.h"

namespace paddock {
namespace {

template <class Bf16Product = WidenedProduct<Format::bf16>>
constexpr KernelSet make_kernel_set(const char* name,
                                    decltype(KernelSet::round_to_bf16) round_to_bf16 = nullptr) {
  return {.name = name,
          .tile_rows = kTileRows,
          .panel_group = kPanelGroup,
          .linear = linear<Bf16Product>,
          .round_to_bf16 = round_to_bf16,
          .rms_norm = rms_norm,
          .rotate = rotate,
          .store_kv = store_kv,
          .attend = attend,
          .maximum = maximum,
          .exponentiate = exponentiate};
}

}  // namespace
}  // namespace paddock
