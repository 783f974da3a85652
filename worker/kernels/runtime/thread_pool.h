// Teams of pinned threads, of which the caller is the first.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "runtime/read_ahead.h"
#include "runtime/trace.h"

namespace paddock {

// Each thread starts on a contiguous share of its team's chunks, so that it streams through memory,
// and then takes chunks from the far end of a few neighbours' shares. No chunk goes to another
// team. The caller waits for chunks and not for threads: one that the controller has preempted
// holds up only the chunk in its hands.
class ThreadPool {
 public:
  explicit ThreadPool(std::vector<std::vector<int>> cpus);
  ~ThreadPool();

  // One list for each team: the nodes for its threads' own memory, or none to leave the policy.
  // All threads are in the first until the next reshape.
  void form_teams(std::vector<std::vector<int>> homes);
  // Replaces the threads, between jobs. For each there is a list of CPUs, where an empty one keeps
  // the inherited mask; its team; and the id of its L3 cache. The last two default to 0. The first
  // thread is the one that will call run(), which pins itself with pin_caller(). A team without a
  // thread borrows one.
  void reshape(std::vector<std::vector<int>> cpus, std::vector<int> teams = {},
               std::vector<int> caches = {});
  void pin_caller() const;

  int threads() const { return static_cast<int>(cpus_.size()); }
  int teams() const { return static_cast<int>(teams_.size()); }
  // Thread t of n starts on the team's chunks from `chunks * t / n`.
  int threads(int team) const { return teams_[team].threads; }
  // Grows while work gets done. Any thread may read it.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }

  // Calls body(team, chunk) for each team's chunks. One job at a time; the body must not throw.
  template <class Body>
  void run_teams(const char* name, std::span<const int> chunks, const Body& body) {
    const auto call = [](const void* erased, int team, int chunk) {
      (*static_cast<const Body*>(erased))(team, chunk);
    };
    run(name, chunks, call, &body);
  }

  // Calls body(chunk) for each chunk in [0, chunks), on any team.
  template <class Body>
  void run(int chunks, const Body& body, const char* name = "other") {
    spread(chunks);
    run_teams(name, spread_counts_,
              [&](int team, int chunk) { body(spread_firsts_[team] + chunk); });
  }

  // Threads that have done their part of the coming jobs fetch these shards, one for each team or
  // none.
  void read_ahead(std::span<const Shard> shards);

  // For a chunk that needs what another thread has in its hands.
  template <class Done>
  static void wait_until(Done done) {
    for (int turns = 0; !done(); ++turns) rest(turns);
  }

  std::unique_ptr<Trace> trace;  // while there is one, every job goes into it

 private:
  using Call = void (*)(const void* body, int team, int chunk);

  // The job's number, and how many claims were made at its front and at its back. A word that is
  // left from an earlier job counts as untouched, so the caller need not write a line a thread.
  struct alignas(64) Share {
    std::atomic<uint64_t> claims{0};
  };

  struct Team {
    int first_share = 0, threads = 0;
    // By the parity of the job's number: a late thread may still read the last job's.
    std::atomic<int> chunks[2] = {};
    NextShard next;
    alignas(64) std::atomic<int> finished{0};
  };

  // A share that some thread looks at.
  struct Visit {
    int team, rank;
    bool is_own;
  };

  static void rest(int turns);
  void spread(int chunks);
  void run(const char* name, std::span<const int> chunks, Call call, const void* body);
  void run_alone(std::span<const int> chunks);
  void call(int team, int chunk);
  void work(int thread, uint32_t job);
  void drain(Visit visit, uint32_t job);
  void serve(int thread);
  void stop();

  std::vector<std::vector<int>> cpus_, homes_{{}};
  std::vector<Team> teams_;
  std::vector<Share> shares_;
  std::vector<std::vector<Visit>> visits_;  // by thread, its own first
  std::vector<std::thread> helpers_;
  std::chrono::microseconds spin_time_;
  std::vector<int> spread_counts_, spread_firsts_;

  alignas(64) std::atomic<uint32_t> job_{0};
  std::atomic<bool> stopping_{false};
  // Read only with a chunk in hand, and then the job cannot end.
  Call call_ = nullptr;
  const void* body_ = nullptr;
  alignas(64) std::atomic<int> busy_teams_{0};
  std::atomic<uint64_t> progress_{0};
};

}  // namespace paddock
