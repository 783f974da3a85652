#include "math/number_formats.h"
#include "self_check/probe.h"

namespace paddock::self_check {
namespace {

// With a header that has as many steps and offsets as the format, all made from its f16s.
Layout layout_for(Format format) {
  using enum Encoding;
  const FormatInfo& info = info_of(format);
  if (format >= Format::coded) return layout_of(info.parts == 1 ? tq2_0 : iq2_xs);
  if (!has_headers(format)) return layout_of(static_cast<Encoding>(format));
  constexpr Encoding kHeaders[2][2] = {{q4_0, q4_k}, {q6_k, q2_k}};
  Layout layout = layout_of(kHeaders[info.parts - 1][info.has_offsets]);
  layout.format = format;
  return layout;
}

class Linear : Operands {
  // More rows than any set's tile, and enough for it to unpack its weights.
  static constexpr int kRows = 49;

 public:
  // Integers' kernels share what carries sums from band to band, so two of them try that.
  Linear(std::byte* memory, Format format)
      : Operands(memory),
        layout_(layout_for(format)),
        slabs_(format >= Format::coded  ? kBlockSlabs
               : format <= Format::int6 ? kBlockSlabs + 1
                                        : 1) {
    const std::span grid = zeros<uint16_t>(form_of(layout_.encoding).grid_entries);
    for (uint16_t& entry : grid) entry = random_();
    layout_.grid = grid.data();
    // No set rounds these: each run has one 127, beside a zero. Its place moves from row to row.
    for (float& input : inputs_) input = std::round(7 * input) / 128;
    for (size_t first = 0; first < inputs_.size(); first += kLanes) {
      const size_t at = first + (first / (slabs_ * kSlab) + first / kLanes * 2) % kLanes;
      inputs_[at] = std::copysign(127.0f / 128, uniform());
      inputs_[at ^ 1] = 0;
    }
    weights_ = zeros<std::byte>(kStreams * panel_bytes());
    for (size_t at = 0; at < weights_.size(); at += 2) {
      const int line = at % panel_bytes() % bytes_of(layout_, kBlockSlabs) / kLineBytes;
      // The top of an f32 is a bf16, and any bits will do for the rest.
      const uint16_t bits = line < layout_.header_lines ? to_f16(1 + uniform() / 2)
                            : has_headers(format)       ? random_()
                            : format == Format::f16     ? to_f16(uniform())
                                                        : to_bf16(uniform());
      std::memcpy(&weights_[at], &bits, 2);
    }
  }

  Values whole(const KernelSet& kernels) {
    const LinearKernel& kernel = kernels.linear.by_format[static_cast<int>(layout_.format)];
    const LinearTask task = start(kernel, kernels.reader);
    kernel.multiply(task);
    return {task.output, kRows * kSlab};
  }

  // In batches of several sizes, a block at a time.
  Values in_pieces(const KernelSet& kernels) {
    const LinearKernel& kernel = kernels.linear.by_format[static_cast<int>(layout_.format)];
    const LinearTask all = start(kernel, kernels.reader);
    LinearTask task = all;
    task.carried = zeros<float>((kRows + kMaxTileRows) * kSlab).data();
    task.end_row = 0;
    for (int rows : {1, 2, 3, 4, 5, kRows - 15}) {
      task.first_row = task.end_row;
      task.end_row += rows;
      for (int slab = 0; slab < slabs_; slab += kBlockSlabs) {
        task.slabs = std::min(kBlockSlabs, slabs_ - slab);
        task.input = all.input + slab * kernel.input_slab_bytes;
        task.weights = all.weights + bytes_of(layout_, slab);
        task.is_first = slab == 0;
        task.is_last = slab + task.slabs == slabs_;
        kernel.multiply(task);
      }
    }
    return {task.output, kRows * kSlab};
  }

 private:
  LinearTask start(const LinearKernel& kernel, const BlockReader& reader) {
    LinearTask task{};
    task.layout = &layout_;
    task.reader = &reader;
    task.input = std::as_bytes(inputs_).data();
    task.input_stride = slabs_ * kernel.input_slab_bytes;
    if (kernel.prepare) {
      const auto prepared = zeros<std::byte>((kRows + kMaxTileRows) * task.input_stride);
      kernel.prepare(inputs_.data(), prepared.data(), inputs_.size() / kGroup);
      task.input = prepared.data();
    }
    task.weights = weights_.data();
    task.panel_stride = panel_bytes();
    task.slabs = slabs_;
    task.output = zeros<float>(kRows * kSlab).data();
    task.output_stride = kSlab;
    task.end_row = kRows;
    task.panels = kStreams;
    return task;
  }

  size_t panel_bytes() const { return bytes_of(layout_, slabs_); }

  Layout layout_;
  const int slabs_;
  const Values inputs_ = uniform(kRows * slabs_ * kSlab);
  std::span<std::byte> weights_;
};

}  // namespace

std::string find_linear_defect(const KernelSet& kernels) {
  std::string defect;
  for (int index = 0; defect.empty() && index < kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    defect = try_kernel<Linear>(std::string("the ") + kFormats[index].name + " linear kernel",
                                kernels, format == Format::f32 ? kUnrounded : kRounded, format);
  }
  return defect;
}

}  // namespace paddock::self_check
