// Runs a layer's attention on the teams that hold its cache.
#pragma once

#include <optional>

#include "runners/attention/attention_plan.h"
#include "runners/row_steps.h"

namespace paddock {

struct AttentionOperands {
  Buffer qkv;  // a row is queries, then keys, then values; or queries alone, which store nothing
  KvCache cache;
  float scale;
  std::vector<float> slopes;  // ALiBi, one for each query head, or none
  std::vector<float> sinks;   // likewise
  Buffer output;
  AttentionShape shape;
  // A row for each head, whose middle is for a key at the query's own position.
  std::optional<Buffer> distance_biases = {};
};

class AttentionRunner {
 public:
  explicit AttentionRunner(Runtime& runtime) : runtime_(runtime) {}

  // Before each run of a program.
  void start() { plans_.clear(); }
  // The keys and values among some columns of a row. All rows are stored before any attends, so one
  // segment may read blocks that another fills in the same step.
  void store(const AttentionOperands& operands, int row, Place place, int first, int end) const;
  void run(const AttentionOperands& operands, const Batch& batch, const Epilogue& after);

 private:
  const AttentionPlan& plan_for(const AttentionOperands& operands, const Batch& batch);

  Runtime& runtime_;
  std::deque<AttentionPlan> plans_;
  std::vector<std::atomic<int>> parts_done_;  // by split
};

}  // namespace paddock
