// The nonlinear functions between layers.
#pragma once

#include "math/softmax.h"

namespace paddock {
namespace {

// x * sigmoid(gate)
PADDOCK_INLINE Vec gated_by(Vec x, Vec gate) {
  return x / (broadcast(1.0f) + exp(broadcast(0.0f) - gate));
}

PADDOCK_INLINE Vec silu(Vec x) { return gated_by(x, x); }

// (1 + tanh(y)) / 2 is sigmoid(2 y).
PADDOCK_INLINE Vec gelu(Vec x) {
  const Vec cubic = multiply_add(x * x, broadcast(0.044715f), broadcast(1.0f)) * x;
  return gated_by(x, cubic * broadcast(2 * 0.79788456f));
}

PADDOCK_INLINE Vec tanh(Vec x) {
  const Vec grown = exp(min(broadcast(40.0f), x + x));
  // Adding x - x lets a NaN or an infinity through, for the sampler to find.
  return (grown - broadcast(1.0f)) / (grown + broadcast(1.0f)) + (x - x);
}

// The tail of the normal distribution is by Abramowitz and Stegun's 26.2.17, within 1e-7.
inline Vec exact_gelu(Vec x) {
  constexpr float kTerms[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f,
                              0.31938153f};
  const Vec size = keep_bits(x, 0x7FFFFFFF);
  const Vec t = broadcast(1.0f) / multiply_add(size, broadcast(0.2316419f), broadcast(1.0f));
  Vec series{};
  PADDOCK_UNROLL for (const float term : kTerms) series = (series + broadcast(term)) * t;
  const Vec tail = series * exp(x * x * broadcast(-0.5f)) * broadcast(0.39894228f);
  return max(Vec{}, x) - size * tail;
}

PADDOCK_INLINE Vec activate(const Activation& activation, Vec x) {
  using enum Activation::Kind;
  return activation.kind == none           ? x
         : activation.kind == gelu         ? paddock::gelu(x)
         : activation.kind == exact_gelu   ? paddock::exact_gelu(x)
         : activation.kind == squared_relu ? max(Vec{}, x) * x
                                           : paddock::silu(x);
}

PADDOCK_INLINE Vec activate(const Activation& activation, Vec gate, Vec up) {
  if (activation.kind >= Activation::Kind::limited_silu) {
    gate = min(broadcast(activation.limit), gate);
    up = min(broadcast(activation.limit), max(broadcast(-activation.limit), up));
  }
  if (activation.kind != Activation::Kind::clamped) return activate(activation, gate) * up;
  return gated_by(gate, gate * broadcast(activation.alpha)) * (up + broadcast(1.0f));
}

}  // namespace
}  // namespace paddock
