// The width of a vector.
#pragma once

namespace paddock {

// Every instruction set computes on vectors of this many floats, in as many registers as it takes.
constexpr int kLanes = 16;

}  // namespace paddock
