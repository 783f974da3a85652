// A mixture of experts: groups the rows by expert, and reads only the experts in use. Every team
// has a part of each, since whole experts would load the teams unevenly.
#pragma once

#include <optional>

#include "runners/linear/linear_runner.h"

namespace paddock {

// How a row's scores become its experts and their shares.
struct Routing {
  enum class Scoring { softmax, sigmoid, sqrt_softplus };
  int active;               // how many experts a row goes through
  bool renormalize = true;  // their shares are scaled to add up to one
  Scoring scoring = Scoring::softmax;
  std::vector<float> scales = {};  // one more factor for each expert's share, or none
  std::vector<float> biases = {};  // added to the shares for choosing only, or none
  // The experts are in equal groups, of which only those with the best two experts are open.
  int groups = 1, open_groups = 1;
  bool is_given = false;  // a row's scores are followed by the numbers of its experts
};

struct Experts {
  std::vector<Matrix> gate_up, down;  // the first need not be gated
  Activation activation;
  Routing routing;
  std::vector<Matrix> up = {};  // if it differs from the gate in layout; gate_up is then the gate
};

// A mixture runs as route() on each row, then run(), then combine() on each row.
class ExpertsRunner {
 public:
  struct Layer {
    Experts experts;
    const LayerInput *input, *up, *inner;
    // If experts take their inputs in orders of their own, each needs its own prepared rows.
    bool orders_input, orders_inner;
    Epilogue after_gate_up = {};
  };

  ExpertsRunner(Runtime& runtime, LinearRunner& linear) : runtime_(runtime), linear_(linear) {}

  // All layers share one set of buffers, so their experts must have one shape.
  Layer& add(const Experts& experts, const Buffer& input, LayerInputs& inputs, int max_rows);
  void route(const Layer& layer, int row, const float* scores);
  void run(Layer& layer, int rows);
  void combine(const Layer& layer, int row, const float* residual, float* output) const;

 private:
  struct Choice {
    int expert;
    float share;
    int place;  // its row among those that are grouped by expert
  };

  void reserve(const Experts& experts, int max_rows);
  static void close_groups(const Routing& routing, std::span<float> merits);
  static void choose_best(std::span<const float> merits, std::span<Choice> choices);
  void group(int rows, int active, int experts);
  void multiply(const std::vector<Matrix>& weights, LinearOperands operands, bool has_orders,
                Epilogue& after);

  Runtime& runtime_;
  LinearRunner& linear_;
  std::deque<Layer> layers_;
  std::optional<Buffer> grouped_, inner_, likelihoods_;
  std::vector<Choice> choices_;
  std::vector<int> rows_;  // by place
  std::vector<int> ends_;  // of each expert's places
  std::vector<WeightedRows> shares_;
  Prologue no_prologue_;
  Epilogue no_epilogue_;
};

}  // namespace paddock
