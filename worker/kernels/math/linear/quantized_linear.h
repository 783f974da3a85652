// Linear layers on int8 and int4 weights. Inputs are quantized too, in groups that belong to one
// token. Each group's dot product is exact in integers, and the groups are summed in f32, in order.
#pragma once

#include "math/linear/chunks.h"
#include "math/number_formats.h"

namespace paddock {
namespace {

template <class Value>
struct InputGroup {
  Value values[kGroup];
  float scale;
  int32_t correction;  // takes out what the weights' zero point adds to a dot product
  float total;         // the sum of the inputs, for the weights' offsets
};

// What a dot product sees added to each weight, which makes it unsigned.
constexpr int zero_point(Format format) {
  return format == Format::int8 ? 128 : format == Format::fp4 ? 12 : 8;
}

constexpr struct SecondPairs {
  int8_t masks[kGroup];
  constexpr SecondPairs() : masks() {
    for (int i = 0; i < kGroup; ++i) masks[i] = i & 2 ? -1 : 0;
  }
} kSecondPairs;

enum class Correction {
  plain,
  in_halves,  // two of 16 bits: for the first pair of each four, and the second
  as_float,   // with the bits of kRoundingMagic added, so that the dot product needs no converting
};

// 16-bit values lie in the order 0, 2, 1, 3, to meet a lane's even weights and then its odd ones.
template <class Value, int kZeroPoint, Correction kCorrection>
void quantize_inputs(const float* __restrict input, std::byte* output, int groups) {
  constexpr float kLimit = sizeof(Value) == 1 ? 127 : 127 * 256;
  auto* __restrict group = reinterpret_cast<InputGroup<Value>*>(output);
  for (const float* end = input + groups * kGroup; input != end; input += kGroup, ++group) {
    // Compared as bits, so that a NaN wins and reaches the output.
    int32_t peak_bits = 0;
    PADDOCK_KEEP_LOOP for (int i = 0; i < kGroup; ++i) {
      peak_bits = greater(peak_bits, bits_of(input[i]) & 0x7FFFFFFF);
    }
    const float peak = float_of(peak_bits), factor = peak > 1e-30f ? kLimit / peak : 0;
    Value rounded[kGroup];
    int32_t sum = 0;
    PADDOCK_KEEP_LOOP for (int i = 0; i < kGroup; ++i) {
      sum += rounded[i] = static_cast<Value>(bits_of(input[i] * factor + kRoundingMagic));
    }
    PADDOCK_UNROLL for (int i = 0; i < kGroup; ++i) {
      group->values[i] = rounded[sizeof(Value) == 1 ? i : (i & ~3) | (i & 1) << 1 | (i >> 1 & 1)];
    }
    group->scale = peak / kLimit;
    group->correction = -kZeroPoint * sum;
    group->total = group->scale * sum;
    if constexpr (kCorrection == Correction::as_float) group->correction += bits_of(kRoundingMagic);
    if constexpr (kCorrection == Correction::in_halves) {
      int32_t second = 0;
      PADDOCK_KEEP_LOOP for (int i = 0; i < kGroup; ++i) second +=
          rounded[i] & kSecondPairs.masks[i];
      group->correction = -kZeroPoint * second << 16 | (-kZeroPoint * (sum - second) & 0xFFFF);
    }
  }
}

enum Mask { kLowNibbles, kEvenBytes, kWordsOfOne };
constexpr uint32_t kMasks[] = {0x0F0F0F0F, 0x00FF00FF, 0x00010001};

constexpr LookUpTable kFp4Table(kFp4Levels, zero_point(Format::fp4));

// Where one group's operands are. `reg` counts registers of outputs across a tile.
template <Format kFormat, class Value>
struct Operands {
  const std::byte* input;
  size_t input_stride;
  const std::byte* weights;
  size_t panel_stride;
  const std::byte* masks = reinterpret_cast<const std::byte*>(kMasks);
  const std::byte* table = reinterpret_cast<const std::byte*>(&kFp4Table);
  static constexpr bool kNibbles = value_bits(kFormat) == 4;

