// The exponential, and the two passes of a softmax that attention and the sampler share.
#pragma once

#include "math/number_formats.h"
#include "math/vec.h"

namespace paddock {
namespace {

// Within a few units in the last place, or 6e-5 with four terms. It is exactly 0 from -88 down and
// exactly 1 at 0.
template <int kTerms = 7>
PADDOCK_INLINE Vec exp(Vec x) {
  x = min(broadcast(88.0f), max(broadcast(-88.0f), x));
  // Rounds x / ln 2 to an integer n, and leaves n + 127 in the low bits.
  const Vec magic = broadcast(kRoundingMagic + 127.0f);
  const Vec biased = multiply_add(x, broadcast(1.44269504f), magic);
  const Vec n = biased - magic;
  // ln 2 in two parts, the first so short that its product with n is exact.
  Vec rest = multiply_add(n, broadcast(-0.693359375f), x);
  rest = multiply_add(n, broadcast(2.12194440e-4f), rest);
  constexpr float kFactorials[] = {1, 1, 2, 6, 24, 120, 720, 5040};
  Vec series = broadcast(1 / kFactorials[kTerms]);
  PADDOCK_UNROLL for (int i = kTerms - 1; i >= 0; --i) {
    series = multiply_add(series, rest, broadcast(1 / kFactorials[i]));
  }
  return series * shift_bits_left(biased, 23);
}

inline float maximum(const float* values, int count) {
  Vec best = broadcast(-kInfinity);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) best = max(load(values + i), best);
  if (i < count) best = max(load_partial(values + i, count - i, -kInfinity), best);
  return max_lane(best);
}

inline float exponentiate(const float* values, float* output, int count, float shift, float scale) {
  Vec sum = broadcast(0.0f);
  for (int i = 0; i < count; i += kLanes) {
    const Vec value = load_partial(values + i, count - i, -kInfinity);
    const Vec weight = exp((value - broadcast(shift)) * broadcast(scale));
    store(output + i, weight);
    sum = sum + weight;
  }
  return sum_lanes(sum);
}

}  // namespace
}  // namespace paddock
