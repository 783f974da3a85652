// Survives a fault in code that has not yet run on this machine.
#pragma once

#include <functional>

namespace paddock {

// Returns the signal that stopped `body`, or 0. A fault abandons its frames, so they must own
// nothing. Other threads' faults go on to the handlers that the process had.
int catch_fault(const std::function<void()>& body);

}  // namespace paddock
