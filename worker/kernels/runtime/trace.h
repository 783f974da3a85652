// A record of what each chunk of a step reads and costs. It shows on a small machine how a large
// one would be used: see benchmarks/replay.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace paddock {

struct TracedRead {
  bool is_cache;  // or weights
  uintptr_t address;
  size_t bytes;
};

struct TracedWork {
  // A row is part of a job's input, and is made by whichever thread first needs one.
  enum class Kind { chunk, row, wait } kind;
  int team, index;
  int cpu = 0;
  double seconds = 0;     // of its thread's CPU time
  uint64_t products = 0;  // multiply-adds
  uint64_t values = 0;    // through row-wise operations
  std::vector<TracedRead> reads = {};

  void read(bool is_cache, const std::byte* memory, size_t bytes);
};

struct TracedJob {
  const char* name;
  bool is_inline;         // the caller ran it alone, so there was no barrier
  bool reads_ahead;       // threads that wait fetch the next "linear" job's weights
  double serial_seconds;  // that the caller spent since the last job
  std::vector<TracedWork> work = {};
};

class Trace {
 public:
  // Records the work that this thread does while it lives, apart from that of scopes within it.
  class Scope {
   public:
    Scope(Trace* trace, TracedWork::Kind kind, int team, int index);
    ~Scope();

   private:
    Trace* const trace_;
    TracedWork* outer_ = nullptr;
    TracedWork work_;
    double started_ = 0;
  };

  Trace();
  void begin_job(const char* name, bool is_inline, bool reads_ahead);
  void end_job();

  // Null unless this thread is being traced.
  static TracedWork* current();

  std::vector<TracedJob> jobs;

 private:
  std::mutex mutex_;
  double last_job_ended_;
};

}  // namespace paddock