  // With sixteen registers, none can be spared for a constant.
  PADDOCK_INLINE RegBits mask(Mask which) const {
    return kAccumulators * kRegs <= 12 ? broadcast_bits(masks + 4 * which)
                                       : RegBits{} + kMasks[which];
  }
  PADDOCK_INLINE void forget_loads() {
    forget(weights);
    forget(masks);
    if constexpr (kFormat == Format::fp4) forget(table);
  }

  PADDOCK_INLINE const InputGroup<Value>& row(int r) const {
    return *reinterpret_cast<const InputGroup<Value>*>(input + r * input_stride);
  }
  PADDOCK_INLINE RegBits correction(int r) const { return broadcast_bits(&row(r).correction); }
  PADDOCK_INLINE RegBits inputs(int r, int first) const {
    return broadcast_bits(row(r).values + first);
  }
  // Each lane holds four neighbouring weights of one output, in bytes. With four bits, the bytes'
  // high nibbles are still to be masked.
  PADDOCK_INLINE RegBits raw_quad(int quad, int reg) const {
    const int line = kNibbles ? quad % 4 : quad;
    const std::byte* at = weights + reg / kRegs * panel_stride + line * kCacheLine;
    const auto bytes = (RegBits) reinterpret_cast<const UnalignedReg*>(at)[reg % kRegs];
    return kNibbles && quad >= 4 ? bytes >> 4 : bytes;
  }
  PADDOCK_INLINE RegBits quad(int quad, int reg) const {
    if constexpr (!kNibbles) return raw_quad(quad, reg);
    const RegBits nibbles = raw_quad(quad, reg) & mask(kLowNibbles);
    if constexpr (kFormat != Format::fp4) return nibbles;
    return (*reinterpret_cast<const LookUpTable*>(table))[nibbles];
  }
};

// dots[r][reg] = step(dots[r][reg], weights(reg), inputs(r)), with the weights loaded once.
template <int kCount, int kWide, class Weights, class Inputs, class Step>
PADDOCK_INLINE void add_terms(RegBits (&dots)[kCount][kWide], Weights weights, Inputs inputs,
                              Step step) {
  outer_product<kCount, kWide>(
      inputs, weights, PADDOCK_LAMBDA(int r, int reg, RegBits x, RegBits w) {
        dots[r][reg] = step(dots[r][reg], w, x);
        settle(dots[r][reg]);
      });
}

template <int kCount, int kWide, class ValueOf>
PADDOCK_INLINE void assign(RegBits (&dots)[kCount][kWide], ValueOf value_of) {
  PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
    PADDOCK_UNROLL for (int reg = 0; reg < kWide; ++reg) dots[r][reg] = value_of(r, reg);
  }
}

// The ways to take a group's dot products. Each has Value, Layout, kZeroPoint, kCorrection,
// kFormat and dot().

// For an instruction that adds four products of bytes to each lane. Weights are unsigned, as
// stored.
template <Format kWeights, RegBits (*kDot)(RegBits, RegBits, RegBits)>
struct ByteDot {
  using Value = int8_t;
  using Layout = RowByRow;
  static constexpr Format kFormat = kWeights;
  static constexpr int kZeroPoint = zero_point(kFormat);
  static constexpr Correction kCorrection = Correction::as_float;

  template <int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], Operands<kFormat, Value> at) {
    assign(dots, PADDOCK_LAMBDA(int r, int) { return at.correction(r); });
    PADDOCK_UNROLL for (int quad = 0; quad < kGroup / 4; ++quad) {
      add_terms(
          dots, PADDOCK_LAMBDA(int reg) { return at.quad(quad, reg); },
          PADDOCK_LAMBDA(int r) { return at.inputs(r, 4 * quad); }, kDot);
      at.forget_loads();
    }
  }
};

// For an instruction that multiplies 16-bit values and adds neighbours. Without a byte dot product
// this is the fastest way through int8, since x86's 8-bit multiply saturates, and the most exact.
template <Format kWeights, RegBits (*kMultiplyWords)(RegBits, RegBits)>
struct WordDot {
  using Value = int16_t;
  using Layout = RowByRow;
  static constexpr Format kFormat = kWeights;
  static constexpr int kZeroPoint = zero_point(kFormat);
  static constexpr Correction kCorrection = Correction::plain;

