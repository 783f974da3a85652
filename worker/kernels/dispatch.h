// Picks the instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "kernel_set.h"

namespace paddock {

// The kernel sets that this CPU and its operating system can run, best first.
std::vector<const KernelSet*> usable_kernel_sets();

// `name` is one of those, or "auto" for the best.
const KernelSet& find_kernel_set(const std::string& name);

}  // namespace paddock
