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

PADDOCK_INLINE Vec activate(const Activation& activation, Vec x) {
  using enum Activation::Kind;
  return activation.kind == none   ? x
         : activation.kind == gelu ? paddock::gelu(x)
                                   : paddock::silu(x);
}

PADDOCK_INLINE Vec activate(const Activation& activation, Vec gate, Vec up) {
  if (activation.kind != Activation::Kind::clamped) return activate(activation, gate) * up;
  gate = min(broadcast(activation.limit), gate);
  up = min(broadcast(activation.limit), max(broadcast(-activation.limit), up));
  return gated_by(gate, gate * broadcast(activation.alpha)) * (up + broadcast(1.0f));
}

}  // namespace
}  // namespace paddock
