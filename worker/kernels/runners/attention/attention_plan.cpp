#include "runners/attention/attention_plan.h"

#include <cmath>

namespace paddock {
namespace {

// Costs are in rows times positions. Reading a position is as much as so many rows...
constexpr int kRowsForARead = 4;
// ...and a row's softmax or its merge, for one span, as much as so many positions.
constexpr int kPositionsForASpan = 12;
// A barrier, more or less.
constexpr int kBarrierCost = 1024;
constexpr int kFewestStripRows = 12;
constexpr int kMostChunksEach = 16;

}  // namespace

AttentionPlan::AttentionPlan(const AttentionShape& shape, const KvCache& cache, const Batch& batch,
                             const ThreadPool& pool, size_t room)
    : shape(shape), teams_(pool.teams()), room_(room) {
  make_strips(batch, cache.heads, pool.threads());
  // Heads come first, so that a prompt's neighbouring strips find its keys in their thread's cache.
  for (int head = 0; head < cache.heads; ++head) {
    for (int strip = 0; strip < std::ssize(strips); ++strip) deal(cache, strip, head);
  }
  double total = 0;
  for (int team = 0; team < pool.teams(); ++team) {
    cut(teams_[team], pool.threads(team));
    chunks.push_back(teams_[team].starts.size() - 1);
    for (const Part& part : teams_[team].parts) {
      total += cost(part);
      if (part.split >= 0) ++splits[part.split].parts;
    }
  }
  const double slight = std::max<double>(kBarrierCost, total / pool.threads() / 32);
  merges_apart = std::ranges::any_of(splits, [&](const Split& split) {
    return 1.0 * kPositionsForASpan * strips[split.strip].spans() * strips[split.strip].rows >
           slight;
  });
}

// A short piece of a prompt is cut by rows before it is cut by spans, which would take memory.
void AttentionPlan::make_strips(const Batch& batch, int heads, int threads) {
  const int group = shape.query_heads;
  const int64_t fair_rows = int64_t{batch.rows()} * group * heads / (4 * threads);
  const int most = std::clamp<int64_t>(fair_rows / kFewestStripRows * kFewestStripRows,
                                       kFewestStripRows, kMaxAttentionRows);
  int segment_row = 0;
  for (const Segment& segment : batch.segments) {
    const int all = segment.tokens * group, each = all > kMaxAttentionRows ? most : all;
    for (int row = 0; row < all; row += each) {
      const int rows = std::min(each, all - row), first = segment.first_position + row / group;
      const int last = segment.first_position + (row + rows - 1) / group;
      const AttentionMask mask = shape.mask(segment);
      strips.push_back(
          {&segment, segment_row, row, rows, first_seen(mask, first), end_seen(mask, last)});
    }
    segment_row += segment.tokens;
  }
}

double AttentionPlan::cost(const Part& part) const {
  const Strip& strip = strips[part.strip];
  const double positions = std::min<double>(strip.end, 1.0 * part.end_span * kSpan) -
                           std::max(strip.first, part.first_span * kSpan);
  return positions * (strip.rows + kRowsForARead) +
         1.0 * kPositionsForASpan * strip.rows * (part.end_span - part.first_span);
}

bool AttentionPlan::try_to_split(Part& part) {
  if (part.split >= 0) return true;
  const Strip& strip = strips[part.strip];
  const size_t floats = partial_floats() * strip.rows * strip.spans();
  if (used_ + floats > room_) return false;
  part.split = splits.size();
  splits.push_back({part.strip, part.head, used_});
  used_ += floats;
  return true;
}

// Each span goes to the team that holds it. A long prompt's would leave too many partial results,
// and its many rows make it bound by arithmetic, so its strips go whole to its teams in turn.
void AttentionPlan::deal(const KvCache& cache, int index, int head) {
  const Strip& strip = strips[index];
  const auto owner = [&](int span) {
    return cache.owner(head, *strip.segment, std::max(strip.first, span * kSpan));
  };
  Part part{index, head, strip.first_span(), strip.end_span()};
  if (!cache.is_striped(head)) return teams_[owner(part.first_span)].parts.push_back(part);
  const bool is_prompt = strip.segment->tokens * shape.query_heads > kMaxAttentionRows;
  for (int span = part.first_span + 1; !is_prompt && span < part.end_span; ++span) {
    if (owner(span) == owner(part.first_span)) continue;
    if (!try_to_split(part)) break;
    teams_[owner(part.first_span)].parts.push_back(
        {index, head, part.first_span, span, part.split});
    part.first_span = span;
  }
  teams_[owner(part.first_span + index % (part.end_span - part.first_span))].parts.push_back(part);
}

// A part goes to the chunk in which its middle lies. One that would make the threads' shares uneven
// is split where chunks meet.
void AttentionPlan::cut(TeamParts& team, int threads) {
  double total = 0, at = 0;
  int64_t spans = 0;
  for (const Part& part : team.parts) total += cost(part), spans += part.end_span - part.first_span;
  const int each = std::min<int64_t>(kMostChunksEach, (spans + threads - 1) / threads);
  const int count = spans == 1 ? 1 : each * threads;
  const double fair = total / threads, chunk_cost = total / std::max(1, count);
  const auto chunk_at = [&](double cost) { return std::min<int>(count - 1, cost / chunk_cost); };

  std::vector<Part> parts;
  const auto add = [&](const Part& part, int chunk) {
    if (chunk >= std::ssize(team.starts)) team.starts.resize(chunk + 1, parts.size());
    parts.push_back(part);
  };
  for (Part part : team.parts) {
    const double whole = cost(part), edge = (std::floor(at / fair) + 1) * fair;
    const bool is_uneven = whole > fair / 2 || std::min(edge - at, at + whole - edge) > fair / 32;
    if (threads == 1 || part.end_span - part.first_span == 1 || !is_uneven || !try_to_split(part)) {
      add(part, chunk_at(at + whole / 2));
      at += whole;
      continue;
    }
    for (int span = part.first_span, last = -1; span < part.end_span; ++span) {
      const Part one{part.strip, part.head, span, span + 1, part.split};
      const int chunk = chunk_at(at + cost(one) / 2);
      at += cost(one);
      chunk == last ? void(++parts.back().end_span) : add(one, last = chunk);
    }
  }
  team.starts.resize(count + 1, parts.size());
  team.parts = std::move(parts);
}

}  // namespace paddock
