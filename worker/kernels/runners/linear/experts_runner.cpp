#include "runners/linear/experts_runner.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace paddock {

void ExpertsRunner::reserve(const Experts& experts, int max_rows) {
  const int count = experts.down.size();
  require(count > 0 && std::ssize(experts.gate_up) == count, "each expert needs two matrices");
  require(experts.routing.active > 0 && experts.routing.active <= count &&
              experts.routing.active < (1 << 30) / max_rows,
          "the number of active experts is out of range");
  require(experts.routing.scales.empty() || std::ssize(experts.routing.scales) == count,
          "there must be one scale for each expert");
  const Routing& routing = experts.routing;
  require(routing.biases.empty() || std::ssize(routing.biases) == count,
          "there must be one bias for each expert");
  require(routing.open_groups > 0 && routing.open_groups <= routing.groups &&
              count % routing.groups == 0,
          "the groups do not fit the experts");
  require(experts.up.empty() || std::ssize(experts.up) == count, "an expert lacks a matrix");
  for (const std::vector<Matrix>* all : {&experts.gate_up, &experts.up, &experts.down}) {
    for (const Matrix& one : *all) {
      require(one.layout.format == all->front().layout.format, "the experts' formats differ");
    }
  }
  const int places = max_rows * experts.routing.active;
  if (!grouped_) {
    grouped_.emplace(runtime_, places, experts.down[0].outputs);
    inner_.emplace(runtime_, places, experts.down[0].inputs);
    likelihoods_.emplace(runtime_, max_rows, count);
    choices_.resize(places);
    rows_.resize(places);
  }
  require(places == grouped_->rows && count == likelihoods_->width, "the layers' experts differ");
  for (int expert = 0; expert < count; ++expert) {
    const Matrix &gate_up = experts.gate_up[expert], &down = experts.down[expert];
    const Matrix& up = experts.up.empty() ? gate_up : experts.up[expert];
    require((!gate_up.gated || experts.up.empty()) && gate_up.gated == experts.gate_up[0].gated &&
                gate_up.inputs == grouped_->width && gate_up.outputs == inner_->width &&
                up.gated == gate_up.gated && up.inputs == gate_up.inputs &&
                up.outputs == gate_up.outputs && !down.gated && down.inputs == inner_->width &&
                down.outputs == grouped_->width,
            "the experts' shapes differ");
  }
}

ExpertsRunner::Layer& ExpertsRunner::add(const Experts& experts, const Buffer& input,
                                         LayerInputs& inputs, int max_rows) {
  reserve(experts, max_rows);
  require(input.width == grouped_->width, "the input does not fit the experts");
  const bool is_apart = !experts.up.empty();
  const bool orders_input = is_apart || std::ranges::any_of(experts.gate_up, &Matrix::input_order);
  // Where a matrix is not gated, a piece may end within a group.
  const bool orders_inner =
      !experts.gate_up[0].gated || std::ranges::any_of(experts.down, &Matrix::input_order);
  const int places = grouped_->rows;
  const LayerInput& outer = inputs.add(input, experts.gate_up[0], orders_input ? places : max_rows);
  const LayerInput* up = is_apart ? &inputs.add(input, experts.up[0], places) : nullptr;
  const LayerInput& inner = inputs.add(*inner_, experts.down[0], places);
  Layer& layer =
      layers_.emplace_back(Layer{experts, &outer, up, &inner, orders_input, orders_inner});
  layer.after_gate_up.open(input, *inner_, kGroup);
  if (inner.is_prepared() && !layer.orders_inner) {
    layer.after_gate_up.try_to_add(inner.step(experts.down[0]));
  }
  return layer;
}

void ExpertsRunner::run(Layer& layer, int rows) {
  const Experts& experts = layer.experts;
  group(rows, experts.routing.active, experts.down.size());
  const Activation first = layer.up ? Activation{} : experts.activation;
  multiply(experts.gate_up, {layer.input, first, nullptr, *inner_, rows_.data()},
           layer.orders_input, layer.after_gate_up);
  if (layer.up) {
    multiply(experts.up, {layer.up, experts.activation, nullptr, *inner_, rows_.data(), true}, true,
             no_epilogue_);
  }
  multiply(experts.down, {layer.inner, {}, nullptr, *grouped_}, layer.orders_inner, no_epilogue_);
}

// A row's experts are summed in its own order, best first, whatever other rows chose.
void ExpertsRunner::combine(const Layer& layer, int row, const float* residual,
                            float* __restrict output) const {
  const int active = layer.experts.routing.active;
  const size_t width = grouped_->stride;
  residual ? std::copy_n(residual, width, output) : std::fill_n(output, width, 0.0f);
  for (const Choice choice : std::span(choices_).subspan(row * active, active)) {
    const float* result = grouped_->row(choice.place);
    for (size_t i = 0; i < width; ++i) output[i] += choice.share * result[i];
  }
}

