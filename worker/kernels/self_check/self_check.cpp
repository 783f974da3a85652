#include "self_check/self_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <span>

#include "math/number_formats.h"
#include "self_check/faults.h"

namespace paddock {
namespace {

using Values = std::span<float>;

constexpr const char* kFormatNames[] = {"bf16", "f16", "f32", "int8", "int4", "offset4", "fp4"};

// Of a result's root mean square. A set may round operands to eight bits, which comes to about a
// third of the second; one product lost from a sum comes to several times as much.
constexpr float kUnrounded = 1e-4f, kRounded = 0.04f;

// One kernel's operands, made up. Each method gives the results of the kernels that it is handed.
class Operands {
 public:
  // The memory is the caller's, so that a fault leaks nothing.
  static constexpr size_t kBytes = 1 << 20;
  explicit Operands(std::byte* memory) : unused_(memory) {}

 protected:
  template <class T>
  std::span<T> zeros(size_t count) {
    unused_ += -reinterpret_cast<uintptr_t>(unused_) % 64;
    const std::span span(reinterpret_cast<T*>(unused_), count);
    std::ranges::fill(span, T{});
    unused_ += span.size_bytes();
    return span;
  }

  float uniform() { return random_() * 0x1p-30f - 1; }

  Values uniform(size_t count) {
    const Values values = zeros<float>(count);
    for (float& value : values) value = uniform();
    return values;
  }

  std::minstd_rand random_;

 private:
  std::byte* unused_;
};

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

// The last tokens of a sequence, whose windows reach back into the span before.
class Attention : Operands {
  static constexpr int kTokens = 6, kHeads = 3, kHeadSize = 40, kPaddedHead = 48, kWindow = 41;
  static constexpr int kLength = kSpan + 21, kFirst = kLength - kTokens;
  static constexpr int kOldest = kFirst + 1 - kWindow, kTiles = kLength / kLanes + 1;
  static constexpr int kWidth = kHeads * kHeadSize;

 public:
  Attention(std::byte* memory, Format format) : Operands(memory), format_(format) {}

  Values whole(const KernelSet& kernels) {
    const AttentionKernel& kernel = kernels.attention[static_cast<int>(format_)];
    const AttentionTask task = start();
    store(kernel, task.cache, kOldest, kLength);
    kernel.attend(task);
    return {task.output, kTokens * kWidth};
  }

  // A token at a time, and a span at a time.
  Values in_pieces(const KernelSet& kernels) {
    const AttentionKernel& kernel = kernels.attention[static_cast<int>(format_)];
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
    task.window = kWindow;
    task.end_span = 2;
    return task;
  }

  void store(const AttentionKernel& kernel, const HeadCache& cache, int first, int end) const {
    for (int position = first; position < end; ++position) {
      kernel.store_key(cache, position, &keys_[(position - kOldest) * kHeadSize]);
      kernel.store_value(cache, position, &values_[(position - kOldest) * kHeadSize]);
    }
  }

  const Format format_;
  const Values queries_ = uniform(kTokens * kWidth);
  const Values keys_ = uniform((kLength - kOldest) * kHeadSize), values_ = uniform(keys_.size());
};

// Each kernel adds a row or two to the results.
class RowWise : Operands {
  static constexpr int kWidth = kSlab, kRagged = 54;

 public:
  using Operands::Operands;

  Values whole(const KernelSet& kernels) {
    const Values results = zeros<float>(14 * kWidth);
    float* next = results.data();
    const auto take = [&](int rows = 1) { return (next += rows * kWidth) - rows * kWidth; };
    const float *a = inputs_.data(), *b = a + kWidth, *c = b + kWidth;
    kernels.normalize(a, b, nullptr, take(), kRagged, 1e-5f);
    kernels.normalize(a, b, c, take(), kRagged, 1e-5f);
    kernels.rotate(a, take(), b, kRagged);
    for (int kind = 0; kind <= static_cast<int>(Pointwise::soft_cap); ++kind) {
      kernels.pointwise(static_cast<Pointwise>(kind), a, b, 1, 2, take(), kWidth);
    }
    results.back() = kernels.exponentiate(a, take(), kRagged, kernels.maximum(a, kRagged), 3);
    kernels.convolve({a, kWidth, take(2), kWidth, 2}, b, kWidth, 2, zeros<float>(kWidth).data());
    kernels.delta_rule({a, kWidth, take(2), kWidth, 2}, {0, 8, 16, 8, 40, c, c + 2, 1, 0.5f, 0},
                       zeros<float>(8 * 2 * kStateColumns).data());
    return results;
  }

 private:
  const Values inputs_ = uniform(3 * kWidth);
};

bool agree(Values actual, Values wanted, float tolerance) {
  float squares = 0;
  for (float value : wanted) squares += value * value;
  const float most = tolerance * std::sqrt(squares / wanted.size());
  return std::ranges::equal(actual, wanted,
                            [&](float a, float b) { return std::abs(a - b) <= most; });
}

template <class Probe>
const char* compare(Probe probe, const KernelSet& kernels, float tolerance) {
  const Values actual = probe.whole(kernels);
  if (!agree(actual, probe.whole(kPortable), tolerance)) return "disagrees with the portable one";
  if constexpr (requires { probe.in_pieces(kernels); }) {
    if (!std::ranges::equal(actual, probe.in_pieces(kernels))) return "depends on the batch";
  }
  return nullptr;
}

template <class Probe>
std::string try_kernel(const std::string& name, const KernelSet& kernels, float tolerance,
                       auto... format) {
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(Operands::kBytes);
  const char* defect = nullptr;
  const int signal =
      catch_fault([&] { defect = compare(Probe(memory.get(), format...), kernels, tolerance); });
  if (signal) return name + " faults (" + strsignal(signal) + ")";
  return defect ? name + " " + defect : "";
}

}  // namespace

std::string find_defect(const KernelSet& kernels) {
  std::string defect = try_kernel<RowWise>("a row-wise kernel", kernels, kUnrounded);
  for (size_t index = 0; defect.empty() && index < std::size(kernels.linear); ++index) {
    const auto format = static_cast<Format>(index);
    const float tolerance = format == Format::f32 ? kUnrounded : kRounded;
    const std::string the = std::string("the ") + kFormatNames[index];
    defect = try_kernel<Linear>(the + " linear kernel", kernels, tolerance, format);
    if (defect.empty() && index < std::size(kernels.attention)) {
      defect = try_kernel<Attention>(the + " attention kernel", kernels, tolerance, format);
    }
  }
  return defect;
}

}  // namespace paddock
