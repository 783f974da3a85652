// Shares attention over a latent cache out among the threads. So many heads read each entry that it
// is bound by arithmetic, so any team takes any part.
#pragma once

#include <optional>

#include "runners/latent/latent_cache.h"

namespace paddock {

// A token's list is the positions in its window, and then its summaries. With `selected`, it has
// only those summaries; or without summaries, only those runs of positions and the unfinished run.
struct LatentOperands {
  LatentCache cache;
  std::optional<LatentCache> summaries;
  std::optional<Buffer> value_queries, key_queries, selected;
  int run;
  float scale;
  std::vector<float> sinks;  // one for each query head, or none
  Buffer output;

  int query_heads() const { return output.width / cache.form.value_size; }
};

class LatentRunner {
 public:
  explicit LatentRunner(Runtime& runtime) : runtime_(runtime) {}

  void run(const LatentOperands& operands, std::span<const Place> places);

 private:
  // Some rows that share a list. Row r is query head r % group of the step's token r / group.
  struct Strip {
    int head, first_row, rows, entries;
    size_t partials = 0;
  };

  void make_strips(const LatentOperands& operands, std::span<const Place> places);

  Runtime& runtime_;
  std::vector<Strip> strips_;
  std::vector<int> ends_;  // of each strip's pieces
};

}  // namespace paddock
