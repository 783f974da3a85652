#include "runtime/trace.h"

#include <sched.h>

#include <ctime>
#include <utility>

namespace paddock {
namespace {

thread_local TracedWork* current_work = nullptr;

// Pretend threads share cores, so the wall clock would count each other's work.
double thread_seconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

}  // namespace

void TracedWork::read(bool is_cache, const std::byte* memory, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(memory);
  // A sequence's pages mostly follow each other.
  if (is_cache && !reads.empty() && reads.back().address + reads.back().bytes == address) {
    reads.back().bytes += bytes;
  } else {
    reads.push_back({is_cache, address, bytes});
  }
}

Trace::Scope::Scope(Trace* trace, TracedWork::Kind kind, int team, int index)
    : trace_(trace), work_{kind, team, index} {
  if (!trace) return;
  outer_ = std::exchange(current_work, &work_);
  work_.cpu = sched_getcpu();
  started_ = thread_seconds();
}

Trace::Scope::~Scope() {
  if (!trace_) return;
  work_.seconds += thread_seconds() - started_;
  if (work_.kind != TracedWork::Kind::wait) {
    const std::lock_guard lock(trace_->mutex_);
    trace_->jobs.back().work.push_back(std::move(work_));
  }
  current_work = outer_;
  if (outer_) outer_->seconds -= thread_seconds() - started_;
}

Trace::Trace() : last_job_ended_(thread_seconds()) {}

void Trace::begin_job(const char* name, bool is_inline, bool reads_ahead) {
  jobs.push_back({name, is_inline, reads_ahead, thread_seconds() - last_job_ended_});
}

void Trace::end_job() { last_job_ended_ = thread_seconds(); }

TracedWork* Trace::current() { return current_work; }

}  // namespace paddock