  template <int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], Operands<kFormat, Value> at) {
    assign(dots, PADDOCK_LAMBDA(int r, int) { return at.correction(r); });
    PADDOCK_UNROLL for (int pair = 0; pair < kGroup / 2; ++pair) {
      const auto words = PADDOCK_LAMBDA(int reg) {
        const RegBits bytes = at.quad(pair / 2, reg);
        return pair % 2 ? (RegBits)((RegWords)bytes >> 8) : bytes & at.mask(kEvenBytes);
      };
      add_terms(
          dots, words, PADDOCK_LAMBDA(int r) { return at.inputs(r, 2 * pair); },
          PADDOCK_LAMBDA(RegBits sum, RegBits w, RegBits x) { return sum + kMultiplyWords(w, x); });
      at.forget_loads();
    }
  }
};

// For an instruction that multiplies bytes and adds neighbours to 16 bits. Sixteen products of a
// nibble and a byte fit there, so a whole group is summed before it is widened. In fp4 they fit
// only once they are corrected, so the sums start from their corrections and may wrap on the way.
template <Format kWeights, RegBits (*kMultiplyBytes)(RegBits, RegBits),
          RegBits (*kMultiplyWords)(RegBits, RegBits)>
struct NibbleDot {
  using Value = int8_t;
  using Layout = RowByRow;
  static constexpr Format kFormat = kWeights;
  static constexpr int kZeroPoint = zero_point(kFormat);
  static constexpr bool kInHalves = kFormat == Format::fp4;
  static constexpr Correction kCorrection = kInHalves ? Correction::in_halves : Correction::plain;

  template <int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], Operands<kFormat, Value> at) {
    assign(dots, PADDOCK_LAMBDA(int r, int) { return kInHalves ? at.correction(r) : RegBits{}; });
    PADDOCK_UNROLL for (int quad = 0; quad < kGroup / 4; ++quad) {
      add_terms(
          dots, PADDOCK_LAMBDA(int reg) { return at.quad(quad, reg); },
          PADDOCK_LAMBDA(int r) { return at.inputs(r, 4 * quad); },
          PADDOCK_LAMBDA(RegBits sum, RegBits w, RegBits x) {
            return (RegBits)((RegWords)sum + (RegWords)kMultiplyBytes(w, x));
          });
      at.forget_loads();
    }
    assign(
        dots, PADDOCK_LAMBDA(int r, int reg) {
          const RegBits sums = kMultiplyWords(dots[r][reg], at.mask(kWordsOfOne));
          return kInHalves ? sums : sums + at.correction(r);
        });
  }
};

PADDOCK_INLINE void add_to(float* sums, Reg a, Reg b) {
  auto* sum = reinterpret_cast<UnalignedReg*>(sums);
  *sum = multiply_add(a, b, *sum);
}

template <Correction kCorrection>
PADDOCK_INLINE void add_group(float* sums, RegBits dots, Reg weight_scales, Reg input_scales) {
  if constexpr (kCorrection == Correction::as_float) {
    // Two operations in place of three. A scale's product with the magic is exact.
    add_to(sums, scale_and_shift((Reg)dots, weight_scales, weight_scales * -kRoundingMagic),
           input_scales);
  } else {
    add_to(sums, __builtin_convertvector((RegInts)dots, Reg), weight_scales * input_scales);
  }
}

template <class Dot>
struct Quantized : InRegisters<Quantized<Dot>> {
  using Group = InputGroup<typename Dot::Value>;
  using Layout = typename Dot::Layout;
  static constexpr Format kFormat = Dot::kFormat;
  static constexpr int kInputSlabBytes = kSlab / kGroup * sizeof(Group);
  static constexpr auto kPrepare =
      quantize_inputs<typename Dot::Value, Dot::kZeroPoint, Dot::kCorrection>;
  static constexpr int kGroupBytes = group_bytes(kFormat);

