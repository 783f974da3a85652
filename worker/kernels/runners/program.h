// A model's operations, recorded once and then run in one call a step.
#pragma once

#include <functional>
#include <limits>

#include "runners/attention/attention_runner.h"
#include "runners/linear/experts_runner.h"
#include "runners/recurrent_runner.h"

namespace paddock {

struct ColumnRange {
  Buffer source;
  int first, end;
};

// Shapes are checked as operations are added, and indices before a run starts, so the kernels
// check nothing. Every operand must come from the program's runtime.
class Program {
 public:
  Program(Runtime& runtime, int max_rows);
  Program(const Program&) = delete;  // its jobs point at it

  void embed(const Matrix& table, const Buffer& output);
  void gather(const Buffer& source, const Buffer& output);
  // Takes a row from `given` where its one value in `marks` is not 0, and otherwise from `input`.
  void overlay(const Buffer& input, const Buffer& given, const Buffer& marks, const Buffer& output);
  // Puts ranges of columns side by side.
  void columns(const std::vector<ColumnRange>& ranges, const Buffer& output);
  // `b` is as wide as `a`, or one value a row.
  void pointwise(Pointwise kind, const Buffer& a, const Buffer& b, float constant,
                 const Buffer& output);
  // Normalizes as many columns as `weights` has, `size` at a time, and copies the rest. Its first
  // row is the gains. A second is the shifts, and makes this a layer norm.
  void norm(const Buffer& input, const Buffer& weights, int size, float epsilon,
            const Buffer& output);
  void linear(const Buffer& input, const Matrix& weights, Activation activation,
              const Buffer* residual, const Buffer& output);
  void experts(const Buffer& input, const Buffer& scores, const Experts& experts,
               const Buffer* residual, const Buffer& output);
  // Turns the start of each of the first `heads` heads by the row of `table` at each token's
  // position, and copies the rest.
  void rotary(const Buffer& input, const Buffer& table, int heads, int head_size,
              const Buffer& output);
  // A window of 0 is none, and `slopes` and `sinks` may be empty.
  void attention(const Buffer& qkv, const KvCache& cache, float scale, int window,
                 std::vector<float> slopes, std::vector<float> sinks, const Buffer& output,
                 bool causal = true);
  // recurrent_runner.h explains the operands of these two.
  void convolve(const Buffer& input, const Buffer& weights, const std::vector<Slots>& slices,
                const Buffer& output, const std::vector<int>& owners = {0});
  void delta_rule(const Buffer& qkv, const Buffer& gates, const Buffer& decays, DeltaShape shape,
                  const std::vector<Slots>& slices, const Buffer& output,
                  const std::vector<int>& owners = {0});

  void run(const Batch& batch) { run(batch, 0, jobs()); }
  // Only some jobs, so that a long run can take turns with other programs.
  void run(const Batch& batch, int first, int end);
  int jobs() const { return static_cast<int>(jobs_.size()); }

 private:
  // One heavy operation, and the light ones around it. The last may have only the light.
  struct Job {
    Prologue before;
    std::function<void(Job&)> run;
    Epilogue after;
    std::vector<Shard> next;  // of the first linear layer after it
  };

  Job& open_job();
  void add(RowStep step);
  // For a step that needs whole rows.
  template <class Apply>
  void add(const Buffer& output, Apply apply) {
    add({[=](int row, int, int) { apply(row); }, output, output.data});
  }
  // For one that cannot start until all rows are there.
  template <class Run>
  Job& add_after_all_rows(Run run) {
    Job& job = open_job();
    job.run = [=, this](Job& job) {
      job.before.run(runtime_.pool, batch_->rows());
      run(job);
    };
    return job;
  }
  void require_rows(const Buffer& input, const Buffer& output, int output_width) const;
  States view_states(const std::vector<Slots>& slices, const std::vector<int>& owners, int parts,
                     size_t part_floats);
  void check(const Batch& batch) const;
  void check_states(const Segment& segment) const;

  Runtime& runtime_;
  const int max_rows_;
  std::deque<Job> jobs_;

  static constexpr int kUnlimited = std::numeric_limits<int>::max();
  int index_limit_ = kUnlimited, position_limit_ = kUnlimited, block_limit_ = kUnlimited;
  int block_size_ = 0, groups_ = 0, state_slots_ = 0;

  const Batch* batch_ = nullptr;
  std::vector<Place> places_;
  LayerInputs inputs_;
  LinearRunner linear_;
  ExpertsRunner experts_;
  AttentionRunner attention_;
  RecurrentRunner recurrent_;
};

}  // namespace paddock
