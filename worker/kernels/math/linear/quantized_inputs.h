// A row's inputs as integers, in groups that each have a scale.
#pragma once

#include "math/number_formats.h"
#include "math/vec.h"

namespace paddock {
namespace {

// The parts are those of the weights.
template <class Value, int kParts, bool kHasTotals>
struct InputGroup {
  Value values[kGroup];
  float scale;
  int32_t corrections[kParts];  // take out what the weights' zero point adds to a dot product
};
template <class Value, int kParts>
struct InputGroup<Value, kParts, true> {
  Value values[kGroup];
  float scale;
  int32_t corrections[kParts];
  float totals[kParts];  // the sums of the inputs, for the weights' offsets
};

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
template <class Value, int kParts, bool kHasTotals, int kZeroPoint, Correction kCorrection>
void quantize_inputs(const float* __restrict input, std::byte* output, int groups) {
  constexpr float kLimit = sizeof(Value) == 1 ? 127 : 127 * 256;
  constexpr int kPart = kGroup / kParts;
  auto* __restrict group = reinterpret_cast<InputGroup<Value, kParts, kHasTotals>*>(output);
  for (const float* end = input + groups * kGroup; input != end; input += kGroup, ++group) {
    // Compared as bits, so that a NaN wins and reaches the output.
    int32_t peak_bits = 0;
    PADDOCK_KEEP_LOOP for (int i = 0; i < kGroup; ++i) {
      peak_bits = greater(peak_bits, bits_of(input[i]) & 0x7FFFFFFF);
    }
    const float peak = float_of(peak_bits), factor = peak > 1e-30f ? kLimit / peak : 0;
    Value rounded[kGroup];
    PADDOCK_KEEP_LOOP for (int i = 0; i < kGroup; ++i) {
      rounded[i] = static_cast<Value>(bits_of(input[i] * factor + kRoundingMagic));
    }
    PADDOCK_UNROLL for (int i = 0; i < kGroup; ++i) {
      group->values[i] = rounded[sizeof(Value) == 1 ? i : (i & ~3) | (i & 1) << 1 | (i >> 1 & 1)];
    }
    group->scale = peak / kLimit;
    PADDOCK_UNROLL for (int part = 0; part < kParts; ++part) {
      const Value* own = rounded + part * kPart;
      int32_t sum = 0;
      PADDOCK_KEEP_LOOP for (int i = 0; i < kPart; ++i) sum += own[i];
      int32_t correction = -kZeroPoint * sum;
      if constexpr (kCorrection == Correction::as_float) correction += bits_of(kRoundingMagic);
      if constexpr (kCorrection == Correction::in_halves) {
        int32_t second = 0;
        PADDOCK_KEEP_LOOP for (int i = 0; i < kPart; ++i) second += own[i] & kSecondPairs.masks[i];
        correction = -kZeroPoint * second << 16 | (-kZeroPoint * (sum - second) & 0xFFFF);
      }
      group->corrections[part] = correction;
      if constexpr (kHasTotals) group->totals[part] = group->scale * sum;
    }
  }
}

}  // namespace
}  // namespace paddock
