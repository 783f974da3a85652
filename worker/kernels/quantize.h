// Quantizes weights. It is the same code on every CPU, so packed weights are too.
#pragma once

#include "kernel_set.h"

namespace paddock {

// One group of inputs, for the outputs of one panel.
using WeightGroup = float[kGroup][kLanes];

// Writes the group's f16 scales and its values, as kernel_set.h lays them out.
void quantize_group(const WeightGroup& weights, Format format, uint16_t* scales, uint32_t* values);

}  // namespace paddock
