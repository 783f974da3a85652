// A model's operations, recorded once and then run in one call a step.
#pragma once

#include <functional>
#include <limits>

#include "runners/attention/attention_runner.h"
#include "runners/latent/latent_runner.h"
#include "runners/latent/selection.h"
#include "runners/linear/experts_runner.h"
#include "runners/recurrent_runner.h"

namespace paddock {

struct ColumnRange {
  std::optional<Buffer> source;  // or zeros
  int first, end;
};

struct RotaryShape {
  int heads, head_size;
  int first = 0;                // of the dimensions of a head that turn
  bool is_interleaved = false;  // neighbours turn together, and not the halves
  bool is_inverse = false;
  int lag = 0;                 // it turns by an earlier position
  std::vector<int> axes = {};  // for each pair: which of a token's three places in a picture
};

struct StreamMixing {
  int streams, turns;
  float epsilon;
  std::vector<float> scales, biases;  // one for each kind of score, and one for each score
};

// Shapes are checked as operations are added, and indices before a run starts, so the kernels
// check nothing. Every operand must come from the program's runtime.
class Program {
 public:
  Program(Runtime& runtime, int max_rows);
  Program(const Program&) = delete;  // its jobs point at it

  void embed(const Matrix& table, const Buffer& output);
  void gather(const Buffer& source, const Buffer& output);
  // The table's row for a token's position; or `by_text`, its second row in the second of a pair.
  void embed_places(const Buffer& table, bool by_text, const Buffer& output);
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
  void best_score(const Buffer& input, const Buffer& output);
  void linear(const Buffer& input, const Matrix& weights, Activation activation,
              const Buffer* residual, const Buffer& output);
  // Each matrix has its own columns of the input and of the output, padded to whole slabs.
  void grouped_linear(const Buffer& input, const std::vector<Matrix>& weights,
                      const Buffer& output);
  void experts(const Buffer& input, const Buffer& scores, const Experts& experts,
               const Buffer* residual, const Buffer& output);
  // Turns part of each of the first heads by the row of `table` at each token's position, and
  // copies the rest.
  void rotary(const Buffer& input, const Buffer& table, const RotaryShape& shape,
              const Buffer& output);
  // The first columns grow by `strength` times the logarithm of the periods that have begun.
  void scale_by_position(const Buffer& input, int columns, float strength, int period, int lead,
                         const Buffer& output);
  // From scores to the share of each stream in a layer's input; and if there are more scores, for
  // each new stream the shares of the old ones and of the layer's output.
  void stream_shares(const Buffer& input, const StreamMixing& mixing, const Buffer& output);
  // Each stream of the output is a sum of all the sources', by the next shares from `first` on.
  void blend(const Buffer& shares, int first, const std::vector<Buffer>& sources, int size,
             const Buffer& output);
  // A window of 0 is none, and `slopes` and `sinks` may be empty.
  void attention(const Buffer& qkv, const KvCache& cache, float scale, int window,
                 std::vector<float> slopes, std::vector<float> sinks, const Buffer& output,
                 MaskKind mask = MaskKind::causal,
                 const std::optional<Buffer>& distance_biases = {});
  // These read a latent cache, in which the step's rows must be stored first.
  void store(const Buffer& entries, const LatentCache& cache);
  void latent_attention(const LatentOperands& operands);
  void select(const SelectionOperands& operands);
  void summarize(const SummaryOperands& operands);
  // recurrent_runner.h explains the operands of these three.
  void convolve(const Buffer& input, const Buffer& weights, const std::vector<Slots>& slices,
                const Buffer& output, const std::vector<int>& owners = {0});
  void delta_rule(const Buffer& qkv, const Buffer& gates, const Buffer& decays, DeltaShape shape,
                  const std::vector<Slots>& slices, const Buffer& output,
                  const std::vector<int>& owners = {0});
  void state_space(const Buffer& input, const Buffer& steps, const Buffer& constants,
                   DeltaShape shape, float least_step, float most_step,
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
  States view_heads(const Buffer& input, const DeltaShape& shape, const std::vector<Slots>& slices,
                    const std::vector<int>& owners, const Buffer& output);
  void use_pages(int blocks, int block_size, int group);
  void check(const Batch& batch) const;
  void check_states(const Segment& segment) const;

  Runtime& runtime_;
  const int max_rows_;
  std::deque<Job> jobs_;

  static constexpr int kUnlimited = std::numeric_limits<int>::max();
  int index_limit_ = kUnlimited, position_limit_ = kUnlimited, block_limit_ = kUnlimited;
  int block_size_ = 0, groups_ = 0, state_slots_ = 0;
  bool needs_segments_ = false, sees_ahead_ = false;

  const Batch* batch_ = nullptr;
  std::vector<Place> places_;
  LayerInputs inputs_;
  AdapterRunner adapters_;
  LinearRunner linear_;
  ExpertsRunner experts_;
  AttentionRunner attention_;
  LatentRunner latent_;
  RecurrentRunner recurrent_;
};

}  // namespace paddock
