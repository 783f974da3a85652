// Attention over a cache of int8 or int4 levels, with one scale for each key and each value.
//
// Queries, keys and values are first turned by a Hadamard matrix, and the output is turned back.
// That changes no product, but spreads a head's few large dimensions over all of them.
#pragma once

#include "math/attention/attention.h"
#include "math/attention/level_dots.h"

namespace paddock {
namespace {

template <class Dot>
class LevelNumbers {
 public:
  using Input = typename Dot::Input;
  static constexpr KvFormat kFormat = Dot::kFormat;
  static constexpr bool kIsQuantized = true, kIsNibbles = kFormat == KvFormat::int4;
  // Seven bits of a weight would add half to int8's error, and add nothing to int4's.
  static constexpr int kParts = sizeof(Input) == 1 && !kIsNibbles ? 2 : 1;

  static void store_key(const HeadCache& cache, int position, const float* key) {
    uint8_t levels[kMaxHeadSize];
    const int head = cache.padded_head, slot = position % kLanes;
    std::byte* tile = Kv::find(cache, position / kLanes);
    scales(tile)[slot] = quantize(key, cache.head_size, head, levels);
    auto* __restrict to = reinterpret_cast<uint8_t*>(tile) + 4 * slot;
    for (int d = 0; d < head; d += kIsNibbles ? 8 : 4, to += kLineBytes) {
      uint8_t quad[4];
      PADDOCK_UNROLL for (int i = 0; i < 4; ++i) {
        quad[Dot::byte_of(i)] = levels[d + i] | (kIsNibbles ? levels[d + 4 + i] << 4 : 0);
      }
      __builtin_memcpy(to, quad, sizeof quad);
    }
  }

  static void store_value(const HeadCache& cache, int position, const float* value) {
    constexpr int kAcross = kIsNibbles ? kLanes / 2 : kLanes;
    uint8_t levels[kMaxHeadSize];
    const int head = cache.padded_head, slot = position % kLanes;
    std::byte* tile = Kv::find(cache, position / kLanes);
    scales(tile)[kLanes + slot] = quantize(value, cache.head_size, head, levels);
    auto* __restrict to = reinterpret_cast<uint8_t*>(tile) + Kv::half_bytes(head) +
                          slot / 4 * 4 * kAcross + Dot::byte_of(slot);
    for (int d = 0; d < head; d += kLanes, to += Kv::kSquareBytes) {
      for (int i = 0; i < kAcross; ++i) {
        to[4 * i] = levels[d + i] | (kIsNibbles ? levels[d + kAcross + i] << 4 : 0);
      }
    }
  }

  void set_query(int row, float* query, int head, Input* __restrict to) {
    hadamard(query, head);
    const float peak = peak_of(query, head), factor = reciprocal(peak, kMostQuery);
    int sum = 0;
    for (int d = 0; d < head; ++d) sum += to[d] = rounded(query[d] * factor);
    queries_[row] = unit_of(peak / kMostQuery / hadamard_block(head), sum);
  }

  // In their tiles, the scales would all compete for one set of the L1 cache.
  void enter_span(const std::byte* const* tiles) {
    for (int i = 0; i < kSpanTiles; ++i) {
      store(key_scales_ + i * kLanes, load(scales(tiles[i])));
      store(value_scales_ + i * kLanes, load(scales(tiles[i]) + kLanes));
    }
  }

  PADDOCK_INLINE void scale_scores(int row, float* scores, Visible slots) const {
    const Unit unit = queries_[row];
    for (int slot = slots.begin; slot < slots.end; slot += kLanes) {
      store(scores + slot, unit.of(load(scores + slot)) * load(key_scales_ + slot));
    }
  }

  // The values' scales go into the weights, which are then rounded to fit the largest of them.
  PADDOCK_INLINE float weigh(int row, float* scores, float peak, Visible slots,
                             Input* __restrict high, Input* __restrict low) {
    Vec sum = broadcast(0.0f), most = sum;
    for (int slot = slots.begin; slot < slots.end; slot += kLanes) {
      const Vec weight = decay<true>(load(scores + slot) - broadcast(peak));
      // A masked slot's scale may be NaN.
      const Vec scaled = unless_zero(weight, weight * load(value_scales_ + slot), Vec{});
      store(scores + slot, scaled);
      sum = sum + weight;
      most = max_bits(most, scaled);
    }
    const float largest = fold(most, max_bits), factor = reciprocal(largest, kMostWeight);
    uint32_t total = -(slots.end - slots.begin) * bits_of(kRoundingMagic);
    for (int slot = slots.begin; slot < slots.end; ++slot) {
      const uint32_t bits = bits_of(scores[slot] * factor + kRoundingMagic);
      const uint16_t weight = bits;
      total += bits;
      high[slot] = kParts > 1 ? weight >> 7 : weight;
      if constexpr (kParts > 1) low[slot] = weight & 127;
    }
    weights_[row] = unit_of(largest / kMostWeight, total);
    return fold_sum(sum);
  }

