#include "runtime/runtime.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/require.h"

namespace paddock {

TeamMemory::TeamMemory(const TeamPlan& plan)
    : share(plan.share),
      weights(Placer(plan.weights)),
      scratch(plan.home.empty() ? Placer() : Placer({{plan.home, 0}})),
      cache(plan.cache) {}

Runtime::Runtime(const std::string& wanted_instruction_set,
                 std::vector<std::vector<int>> thread_cpus)
    : instruction_set(enable_instruction_set(wanted_instruction_set)),
      pool(std::move(thread_cpus)) {
  teams.emplace_back(TeamPlan{});
}

void Runtime::form_teams(const std::vector<TeamPlan>& plans) {
  require(teams.size() == 1 && !teams[0].weights.allocated() && !cache.allocated() &&
              !scratch.allocated(),
          "teams are formed once, before anything is allocated");
  std::deque<TeamMemory> formed;
  std::vector<std::vector<int>> homes;
  double total = 0;
  for (const TeamPlan& plan : plans) {
    require(plan.share >= 0, "a team's share is negative");
    total += formed.emplace_back(plan).share;
    homes.push_back(plan.home);
  }
  require(std::abs(total - 1) < 1e-9, "the teams' shares must add up to one");
  teams.swap(formed);
  pool.form_teams(std::move(homes));
}

void Runtime::require_teams(const std::vector<int>& owners) const {
  const auto is_team = [&](int team) { return team >= 0 && team < std::ssize(teams); };
  require(!owners.empty() && std::ranges::all_of(owners, is_team), "an owner is not a team");
}

std::span<std::byte> Runtime::allocate_cache(size_t bytes, const std::vector<int>& owners) {
  if (bytes == 0) return {cache.allocate<std::byte>(1), 0};
  require_teams(owners);
  require(bytes % owners.size() == 0, "the cache's pieces are not equal");
  const std::span memory(cache.allocate<std::byte>(bytes), bytes);
  const size_t each = bytes / owners.size();
  std::vector<std::vector<std::span<std::byte>>> to_touch(teams.size());
  for (size_t first = 0, end = 0; first < owners.size(); first = end) {
    while (end < owners.size() && owners[end] == owners[first]) ++end;
    Placer& placer = teams[owners[first]].cache;
    if (!placer.has_extents()) continue;
    placer.place(memory.subspan(first * each, (end - first) * each));
    for (size_t at = first * each; at < end * each; at += kHugePage) {
      to_touch[owners[first]].push_back(memory.subspan(at, std::min(kHugePage, end * each - at)));
    }
  }
  touch(placed_caches_.emplace_back(std::move(to_touch)));
  return memory;
}

void Runtime::touch_cache() {
  for (const RangesByTeam& ranges : placed_caches_) touch(ranges);
}

void Runtime::release_cache() { cache.release(); }

void Runtime::touch(const RangesByTeam& to_touch) {
  std::vector<int> chunks;
  for (const auto& ranges : to_touch) chunks.push_back(ranges.size());
  pool.run_teams("touch", chunks, [&](int team, int chunk) {
    const std::span<std::byte> range = to_touch[team][chunk];
    for (size_t at = 0; at < range.size(); at += kPage) range[at] = std::byte{0};
  });
}

std::vector<int> Runtime::deal_weights(int units) const {
  std::vector<int> counts, order;
  for (const TeamMemory& team : teams) {
    const double exact = units * team.share;
    if (exact - std::floor(exact + 1e-6) > 1e-6) order.push_back(counts.size());
    counts.push_back(exact + 1e-6);
  }
  std::ranges::stable_sort(
      order, {}, [&](int team) { return teams[team].weights.allocated() / teams[team].share; });
  const int left = units - std::accumulate(counts.begin(), counts.end(), 0);
  for (int team : std::span(order).first(left)) ++counts[team];
  return counts;
}

}  // namespace paddock
