// A row's inputs as integers, with a scale for each part of a group.
#pragma once

#include "math/number_formats.h"
#include "math/vec.h"

namespace paddock {
namespace {

template <class Value, int kParts, bool kHasTotals>
struct InputGroup {
  Value values[kGroup];
  float scales[kParts];
  int32_t corrections[kParts];  // take out what the weights' zero point adds to a dot product
};
template <class Value, int kParts>
struct InputGroup<Value, kParts, true> {
  Value values[kGroup];
  float scales[kParts];
  int32_t corrections[kParts];
  float totals[kParts];  // the sums of the inputs, for the weights' offsets
};

enum class Correction {
  plain,
  in_halves,  // two of 16 bits: for the first pair of each four, and the second
  as_float,   // with the bits of kRoundingMagic added, so that the dot product needs no converting
};

// Magnitudes are compared as bits, so that a NaN wins and reaches the output.
template <int kCount>
PADDOCK_INLINE float peak_among(const float* input) {
  int32_t peak = 0;
  PADDOCK_KEEP_LOOP for (int i = 0; i < kCount; ++i) {
    peak = greater(peak, bits_of(input[i]) & 0x7FFFFFFF);
  }
  return float_of(peak);
}

// What may become 127, if levels of eight bits are to be summed in sixteen. Once rounded, a pair of
// inputs must come to at most 128, or the multiply saturates. The magnitudes of all first pairs
// must come to at most 255, or their sum wraps, and so must the second pairs'. Where one input
// stands out, which is where rounding does most harm, this is only the peak.
template <int kCount>
PADDOCK_INLINE float peak_for_short_sums(const float* input) {
  using Floats = float __attribute__((vector_size(32), aligned(4), may_alias));
  using Bits = int32_t __attribute__((vector_size(32)));
  const auto size = [](Floats x) { return (Bits)x & 0x7FFFFFFF; };
  const auto most = [](Bits a, Bits b) { return a > b ? a : b; };
  const auto across = [](auto x, int lanes) {
    return __builtin_shuffle(x, Bits{0, 1, 2, 3, 4, 5, 6, 7} ^ lanes);
  };
  Bits peak = {};
  Floats total = {};
  PADDOCK_UNROLL for (int i = 0; i < kCount; i += 8) {
    const Floats x = *reinterpret_cast<const Floats*>(input + i);
    peak = most(peak, most(size(x), size(x + across(x, 1))));
    total += (Floats)size(x);
  }
  total += across(total, 1);
  peak = most(peak, size((total + across(total, 4)) * (127.0f / (255 - kCount / 4))));
  PADDOCK_UNROLL for (int lanes = 1; lanes < 8; lanes *= 2) peak = most(peak, across(peak, lanes));
  return float_of(peak[0]);
}

// 16-bit values lie in the order 0, 2, 1, 3, to meet a lane's even weights and then its odd ones.
template <class Value, int kParts, bool kHasTotals, int kZeroPoint, Correction kCorrection>
void quantize_inputs(const float* __restrict input, std::byte* output, int groups) {
  constexpr float kLimit = sizeof(Value) == 1 ? 127 : 127 * 256;
  constexpr int kPart = kGroup / kParts;
  auto* __restrict group = reinterpret_cast<InputGroup<Value, kParts, kHasTotals>*>(output);
  for (const auto* end = group + groups; group != end; ++group, input += kGroup) {
    int32_t rounded[kGroup];
    PADDOCK_UNROLL for (int part = 0; part < kParts; ++part) {
      const float* own = input + part * kPart;
      float peak;
      if constexpr (kCorrection == Correction::in_halves && kZeroPoint == 128) {
        peak = peak_for_short_sums<kPart>(own);
      } else {
        peak = peak_among<kPart>(own);
      }
      group->scales[part] = peak / kLimit;
      const float factor = peak > 1e-30f ? kLimit / peak : 0;
      PADDOCK_KEEP_LOOP for (int i = 0; i < kPart; ++i) {
        rounded[part * kPart + i] = static_cast<int16_t>(bits_of(own[i] * factor + kRoundingMagic));
      }
    }
    PADDOCK_KEEP_LOOP for (int i = 0; i < kGroup; ++i) {
      group->values[i] = rounded[sizeof(Value) == 1 ? i : (i & ~3) | (i & 1) << 1 | (i >> 1 & 1)];
    }
    PADDOCK_UNROLL for (int part = 0; part < kParts; ++part) {
      using Quad = int32_t __attribute__((vector_size(16), aligned(4), may_alias));
      Quad sums = {};
      PADDOCK_UNROLL for (int i = 0; i < kPart; i += 4) {
        sums += *reinterpret_cast<const Quad*>(rounded + part * kPart + i);
      }
      const int32_t second = sums[2] + sums[3], sum = sums[0] + sums[1] + second;
      int32_t correction = -kZeroPoint * sum;
      if constexpr (kCorrection == Correction::as_float) correction += bits_of(kRoundingMagic);
      if constexpr (kCorrection == Correction::in_halves) {
        correction = -kZeroPoint * second << 16 | (-kZeroPoint * (sum - second) & 0xFFFF);
      }
      group->corrections[part] = correction;
      if constexpr (kHasTotals) group->totals[part] = group->scales[part] * sum;
    }
  }
}

}  // namespace
}  // namespace paddock