// Keeps the best so far in order. A tie goes to the lower index, and a NaN displaces nothing.
void ExpertsRunner::choose_best(std::span<const float> merits, std::span<Choice> choices) {
  const int wanted = choices.size();
  for (int index = 0; index < std::ssize(merits); ++index) {
    int rank = std::min(index, wanted);
    for (; rank > 0 && merits[index] > merits[choices[rank - 1].expert]; --rank) {
      if (rank < wanted) choices[rank] = choices[rank - 1];
    }
    if (rank < wanted) choices[rank].expert = index;
  }
}

void ExpertsRunner::close_groups(const Routing& routing, std::span<float> merits) {
  thread_local std::vector<float> worths;
  thread_local std::vector<Choice> ranked;
  const size_t size = merits.size() / routing.groups;
  worths.assign(routing.groups, 0);
  ranked.resize(std::min<size_t>(2, size));
  for (int group = 0; group < routing.groups; ++group) {
    choose_best(merits.subspan(group * size, size), ranked);
    for (const Choice& one : ranked) worths[group] += merits[group * size + one.expert];
  }
  ranked.resize(routing.groups);
  choose_best(worths, ranked);
  for (const Choice& closed : std::span(ranked).subspan(routing.open_groups)) {
    std::ranges::fill(merits.subspan(closed.expert * size, size), -INFINITY);
  }
}

void ExpertsRunner::route(const Layer& layer, int row, const float* scores) {
  const Experts& experts = layer.experts;
  if (layer.input->is_prepared() && !layer.orders_input) {
    layer.input->write(row, 0, grouped_->stride, experts.gate_up[0], row);
  }
  const Routing& routing = experts.routing;
  const KernelSet& kernels = runtime_.kernels;
  const int count = experts.down.size();
  const std::span choices = std::span(choices_).subspan(row * routing.active, routing.active);
  float* likelihoods = likelihoods_->row(row);
  float total = 1;
  if (routing.scoring == Routing::Scoring::softmax) {
    total = kernels.exponentiate(scores, likelihoods, count, kernels.maximum(scores, count), 1.0f);
  } else if (routing.scoring == Routing::Scoring::sigmoid) {
    kernels.pointwise(Pointwise::sigmoid, scores, scores, 1, 1.0f, likelihoods, count);
  } else {
    for (int i = 0; i < count; ++i) {
      const double score = scores[i];
      likelihoods[i] = std::sqrt(score > 20 ? score : std::log1p(std::exp(score)));
    }
  }
  if (routing.is_given) {
    for (int rank = 0; rank < routing.active; ++rank) {
      choices[rank].expert = std::clamp<int>(scores[count + rank], 0, count - 1);
    }
  } else if (routing.biases.empty() && routing.groups == 1) {
    choose_best(std::span(scores, count), choices);
  } else {
    thread_local std::vector<float> merits;
    merits.resize(count);
    for (int i = 0; i < count; ++i) {
      merits[i] = likelihoods[i] / total + (routing.biases.empty() ? 0 : routing.biases[i]);
    }
    if (routing.open_groups < routing.groups) close_groups(routing, merits);
    choose_best(merits, choices);
  }
  if (routing.renormalize) {
    total = 1e-20f;
    for (const Choice& choice : choices) total += likelihoods[choice.expert];
  }
  for (Choice& choice : choices) {
    choice.share = likelihoods[choice.expert] / total;
    if (!routing.scales.empty()) choice.share *= routing.scales[choice.expert];
  }
}

void ExpertsRunner::group(int rows, int active, int experts) {
  const std::span choices = std::span(choices_).first(rows * active);
  ends_.assign(experts, 0);
  for (const Choice& choice : choices) ++ends_[choice.expert];
  std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), 0);
  for (int row = 0; row < rows; ++row) {
    for (Choice& choice : choices.subspan(row * active, active)) {
      rows_[choice.place = ends_[choice.expert]++] = row;
    }
  }
}

void ExpertsRunner::multiply(const std::vector<Matrix>& weights, LinearOperands operands,
                             bool has_orders, Epilogue& after) {
  shares_.clear();
  for (int expert = 0, first = 0; expert < std::ssize(ends_); first = ends_[expert++]) {
    if (ends_[expert] > first) shares_.push_back({&weights[expert], first, ends_[expert]});
  }
  if (has_orders && operands.input->is_prepared()) {
    const int* rows = std::exchange(operands.input_rows, nullptr);
    const auto prepare = [&](int place) {
      const Matrix& own =
          *std::ranges::upper_bound(shares_, place, {}, &WeightedRows::end)->weights;
      operands.input->write(rows ? rows[place] : place, 0, own.slabs * kSlab, own, place);
    };
    runtime_.pool.run(ends_.back(), prepare, "rows");
  }
  linear_.run("experts", operands, shares_, no_prologue_, after);
}

}  // namespace paddock
