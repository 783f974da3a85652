#include "self_check/probe.h"

namespace paddock::self_check {
namespace {

// The last tokens of a sequence, whose windows reach back into the span before.
class Attention : Operands {
  static constexpr int kTokens = 6, kHeads = 3, kHeadSize = 40, kPaddedHead = 48, kWindow = 41;
  static constexpr int kLength = kSpan + 21, kFirst = kLength - kTokens;
  static constexpr int kOldest = kFirst + 1 - kWindow, kTiles = kLength / kLanes + 1;
  static constexpr int kWidth = kHeads * kHeadSize;

 public:
  Attention(std::byte* memory, KvFormat format) : Operands(memory), format_(format) {}

  Values whole(const KernelSet& kernels) {
    const AttentionKernel& kernel = kernels.attention.by_format[static_cast<int>(format_)];
    const AttentionTask task = start();
    store(kernel, task.cache, kOldest, kLength);
    kernel.attend(task);
    return {task.output, kTokens * kWidth};
  }

  // A token at a time, and a span at a time.
  Values in_pieces(const KernelSet& kernels) {
    const AttentionKernel& kernel = kernels.attention.by_format[static_cast<int>(format_)];
    AttentionTask task = start();
    task.rows = kHeads;
    task.partial_stride = task.end_span * (kPaddedHead + kLanes);
    task.partials = zeros<float>(kHeads * task.partial_stride).data();
    store(kernel, task.cache, kOldest, kFirst);
    for (int position = kFirst; position < kLength; ++position, task.first_row += kHeads) {
      store(kernel, task.cache, position, position + 1);
      for (AttentionTask part = task; part.first_span < task.end_span; ++part.first_span) {
        part.end_span = part.first_span + 1;
        kernel.attend(part);
        part.partials += kPaddedHead + kLanes;
      }
      kernel.finish(task);
    }
    return {task.output, kTokens * kWidth};
  }

 private:
  AttentionTask start() {
    const size_t tile_bytes = kv_tile_bytes(format_, kPaddedHead);
    const auto cache = zeros<std::byte>((kTiles - kOldest / kLanes) * tile_bytes);
    std::ranges::fill(cache, std::byte{0xFF});  // NaN, in whatever is not stored
    const auto blocks = zeros<int32_t>(kTiles);
    for (int tile = kOldest / kLanes; tile < kTiles; ++tile) blocks[tile] = kTiles - 1 - tile;
    AttentionTask task{};
    task.cache = {cache.data(), tile_bytes, 1, kHeadSize, kPaddedHead, blocks.data()};
    task.queries = queries_.data();
    task.output = zeros<float>(kTokens * kWidth).data();
    task.query_stride = task.output_stride = kWidth;
    task.group = kHeads;
    task.first_position = kFirst;
    task.rows = kTokens * kHeads;
    task.scale = 0.3f;
    task.mask.window = kWindow;
    task.end_span = 2;
    return task;
  }

  void store(const AttentionKernel& kernel, const HeadCache& cache, int first, int end) const {
    for (int position = first; position < end; ++position) {
      kernel.store_key(cache, position, &keys_[(position - kOldest) * kHeadSize]);
      kernel.store_value(cache, position, &values_[(position - kOldest) * kHeadSize]);
    }
  }

  const KvFormat format_;
  const Values queries_ = uniform(kTokens * kWidth);
  const Values keys_ = uniform((kLength - kOldest) * kHeadSize), values_ = uniform(keys_.size());
};

}  // namespace

std::string find_attention_defect(const KernelSet& kernels) {
  std::string defect;
  for (int index = 0; defect.empty() && index < kKvFormats; ++index) {
    const auto format = static_cast<KvFormat>(index);
    defect =
        try_kernel<Attention>(std::string("the ") + kKvFormatNames[index] + " attention kernel",
                              kernels, format == KvFormat::f32 ? kUnrounded : kRounded, format);
  }
  return defect;
}

}  // namespace paddock::self_check
