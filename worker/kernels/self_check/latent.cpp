#include "self_check/probe.h"

namespace paddock::self_check {
namespace {

// More rows than a vector has lanes, over two spans.
class Latent : Operands {
  static constexpr int kRows = 18, kEntries = kLatentSpan + 5, kValue = 20, kKey = 8;

 public:
  Latent(std::byte* memory, int bits) : Operands(memory), form_{kValue, kKey, bits} {}

  Values whole(const KernelSet& kernels) {
    const std::byte* entries[kEntries];
    for (int i = 0; i < kEntries; ++i) {
      std::byte* entry = zeros<std::byte>(entry_bytes(form_)).data();
      kernels.latent.store(form_, &values_[3 * i], &values_[3 * i + kValue], entry);
      entries[i] = entry;
    }
    const Values results = zeros<float>(kRows * kValue);
    LatentRow rows[kRows];
    for (int r = 0; r < kRows; ++r) {
      rows[r] = {&values_[r], &values_[50 + r], &results[r * kValue], kEntries - r, 0.5f};
    }
    std::byte* scratch = zeros<std::byte>(latent_scratch_bytes(form_)).data();
    const LatentKernel& kernel =
        form_.value_bits == 32 ? kernels.latent.of_floats : kernels.latent.of_levels;
    kernel.attend({form_, entries, 0, kEntries, rows, kRows, 0.5f, scratch, nullptr});
    return results;
  }

 private:
  const EntryForm form_;
  const Values values_ = uniform(3 * kEntries + kValue + kKey);
};

}  // namespace

std::string find_latent_defect(const KernelSet& kernels) {
  const std::string defect = try_kernel<Latent>("the f32 latent kernel", kernels, kUnrounded, 32);
  return defect.empty() ? try_kernel<Latent>("the latent kernel", kernels, kRounded, 16) : defect;
}

}  // namespace paddock::self_check
