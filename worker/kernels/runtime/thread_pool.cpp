#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <numeric>
#include <system_error>

#include "runtime/float_mode.h"
#include "runtime/numa.h"
#include "runtime/require.h"

namespace paddock {
namespace {

using namespace std::chrono_literals;

// A few threads share their cores with the controller, and leave those to it between steps. Many
// take long to wake, so they spin for as long as the engine's Python may take between two jobs.
constexpr int kFewThreads = 4;
constexpr auto kShortSpin = 150us, kLongSpin = 20000us;
// After about kShortSpin, a waiting thread lets any other have its core.
constexpr int kTurnsBeforeYielding = 4096;
// Each look at a neighbour's share is a cache miss.
constexpr int kNeighbours = 4;
constexpr int kMostClaims = 0xFFFF;

thread_local ReadAhead ahead;

void pin(pthread_t thread, const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  const auto [lowest, highest] = std::ranges::minmax(cpus);
  require(lowest >= 0, "a CPU number is negative");
  std::vector<cpu_set_t> mask(highest / CPU_SETSIZE + 1);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  for (int cpu : cpus) CPU_SET_S(cpu, bytes, mask.data());
  if (const int error = pthread_setaffinity_np(thread, bytes, mask.data())) {
    throw std::system_error(error, std::generic_category(), "cannot pin a compute thread");
  }
}

}  // namespace

ThreadPool::ThreadPool(std::vector<std::vector<int>> cpus) { reshape(std::move(cpus)); }

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::form_teams(std::vector<std::vector<int>> homes) {
  stop();
  homes_ = std::move(homes);
  reshape(cpus_);
}

void ThreadPool::reshape(std::vector<std::vector<int>> cpus, std::vector<int> teams,
                         std::vector<int> caches) {
  const int count = cpus.size(), team_count = homes_.size();
  require(count > 0, "a thread pool needs at least one thread");
  if (teams.empty()) teams.resize(count);
  if (caches.empty()) caches.resize(count);
  require(std::ssize(teams) == count && std::ssize(caches) == count &&
              std::ranges::is_sorted(teams) && teams[0] >= 0 && teams.back() < team_count,
          "each thread needs a cache and a team, in the teams' order");
  stop();
  cpus_ = std::move(cpus);
  teams_ = std::vector<Team>(team_count);
  visits_.assign(count, {});
  for (int thread = 0; thread < count; ++thread) {
    visits_[thread].push_back({teams[thread], teams_[teams[thread]].threads++, true});
  }
  for (int thread = 0; thread < count; ++thread) {
    for (int step = 1; step < count && std::ssize(visits_[thread]) <= kNeighbours; ++step) {
      const int other = (thread + step) % count;
      if (teams[other] != teams[thread] || caches[other] != caches[thread]) continue;
      visits_[thread].push_back({teams[other], visits_[other][0].rank, false});
    }
  }
  int shares = 0;
  for (int index = 0, lent = 0; index < team_count; ++index) {
    Team& team = teams_[index];
    if (!team.threads) visits_[lent++ % count].push_back({index, team.threads++, true});
    team.first_share = shares;
    shares += team.threads;
  }
  shares_ = std::vector<Share>(shares);
  job_ = 0;
  const bool has_own_cores = count > kFewThreads && cpus_[0] != cpus_[1];
  spin_time_ = has_own_cores ? kLongSpin : kShortSpin;

  for (int thread = 1; thread < count; ++thread) {
    helpers_.emplace_back(&ThreadPool::serve, this, thread);
    pthread_setname_np(helpers_.back().native_handle(), "paddock-compute");
  }
  // All are running by now, so the pool still works if a CPU has gone.
  for (int thread = 1; thread < count; ++thread) {
    pin(helpers_[thread - 1].native_handle(), cpus_[thread]);
  }
}

void ThreadPool::stop() {
  stopping_ = true;
  ++job_;
  job_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
  helpers_.clear();
  stopping_ = false;
}

void ThreadPool::pin_caller() const { pin(pthread_self(), cpus_[0]); }

void ThreadPool::read_ahead(std::span<const Shard> shards) {
  for (int team = 0; team < teams(); ++team) {
    teams_[team].next.store(shards.empty() ? Shard{} : shards[team]);
  }
}

void ThreadPool::rest(int turns) {
  if (ahead.step()) return;
  if (turns >= kTurnsBeforeYielding) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// By the teams' threads. A lone chunk stays with the caller.
void ThreadPool::spread(int chunks) {
  spread_counts_.assign(teams(), 0);
  spread_firsts_.assign(teams(), 0);
  if (chunks == 1) return void(spread_counts_[visits_[0][0].team] = 1);
  for (int index = 0; index < teams(); ++index) {
    const int64_t first = teams_[index].first_share, all = shares_.size();
    spread_firsts_[index] = chunks * first / all;
    spread_counts_[index] = chunks * (first + threads(index)) / all - spread_firsts_[index];
  }
}

void ThreadPool::call(int team, int chunk) {
  if (!trace) return call_(body_, team, chunk);
  const Trace::Scope scope(trace.get(), TracedWork::Kind::chunk, team, chunk);
  call_(body_, team, chunk);
}

void ThreadPool::run_alone(std::span<const int> chunks) {
  for (int team = 0; team < teams(); ++team) {
    for (int chunk = 0; chunk < chunks[team]; ++chunk) {
      call(team, chunk);
      progress_.fetch_add(1, std::memory_order_relaxed);
    }
  }
}

void ThreadPool::run(const char* name, std::span<const int> chunks, Call call, const void* body) {
  const FloatMode mode;
  const int64_t total = std::accumulate(chunks.begin(), chunks.end(), int64_t{0});
  const bool is_alone = threads() == 1 || (total <= 1 && total == chunks[visits_[0][0].team]);
  if (trace) trace->begin_job(name, is_alone, teams_[0].next.load().data);
  call_ = call;
  body_ = body;
  if (is_alone) {
    run_alone(chunks);
  } else {
    const uint32_t job = job_.load(std::memory_order_relaxed) + 1;
    for (int team = 0; team < teams(); ++team) {
      teams_[team].chunks[job % 2].store(chunks[team], std::memory_order_release);
    }
    busy_teams_.store(teams() - std::ranges::count(chunks, 0), std::memory_order_relaxed);
    job_ = job;
    job_.notify_all();
    work(0, job);
    wait_until([&] { return busy_teams_.load(std::memory_order_acquire) == 0; });
  }
  if (trace) trace->end_job();
}

void ThreadPool::work(int thread, uint32_t job) {
  const Visit& own = visits_[thread][0];
  const Shard next = teams_[own.team].next.load();
  for (const Visit& visit : visits_[thread]) drain(visit, job);
  ahead.aim(next, own.rank, threads(own.team));
}

void ThreadPool::drain(Visit visit, uint32_t job) {
  Team& team = teams_[visit.team];
  const int64_t chunks = team.chunks[job % 2].load(std::memory_order_acquire);
  const int first = chunks * visit.rank / team.threads;
  const int end = chunks * (visit.rank + 1) / team.threads;
  const int each = (end - first) / kMostClaims + 1, claims = (end - first + each - 1) / each;
  std::atomic<uint64_t>& word = shares_[team.first_share + visit.rank].claims;
  int done = 0;
  for (uint64_t seen = word.load(std::memory_order_acquire);;) {
    // Should the job end after this check, the word will have changed, and the exchange fails.
    if (job_.load(std::memory_order_acquire) != job) break;
    const uint64_t state = seen >> 32 == job ? seen : uint64_t{job} << 32;
    const int front = state >> 16 & kMostClaims, back = state & kMostClaims;
    if (front + back >= claims) break;
    const uint64_t claimed = state + (visit.is_own ? 1 << 16 : 1);
    if (!word.compare_exchange_weak(seen, claimed, std::memory_order_acq_rel)) continue;
    const int start = first + (visit.is_own ? front : claims - 1 - back) * each;
    for (int chunk = start; chunk < std::min(end, start + each); ++chunk, ++done) {
      call(visit.team, chunk);
    }
    // A job may take seconds. One share is enough to show that it moves.
    if (&word == &shares_[0].claims) progress_.fetch_add(1, std::memory_order_relaxed);
    seen = claimed;
  }
  if (!done || team.finished.fetch_add(done, std::memory_order_acq_rel) + done < chunks) return;
  team.finished.store(0, std::memory_order_relaxed);
  progress_.fetch_add(chunks, std::memory_order_relaxed);
  busy_teams_.fetch_sub(1, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  const FloatMode mode;
  prefer_for_thread(homes_[visits_[thread][0].team]);
  for (uint32_t served = 0;;) {
    const auto deadline = std::chrono::steady_clock::now() + spin_time_;
    for (int turns = 1; job_.load(std::memory_order_relaxed) == served; ++turns) {
      rest(turns);
      if (turns % 32 == 0 && std::chrono::steady_clock::now() > deadline) job_.wait(served);
    }
    served = job_;
    if (stopping_) return;
    work(thread, served);
  }
}

}  // namespace paddock
