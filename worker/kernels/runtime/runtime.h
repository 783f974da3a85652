// What one worker's operations share: an instruction set, and teams of threads with their memory.
#pragma once

#include <deque>
#include <set>

#include "runtime/arena.h"
#include "runtime/dispatch.h"
#include "runtime/thread_pool.h"

namespace paddock {

// Without nodes or extents, memory follows the policy of the thread that touches it first.
struct TeamPlan {
  double share = 1;            // of every matrix
  std::vector<int> home = {};  // the nodes for its scratch memory
  std::vector<Extent> weights = {}, cache = {};
};

struct TeamMemory {
  explicit TeamMemory(const TeamPlan& plan);

  const double share;
  Arena weights, scratch;
  Placer cache;
};

// One thread at a time may use a runtime and the objects made from it; progress() is the exception.
struct Runtime {
  // It starts as one team.
  Runtime(const std::string& wanted_instruction_set, std::vector<std::vector<int>> thread_cpus);

  // Before anything is allocated. Then ThreadPool::reshape gives the teams their threads.
  void form_teams(const std::vector<TeamPlan>& plans);
  // Equal pieces, one for each of `owners`, which are teams. Those with a place are touched at
  // once, by their own team, so that nobody else takes the room.
  std::span<std::byte> allocate_cache(size_t bytes, const std::vector<int>& owners);
  // Around a fork: the parent gives those pieces up, or it would keep a copy that nobody uses.
  void release_cache();
  void touch_cache();
  // Shares out so many units of weights. What is left over goes to the teams that hold least.
  std::vector<int> deal_weights(int units) const;
  void require_teams(const std::vector<int>& owners) const;
  // 2 MiB a thread hold a stream's partial results at a context of 128k, and a plan counts them.
  size_t partial_floats() const { return pool.threads() * (size_t{2} << 20) / sizeof(float); }

  const InstructionSet instruction_set;
  const KernelSet& kernels = instruction_set.kernels;
  ThreadPool pool;
  std::deque<TeamMemory> teams;
  // Constants lie apart, since a write after a fork would split the huge page that it shares.
  Arena cache, scratch, constants;
  Scratch<float> partials;                // of one layer's attention
  std::set<std::vector<uint16_t>> grids;  // of coded weights, so that all experts share one
  int matrices = 0;                       // so far

 private:
  using RangesByTeam = std::vector<std::vector<std::span<std::byte>>>;
  void touch(const RangesByTeam& ranges);

  std::vector<RangesByTeam> placed_caches_;
};

}  // namespace paddock
