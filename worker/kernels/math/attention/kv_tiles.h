// Reading and writing the KV cache's tiles, in each of its formats.
#pragma once

#include "math/number_formats.h"
#include "math/vec.h"

namespace paddock {
namespace {

template <KvFormat kFormat>
struct KvElement {
  using Type = uint16_t;
};
template <>
struct KvElement<KvFormat::f32> {
  using Type = float;
};
template <>
struct KvElement<KvFormat::int8> {
  using Type = int8_t;
};

template <KvFormat kFormat>
struct KvTiles {
  using Element = typename KvElement<kFormat>::Type;
  static constexpr bool kScaled = kFormat == KvFormat::int8;

  static PADDOCK_INLINE Element* find(const HeadCache& cache, int tile) {
    return reinterpret_cast<Element*>(
        cache.first_block + cache.blocks[tile / cache.tiles_per_block] * cache.block_stride +
        tile % cache.tiles_per_block * kv_tile_bytes(kFormat, cache.padded_head));
  }

  // The keys' scales, followed by the values'.
  static PADDOCK_INLINE float* scales(Element* tile, int head) {
    return reinterpret_cast<float*>(tile + 2 * kLanes * head);
  }

  static PADDOCK_INLINE Vec widen(const Element* from) {
    if constexpr (kFormat == KvFormat::f16) {
      return load_f16(from);
    } else if constexpr (kFormat == KvFormat::f32) {
      return load(from);
    } else if constexpr (kFormat == KvFormat::bf16) {
      PADDOCK_EACH_REG((Reg)(widen_u16(from + i * kRegLanes) << 16));
    } else {
      PADDOCK_EACH_REG(__builtin_convertvector(widen_i8(from + i * kRegLanes), Reg));
    }
  }

  // Writes a head's padded values, and returns their scale.
  static float narrow(const float* from, int count, Element* __restrict to) {
    int32_t peak_bits = 0;
    for (int i = 0; kScaled && i < count; ++i) {
      peak_bits = greater(peak_bits, bits_of(from[i]) & 0x7FFFFFFF);
    }
    const float peak = float_of(peak_bits), factor = peak > 1e-30f ? 127 / peak : 0;
    for (int d = 0; d < count; d += kLanes) {
      const Vec values = load_partial(from + d, count - d, 0.0f);
      if constexpr (kFormat == KvFormat::f16) {
        store_f16(to + d, values);
      } else {
        float lanes[kLanes];
        store(lanes, values);
        PADDOCK_KEEP_LOOP for (int i = 0; i < kLanes; ++i) {
          if constexpr (kFormat == KvFormat::f32) to[d + i] = lanes[i];
          if constexpr (kFormat == KvFormat::bf16) to[d + i] = to_bf16(lanes[i]);
          if constexpr (kScaled) to[d + i] = bits_of(lanes[i] * factor + kRoundingMagic);
        }
      }
    }
    return peak / 127;
  }

  static void store_key(const HeadCache& cache, int position, const float* key) {
    Element* tile = find(cache, position / kLanes);
    const int lane = position % kLanes, head = cache.padded_head;
    Element column[kMaxHeadSize];
    const float scale = narrow(key, cache.head_size, column);
    for (int d = 0; d < head; ++d) tile[d * kLanes + lane] = column[d];
    if constexpr (kScaled) scales(tile, head)[lane] = scale;
  }

  static void store_value(const HeadCache& cache, int position, const float* value) {
    Element* tile = find(cache, position / kLanes);
    const int row = kLanes + position % kLanes, head = cache.padded_head;
    const float scale = narrow(value, cache.head_size, tile + row * head);
    if constexpr (kScaled) scales(tile, head)[row] = scale;
  }
};

}  // namespace
}  // namespace paddock
