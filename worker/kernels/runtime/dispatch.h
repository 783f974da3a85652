// Picks the instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "kernel_set.h"

namespace paddock {

// The name fixes the bits of every result, on any CPU that offers it.
struct InstructionSet {
  std::string name;
  KernelSet kernels;
  std::vector<std::string> warnings = {};  // of the better sets that "auto" had to pass over
};

// Those that this CPU and its operating system offer, best first.
std::vector<InstructionSet> usable_instruction_sets();

// `name` is one of those, or "auto" for the best that passes its self-check. It readies the calling
// thread, and threads that it starts.
InstructionSet enable_instruction_set(
    const std::string& name,
    const std::vector<InstructionSet>& offered = usable_instruction_sets());

// Whether weights stream faster if they are prefetched into the L1 cache than into the L2.
bool prefers_fetching_to_l1();

// Why one of those cannot be used. Empty if it can.
std::string check_instruction_set(const std::string& name);

}  // namespace paddock
