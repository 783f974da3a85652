#include "self_check/self_check.h"

#include "self_check/probe.h"

namespace paddock {
namespace {

using namespace self_check;

// Each kernel adds a row or two to the results.
class RowWise : Operands {
  static constexpr int kWidth = kSlab, kRagged = 54;

 public:
  using Operands::Operands;

  Values whole(const KernelSet& kernels) {
    const Values results = zeros<float>(21 * kWidth);
    float* next = results.data();
    const auto take = [&](int rows = 1) { return (next += rows * kWidth) - rows * kWidth; };
    const float *a = inputs_.data(), *b = a + kWidth, *c = b + kWidth;
    kernels.normalize(a, b, nullptr, take(), kRagged, 1e-5f);
    kernels.normalize(a, b, c, take(), kRagged, 1e-5f);
    kernels.rotate(a, take(), b, kRagged);
    for (int kind = 0; kind <= static_cast<int>(Pointwise::at_least); ++kind) {
      kernels.pointwise(static_cast<Pointwise>(kind), a, b, 1, 2, take(), kWidth);
    }
    results.back() = kernels.exponentiate(a, take(), kRagged, kernels.maximum(a, kRagged), 3);
    kernels.convolve({a, kWidth, take(2), kWidth, 2}, a, kWidth, 2, zeros<float>(kWidth).data());
    kernels.delta_rule({a, kWidth, take(2), kWidth, 2}, {0, 8, 16, 8, 40, c, c + 2, 1, 0.5f, b},
                       zeros<float>(8 * 2 * kStateColumns).data());
    kernels.state_space({a, kWidth, take(2), kWidth, 2}, {0, 8, 16, 8, 40, c, 1, 0.5f, 0, 1, 0, 9},
                        zeros<float>(8 * 2 * kStateColumns).data());
    return results;
  }

 private:
  const Values inputs_ = uniform(3 * kWidth);
};

}  // namespace

std::string find_defect(const KernelSet& kernels) {
  std::string defect = try_kernel<RowWise>("a row-wise kernel", kernels, kUnrounded);
  if (defect.empty()) defect = find_linear_defect(kernels);
  if (defect.empty()) defect = find_attention_defect(kernels);
  if (defect.empty()) defect = find_latent_defect(kernels);
  return defect;
}

}  // namespace paddock