  PADDOCK_INLINE auto mix_of(int row, const float* high, const float* low) const {
    return [unit = weights_[row], high, low](int d) {
      return unit.of(kParts > 1 ? join(load(high + d), load(low + d)) : load(high + d));
    };
  }

 private:
  using Kv = KvTiles<kFormat>;
  // The level of zero. Nibbles have none, so that all sixteen are used.
  static constexpr float kZero = kIsNibbles ? 7.5f : Dot::kIsSigned ? 0 : 128;
  // No sum can overflow with these.
  static constexpr int kMostQuery = sizeof(Input) == 1 ? 127 : 127 * 64;
  static constexpr int kMostWeight = sizeof(Input) * kParts == 1 ? 127 : 16383;

  // What a row's integer sums stand for.
  struct Unit {
    float size, zero;
    PADDOCK_INLINE Vec of(Vec sums) const {
      PADDOCK_EACH_REG((__builtin_convertvector((RegInts)sums.reg[i], Reg) - zero) * size);
    }
  };
  static Unit unit_of(float size, int sum_of_inputs) { return {size, kZero * sum_of_inputs}; }

  static PADDOCK_INLINE Vec join(Vec high, Vec low) {
    PADDOCK_EACH_REG((Reg)(((RegBits)high.reg[i] << 7) + (RegBits)low.reg[i]));
  }

  // The keys', followed by the values'.
  static PADDOCK_INLINE float* scales(const std::byte* keys) {
    return reinterpret_cast<float*>(const_cast<std::byte*>(keys) - Kv::kScaleBytes);
  }

  // It gives something small even for NaN, so that no sum of them overflows.
  static PADDOCK_INLINE int rounded(float value) {
    return static_cast<int16_t>(bits_of(value + kRoundingMagic));
  }
  static float reciprocal(float peak, float most) { return peak > 1e-30f ? most / peak : 0; }

  static float peak_of(const float* values, int count) {
    Vec peak{};
    for (int d = 0; d < count; d += kLanes)
      peak = max_bits(peak, keep_bits(load(values + d), 0x7FFFFFFF));
    return fold(peak, max_bits);
  }

  // Returns the scale, which is NaN if any value is. Every set gives the same levels.
  static float quantize(const float* from, int count, int head, uint8_t* __restrict levels) {
    alignas(64) float turned[kMaxHeadSize];
    for (int d = 0; d < head; d += kLanes)
      store(turned + d, load_partial(from + d, count - d, 0.0f));
    hadamard(turned, head);
    const float peak = peak_of(turned, head), factor = reciprocal(peak, kIsNibbles ? 8 : 127);
    if constexpr (!kIsNibbles) {
      for (int d = 0; d < head; ++d)
        levels[d] = rounded(turned[d] * factor) + int{Dot::kIsSigned ? 0 : 128};
      return peak / 127;
    }
    // The scale is then fitted to the levels, by least squares.
    const Vec zero = broadcast(kZero), magic = broadcast(kRoundingMagic);
    Vec products{}, squares{};
    for (int d = 0; d < head; d += kLanes) {
      const Vec exact = load(turned + d);
      const Vec level =
          min(max(exact * broadcast(factor) + zero, Vec{}), broadcast(15)) + magic - magic;
      products = products + exact * (level - zero);
      squares = squares + (level - zero) * (level - zero);
      store(turned + d, level);
    }
    for (int d = 0; d < head; ++d) levels[d] = rounded(turned[d]);
    return __builtin_fabsf(fold_sum(products) / fold_sum(squares));
  }

  alignas(64) float key_scales_[kSpan], value_scales_[kSpan];
  Unit queries_[kMaxAttentionRows], weights_[kMaxAttentionRows];
};

template <class KeyDot, class ValueDot>
constexpr AttentionKernel kLevelAttention =
    kAttention<LevelNumbers<KeyDot>, RegisterMultiplier<KeyDot, ValueDot>>;

template <class Levels, class Dot = typename Levels::template Dot<ByteQuads>>
constexpr AttentionKernel kInt8Attention = kLevelAttention<Dot, Dot>;
template <class Levels>
constexpr AttentionKernel kInt4Attention =
    kLevelAttention<typename Levels::template Dot<KeyNibbleQuads>,
                    typename Levels::template Dot<ValueNibbleQuads>>;

}  // namespace
}  // namespace paddock
