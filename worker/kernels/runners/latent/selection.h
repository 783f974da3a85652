// Sparse attention's indexer, and the summaries that it and compressed attention look at.
#pragma once

#include <optional>

#include "runners/latent/latent_cache.h"

namespace paddock {

// Each row of the output gets the indices of the entries with the best ratings, in rising order, as
// many as it has room for. A tie goes to the earlier one.
struct SelectionOperands {
  LatentCache cache;  // of keys alone
  Buffer queries;
  std::optional<Buffer> weights;  // one for each head; without them, all count alike
  Buffer output;
};
void select_entries(Runtime&, const SelectionOperands&, std::span<const Place>);

// A token that ends a run of `rate` gets the mean of the run's values, weighted in each column by
// the softmax of their gates, which lie in the place of keys. Other tokens get zeros. If values are
// twice as wide as the output, the run takes their second half, and the run before it the first.
struct SummaryOperands {
  LatentCache cache;
  int rate;
  std::optional<Buffer> biases;  // of the gates, a row for each place in a run
  Buffer output;
};
void summarize_runs(Runtime&, const SummaryOperands&, std::span<const Place>);

}  // namespace paddock