  // The registers hold one group's integers. The f32 sums stay in the L1 cache.
  template <int kCount, int kWidth, bool kUnpacked = false>
  static __attribute__((noinline)) void multiply_tile(Tile tile, const std::byte* unpacked = {}) {
    Operands<kUnpacked ? Format::int8 : kFormat, typename Dot::Value> at{
        tile.input, tile.input_stride, {}, kUnpacked ? kUnpackedStride : tile.panel_stride};
    float* sums = tile.sums;
    for (int r = 0; !tile.resumes && r < kCount; ++r) {
      __builtin_memset(sums + r * kSlab, 0, kWidth * sizeof(Vec));
    }
    if (tile.resumes) reorder<kCount, kWidth>(sums);

    PADDOCK_KEEP_LOOP for (unsigned group = 0; group < 2u * tile.slabs; ++group) {
      if (group % 2 == 0) tile.prefetch<kWidth, header_bytes(kFormat)>();
      tile.prefetch<kWidth, kGroupBytes>();
      const std::byte* slab = tile.panels + size_t{group / 2} * slab_bytes(kFormat);
      at.weights = kUnpacked ? unpacked + group * group_bytes(Format::int8)
                             : slab + header_bytes(kFormat) + group % 2 * kGroupBytes;
      RegBits dots[kCount][kWidth * kRegs];
      if constexpr (kUnpacked) Dot::template dot<true>(dots, at);
      if constexpr (!kUnpacked) Dot::dot(dots, at);
      PADDOCK_UNROLL for (int reg = 0; reg < kWidth * kRegs; ++reg) {
        const auto* halves =
            reinterpret_cast<const uint16_t*>(slab + reg / kRegs * tile.panel_stride);
        halves += group % 2 * kLanes + reg % kRegs * kRegLanes;
        const Reg scales = widen_f16(halves);
        PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
          float* sum = sums + r * kSlab + reg * kRegLanes;
          const auto of_rows = PADDOCK_LAMBDA(float Group::* field) {
            return Layout::by_row(
                r, kCount, PADDOCK_LAMBDA(int i) { return at.row(i).*field - Reg{}; });
          };
          add_group<Dot::kCorrection>(sum, dots[r][reg], Layout::by_output(r, kCount, scales),
                                      of_rows(&Group::scale));
          if constexpr (kFormat == Format::offset4) {
            add_to(sum, Layout::by_output(r, kCount, widen_f16(halves + kScaleBytes / 2)),
                   of_rows(&Group::total));
          }
        }
      }
      at.input += sizeof(Group);
      asm volatile("" : : "r"(sums) : "memory");  // or the compiler would try to keep the sums
    }
    reorder<kCount, kWidth>(sums);
  }

  // For UnpackedOnce, if the Dot has weights(). Scales stay where they are.
  static constexpr int kUnpackedSlabBytes = kSlab * kLanes;
  static void unpack_slab(const std::byte* slab, RegBits* __restrict to) {
    for (int group = 0; group < 2; ++group) {
      const Operands<kFormat, typename Dot::Value> at{
          {}, 0, slab + header_bytes(kFormat) + group * kGroupBytes, 0};
      PADDOCK_UNROLL for (int i = 0; i < kGroup / 4 * kRegs; ++i) {
        *to++ = Dot::weights(at, i / kRegs, i % kRegs);
      }
    }
  }

  template <int kCount, int kWidth>
  static PADDOCK_INLINE void reorder(float* sums) {
    if constexpr (!__is_same(Layout, RowByRow)) {
      Vec held[kCount][kWidth];
      load_tile(held, sums, kSlab);
      Layout::reorder(held);
      store_tile(sums, kSlab, held);
    }
  }
};

template <RegBits (*kDot)(RegBits, RegBits, RegBits)>
constexpr Upgrade kByteDots = {.int8 = kLinear<Quantized<ByteDot<Format::int8, kDot>>>,
                               .int4 = kLinear<Quantized<ByteDot<Format::int4, kDot>>>,
                               .offset4 = kLinear<Quantized<ByteDot<Format::offset4, kDot>>>,
                               .fp4 = kLinear<Quantized<ByteDot<Format::fp4, kDot>>>};

}  // namespace
}  // namespace paddock
