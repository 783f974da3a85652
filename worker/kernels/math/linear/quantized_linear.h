// Linear layers on int8 and int4 weights. Inputs are quantized too, in groups that belong to one
// token. Each group's dot product is exact in integers, and the groups are summed in f32, in order.
#pragma once

#include "math/number_formats.h"
#include "math/linear/tiling.h"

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

// 16-bit values lie in the order 0, 2, 1, 3, to meet a lane's even weights and then its odd ones.
// With kInHalves, the correction is two of 16 bits: for the first pair of each four, and the
// second.
template <class Value, int kZeroPoint, bool kInHalves = false>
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
    if constexpr (kInHalves) {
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

// The ways to take a group's dot products. Each has Value, kZeroPoint, kFormat and dot().

// For an instruction that adds four products of bytes to each lane. With kSigned it wants signed
// weights; otherwise they are unsigned, as stored.
template <Format kWeights, RegBits (*kDot)(RegBits, RegBits, RegBits), bool kSigned = false>
struct ByteDot {
  using Value = int8_t;
  static constexpr Format kFormat = kWeights;
  static constexpr uint32_t kFlip = kSigned && kFormat == Format::int8 ? 0x80808080 : 0;
  static constexpr int kZeroPoint = kFlip ? 0 : zero_point(kFormat);

  template <int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], Operands<kFormat, Value> at) {
    assign(dots, PADDOCK_LAMBDA(int r, int) { return at.correction(r); });
    PADDOCK_UNROLL for (int quad = 0; quad < kGroup / 4; ++quad) {
      add_terms(
          dots, PADDOCK_LAMBDA(int reg) { return at.quad(quad, reg) ^ kFlip; },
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
  static constexpr Format kFormat = kWeights;
  static constexpr int kZeroPoint = zero_point(kFormat);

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
  static constexpr Format kFormat = kWeights;
  static constexpr int kZeroPoint = zero_point(kFormat);
  static constexpr bool kInHalves = kFormat == Format::fp4;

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

// The one way that a group's dot products join the sums.
PADDOCK_INLINE void add_group(float* sums, RegBits dots, Reg weight_scales, float input_scale) {
  auto* sum = reinterpret_cast<UnalignedReg*>(sums);
  *sum =
      multiply_add(__builtin_convertvector((RegInts)dots, Reg), weight_scales * input_scale, *sum);
}

PADDOCK_INLINE void add_offsets(float* sums, Reg offsets, float input_total) {
  auto* sum = reinterpret_cast<UnalignedReg*>(sums);
  *sum = multiply_add(offsets, input_total - Reg{}, *sum);
}

template <class Dot>
struct Quantized : InRegisters<Quantized<Dot>> {
  using Group = InputGroup<typename Dot::Value>;
  static constexpr Format kFormat = Dot::kFormat;
  static constexpr int kInputSlabBytes = kSlab / kGroup * sizeof(Group);
  static constexpr bool kInHalves = requires { requires Dot::kInHalves; };
  static constexpr auto kPrepare = quantize_inputs<typename Dot::Value, Dot::kZeroPoint, kInHalves>;
  static constexpr int kGroupBytes = kGroup * kLanes * value_bits(kFormat) / 8;

  // The registers hold one group's integers. The f32 sums stay in the L1 cache.
  template <int kCount, int kWidth>
  static __attribute__((noinline)) void multiply_tile(Tile tile) {
    Operands<kFormat, typename Dot::Value> at{tile.input, tile.input_stride, {}, tile.panel_stride};
    float* sums = tile.sums;
    for (int r = 0; !tile.resumes && r < kCount; ++r) {
      __builtin_memset(sums + r * kSlab, 0, kWidth * sizeof(Vec));
    }

    PADDOCK_KEEP_LOOP for (unsigned group = 0; group < 2u * tile.slabs; ++group) {
      if (group % 2 == 0) tile.prefetch<kWidth, header_bytes(kFormat)>();
      tile.prefetch<kWidth, kGroupBytes>();
      const std::byte* slab = tile.panels + size_t{group / 2} * slab_bytes(kFormat);
      at.weights = slab + header_bytes(kFormat) + group % 2 * kGroupBytes;
      RegBits dots[kCount][kWidth * kRegs];
      Dot::dot(dots, at);
      PADDOCK_UNROLL for (int reg = 0; reg < kWidth * kRegs; ++reg) {
        const auto* halves =
            reinterpret_cast<const uint16_t*>(slab + reg / kRegs * at.panel_stride);
        halves += group % 2 * kLanes + reg % kRegs * kRegLanes;
        const Reg scales = widen_f16(halves);
        PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
          float* sum = sums + r * kSlab + reg * kRegLanes;
          add_group(sum, dots[r][reg], scales, at.row(r).scale);
          if constexpr (kFormat == Format::offset4) {
            add_offsets(sum, widen_f16(halves + kScaleBytes / 2), at.row(r).total);
          }
        }
      }
      at.input += sizeof(Group);
      asm volatile("" : : "r"(sums) : "memory");  // or the compiler would try to keep the sums
    }
  }
};

template <RegBits (*kDot)(RegBits, RegBits, RegBits), bool kSigned = false>
constexpr LinearUpgrade kByteDots = {
    .int8 = kLinear<Quantized<ByteDot<Format::int8, kDot, kSigned>>>,
    .int4 = kLinear<Quantized<ByteDot<Format::int4, kDot, kSigned>>>,
    .offset4 = kLinear<Quantized<ByteDot<Format::offset4, kDot, kSigned>>>,
    .fp4 = kLinear<Quantized<ByteDot<Format::fp4, kDot, kSigned>>>};

}  // namespace
}  // namespace paddock
