#include "math/number_formats.h"
#include "self_check/probe.h"

namespace paddock::self_check {
namespace {

constexpr const char* kFormatNames[] = {"bf16", "f16", "f32", "int8", "int4", "offset4", "fp4"};

class Linear : Operands {
  // More rows than any set's tile, and enough for it to unpack its weights.
  static constexpr int kRows = 49, kSlabs = 2, kInputs = kSlabs * kSlab;

 public:
  Linear(std::byte* memory, Format format) : Operands(memory), format_(format) {
    weights_ = zeros<std::byte>(kStreams * kSlabs * slab_bytes(format));
    for (size_t at = 0; at < weights_.size(); at += 2) {
      const bool is_header = static_cast<int>(at % slab_bytes(format)) < header_bytes(format);
      // The top of an f32 is a bf16, and any bits will do for the rest.
      const uint16_t bits = is_header                 ? to_f16(1 + uniform() / 2)
                            : value_bits(format) < 16 ? random_()
                            : format == Format::f16   ? to_f16(uniform())
                                                      : to_bf16(uniform());
      std::memcpy(&weights_[at], &bits, 2);
    }
  }

  Values whole(const KernelSet& kernels) {
    const LinearKernel& kernel = kernels.linear[static_cast<int>(format_)];
    const LinearTask task = start(kernel);
    kernel.multiply(task);
    return {task.output, kRows * kSlab};
  }

  // In batches of several sizes, a slab at a time.
  Values in_pieces(const KernelSet& kernels) {
    const LinearKernel& kernel = kernels.linear[static_cast<int>(format_)];
    const LinearTask all = start(kernel);
    LinearTask task = all;
    task.carried = zeros<float>((kRows + kMaxTileRows) * kSlab).data();
    task.slabs = 1;
    task.end_row = 0;
    for (int rows : {1, 2, 3, 4, 5, kRows - 15}) {
      task.first_row = task.end_row;
      task.end_row += rows;
      for (int slab = 0; slab < kSlabs; ++slab) {
        task.input = all.input + slab * kernel.input_slab_bytes;
        task.weights = all.weights + slab * slab_bytes(format_);
        task.is_first = slab == 0;
        task.is_last = slab == kSlabs - 1;
        kernel.multiply(task);
      }
    }
    return {task.output, kRows * kSlab};
  }

 private:
  LinearTask start(const LinearKernel& kernel) {
    LinearTask task{};
    task.input = std::as_bytes(inputs_).data();
    task.input_stride = kSlabs * kernel.input_slab_bytes;
    if (kernel.prepare) {
      const auto prepared = zeros<std::byte>((kRows + kMaxTileRows) * task.input_stride);
      kernel.prepare(inputs_.data(), prepared.data(), inputs_.size() / kGroup);
      task.input = prepared.data();
    }
    task.weights = weights_.data();
    task.panel_stride = weights_.size() / kStreams;
    task.slabs = kSlabs;
    task.output = zeros<float>(kRows * kSlab).data();
    task.output_stride = kSlab;
    task.end_row = kRows;
    task.panels = kStreams;
    return task;
  }

  const Format format_;
  const Values inputs_ = uniform(kRows * kInputs);
  std::span<std::byte> weights_;
};

}  // namespace

std::string find_linear_defect(const KernelSet& kernels) {
  std::string defect;
  for (size_t index = 0; defect.empty() && index < std::size(kernels.linear); ++index) {
    const auto format = static_cast<Format>(index);
    defect = try_kernel<Linear>(std::string("the ") + kFormatNames[index] + " linear kernel",
                                kernels, format == Format::f32 ? kUnrounded : kRounded, format);
  }
  return defect;
}

}  // namespace paddock::self_check
