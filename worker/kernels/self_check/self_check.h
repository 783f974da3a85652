// Proves an instruction set on this CPU, in a few milliseconds.
#pragma once

#include <string>

#include "kernel_set.h"

namespace paddock {

// Says which of the kernels faults, disagrees with its portable twin, or gives other bits in
// another batch. Empty if none does.
std::string find_defect(const KernelSet& kernels);

}  // namespace paddock
