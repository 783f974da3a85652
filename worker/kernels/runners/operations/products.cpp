// A Program's operations with weights.
#include "runners/program.h"

namespace paddock {

void Program::linear(const Buffer& input, const Matrix& weights, Activation activation,
                     const Buffer* residual, const Buffer& output) {
  require_rows(input, output, weights.outputs);
  require(input.width == weights.inputs, "the input does not fit the weights");
  require(weights.gated || activation.kind < Activation::Kind::limited_silu,
          "this activation needs a gated matrix");
  if (residual) require_rows(*residual, output, residual->width);

  const LayerInput& rows = inputs_.add(input, weights, max_rows_);
  if (rows.is_prepared()) add(rows.step(weights));
  const LinearOperands operands{&rows, activation, residual ? residual->data : nullptr, output};
  Job& job = open_job();
  for (auto earlier = jobs_.rbegin() + 1; earlier != jobs_.rend() && earlier->next.empty();
       ++earlier) {
    earlier->next = weights.shards;
  }
  job.run = [=, this](Job& job) {
    job.before.start(runtime_.pool, batch_->rows());
    LinearOperands own = operands;
    if (adapters_.shrink(input, weights, job.before)) own.adapters = &adapters_;
    linear_.run(own, weights, batch_->rows(), job.before, job.after);
  };
  job.after.open(input, output, weights.gated ? kGroup : 0,
                 divide_up(max_rows_, rows.kernel.tile_rows));
}

void Program::experts(const Buffer& input, const Buffer& scores, const Experts& experts,
                      const Buffer* residual, const Buffer& output) {
  ExpertsRunner::Layer* layer = &experts_.add(experts, input, inputs_, max_rows_);
  require_rows(input, output, experts.down[0].outputs);
  require_rows(scores, output, input.width);
  const int given = experts.routing.is_given ? experts.routing.active : 0;
  require(scores.width == std::ssize(experts.down) + given,
          "there must be one score for each expert");
  if (residual) require_rows(*residual, output, residual->width);
  const auto route = [=, this](int row, int, int) { experts_.route(*layer, row, scores.row(row)); };
  add({route, scores, nullptr, static_cast<int>(scores.stride)});
  add_after_all_rows([=, this](Job&) { experts_.run(*layer, batch_->rows()); });
  const float* added = residual ? residual->data : nullptr;
  add(output, [=, this](int row) {
    experts_.combine(*layer, row, added ? added + row * output.stride : nullptr, output.row(row));
  });
}

void Program::grouped_linear(const Buffer& input, const std::vector<Matrix>& weights,
                             const Buffer& output) {
  require(!weights.empty(), "there are no groups");
  for (const Matrix& one : weights) {
    require(!one.gated && !one.input_order && one.layout.format == weights[0].layout.format &&
                size_t{1} * one.slabs * kSlab * weights.size() == size_t(input.width) &&
                one.outputs == weights[0].outputs,
            "the groups do not fit the input");
  }
  require_rows(input, output, round_up(weights[0].outputs, kSlab) * weights.size());
  const LayerInput& rows = inputs_.add(input, weights[0], max_rows_);
  if (rows.is_prepared()) add(rows.step(weights[0]));
  const LinearOperands operands{&rows, {}, nullptr, output};
  open_job().run = [=, this](Job& job) {
    std::vector<WeightedRows> shares;
    for (const Matrix& one : weights) {
      shares.push_back({&one, 0, batch_->rows(), static_cast<int>(shares.size())});
    }
    job.before.start(runtime_.pool, batch_->rows());
    linear_.run("linear", operands, shares, job.before, job.after);
  };
}

}  // namespace paddock
