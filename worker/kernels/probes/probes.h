// Measures what a runtime's threads can do at best.
#pragma once

#include "runtime/runtime.h"

namespace paddock {

// Memory that each thread touches first and then reads, as it does its share of the weights.
class BandwidthProbe {
 public:
  BandwidthProbe(Runtime& runtime, size_t bytes);

  // Bytes a second, for one pass. A thread reads so many streams at once, and prefetches
  // `look_ahead` bytes ahead in each, unless that is 0.
  double read(int streams, int look_ahead);

 private:
  Runtime& runtime_;
  Arena arena_;
  int threads_, chunks_a_thread_;
  std::byte* memory_;
};

// The median seconds that the pool adds to a job, to start it on every thread and see it end.
double time_barrier(Runtime& runtime, int jobs);

}  // namespace paddock
