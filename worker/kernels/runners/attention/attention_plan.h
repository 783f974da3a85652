// Cuts a step's attention into an equal share for each thread of the team that holds its cache.
#pragma once

#include "runners/attention/kv_cache.h"

namespace paddock {

// As in AttentionMask.
enum class MaskKind { causal, chunked, pictures, all };

// Layers that are alike in this share one plan.
struct AttentionShape {
  int group, query_heads, head_size;  // the second for each KV head
  int window;
  MaskKind kind;
  std::vector<int> owners;

  AttentionMask mask(const Segment& segment) const {
    const int pictures = kind == MaskKind::pictures ? segment.pictures.size() : 0;
    return {window, kind == MaskKind::chunked, kind == MaskKind::all ? segment.end() : 0,
            segment.pictures.data(), pictures};
  }
  bool operator==(const AttentionShape&) const = default;
};

// Some rows of one segment, which go through the cache together. They see positions [first, end).
struct Strip {
  const Segment* segment;
  int segment_row;  // the first of the segment, among the step's
  int first_row, rows;
  int first, end;

  int first_span() const { return first / kSpan; }
  int end_span() const { return divide_up(end, kSpan); }
  int spans() const { return end_span() - first_span(); }
};

class AttentionPlan {
 public:
  // Some spans of a strip, for one head.
  struct Part {
    int strip, head, first_span, end_span;
    int split = -1;  // if they are not all its spans
  };

  // A strip and head whose spans leave partial results, to be merged when all are there.
  struct Split {
    int strip, head;
    size_t partials;  // where they start, in floats
    int parts = 0;
  };

  // There is room for so many floats of partial results. Once it is used, nothing more is split.
  AttentionPlan(const AttentionShape& shape, const KvCache& cache, const Batch& batch,
                const ThreadPool& pool, size_t room);

  std::span<const Part> parts_of(int team, int chunk) const {
    const auto& [parts, starts] = teams_[team];
    return {parts.data() + starts[chunk], parts.data() + starts[chunk + 1]};
  }
  size_t partial_floats() const { return round_up(shape.head_size, kLanes) + kLanes; }

  const AttentionShape shape;
  std::vector<Strip> strips;
  std::vector<Split> splits;
  std::vector<int> chunks;  // by team
  // Whether merging is too much for the thread that ends a split, and takes a job of its own.
  bool merges_apart = false;

 private:
  struct TeamParts {
    std::vector<Part> parts;
    std::vector<int> starts;  // of each chunk's
  };

  void make_strips(const Batch& batch, int heads, int threads);
  void deal(const KvCache& cache, int strip, int head);
  void cut(TeamParts& team, int threads);
  bool try_to_split(Part& part);
  double cost(const Part& part) const;

  std::vector<TeamParts> teams_;
  size_t room_, used_ = 0;
};

}  // namespace paddock
