// Attention for every format of cache, given the integer products that an instruction set has.
#pragma once

#include "math/attention/float_attention.h"
#include "math/attention/level_attention.h"

namespace paddock {
namespace {

template <class Int8Levels, class Int4Levels = Int8Levels>
constexpr KernelSet with_attention(KernelSet set) {
  set.attention = {{kFloatAttention<KvFormat::bf16>, kFloatAttention<KvFormat::f16>,
                    kFloatAttention<KvFormat::f32>, kInt8Attention<Int8Levels>,
                    kInt4Attention<Int4Levels>}};
  return set;
}

template <class Levels>
constexpr Upgrade with_attention(Upgrade upgrade) {
  upgrade.attention = {{{}, {}, {}, kInt8Attention<Levels>, kInt4Attention<Levels>}};
  return upgrade;
}

}  // namespace
}  // namespace paddock
