// Attention over a cache of floats, with products in f32.
#pragma once

#include "math/attention/attention.h"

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

// bf16 lies in pairs, as its dot products want it, and as widens in one operation.
template <KvFormat kCache>
struct FloatNumbers {
  using Input = float;
  using Element = typename KvElement<kCache>::Type;
  static constexpr KvFormat kFormat = kCache;
  static constexpr bool kIsQuantized = false;
  static constexpr int kParts = 1, kPack = kFormat == KvFormat::bf16 ? 2 : 1;

  static void store_key(const HeadCache& cache, int position, const float* key) {
    Element column[kMaxHeadSize];
    narrow(key, cache.head_size, column);
    Element* to = tile_of(cache, position) + place_of<kPack>(0, position % kLanes);
    for (int d = 0, head = cache.padded_head; d < head; d += kPack) {
      __builtin_memcpy(to + d * kLanes, column + d, kPack * sizeof(Element));
    }
  }

  static void store_value(const HeadCache& cache, int position, const float* value) {
    Element row[kMaxHeadSize];
    narrow(value, cache.head_size, row);
    const int head = cache.padded_head;
    put_value(tile_of(cache, position) + head * kLanes, head, position % kLanes, row);
  }

  static void erase(std::byte* values, int head, int slot) {
    const Element zeros[kMaxHeadSize] = {};
    put_value(reinterpret_cast<Element*>(values), head, slot, zeros);
  }

  static void set_query(int, const float* query, int head, float* to) {
    for (int d = 0; d < head; d += kLanes) store(to + d, load(query + d));
  }

  static void enter_span(const std::byte* const*) {}
  static void scale_scores(int, float*, Visible) {}

  // Returns the sum of the weights.
  static PADDOCK_INLINE float weigh(int, const float* scores, float peak, Visible slots,
                                    float* weights, float*) {
    Vec sum = broadcast(0.0f);
    for (int slot = slots.begin; slot < slots.end; slot += kLanes) {
      const Vec weight = decay(load(scores + slot) - broadcast(peak));
      store(weights + slot, weight);
      sum = sum + weight;
    }
    return fold_sum(sum);
  }

  static PADDOCK_INLINE auto mix_of(int, const float* sums, const float*) {
    return [sums](int d) { return load(sums + d); };
  }

 private:
  static Element* tile_of(const HeadCache& cache, int position) {
    return reinterpret_cast<Element*>(KvTiles<kFormat>::find(cache, position / kLanes));
  }

  static void narrow(const float* from, int count, Element* __restrict to) {
    for (int d = 0; d < count; d += kLanes) {
      const Vec values = load_partial(from + d, count - d, 0.0f);
      if constexpr (kFormat == KvFormat::f16) {
        store_f16(to + d, values);
      } else if constexpr (kFormat == KvFormat::f32) {
        store(to + d, values);
      } else {
        float lanes[kLanes];
        store(lanes, values);
        PADDOCK_KEEP_LOOP for (int i = 0; i < kLanes; ++i) to[d + i] = to_bf16(lanes[i]);
      }
    }
  }

  static void put_value(Element* __restrict values, int head, int slot, const Element* row) {
    for (int d = 0; d < head; d += kLanes) {
      Element* to = values + d * kLanes + place_of<kPack>(slot, 0);
      for (int lane = 0; lane < kLanes; ++lane) to[lane * kPack] = row[d + lane];
    }
  }
};

template <KvFormat kCache>
struct WideningDot {
  using Input = float;
  static constexpr KvFormat kFormat = kCache;
  static constexpr int kDepth = 32 / kv_bits(kFormat), kSums = kAccumulators;

  static PADDOCK_INLINE Vec widen(const std::byte* line, int term) {
    if constexpr (kFormat == KvFormat::f32) return load(line);
    if constexpr (kFormat == KvFormat::f16) {
      return load_f16(reinterpret_cast<const uint16_t*>(line) + term * kLanes);
    }
    return term ? keep_bits(load(line), 0xFFFF0000) : shift_bits_left(load(line), 16);
  }

  template <int kCount, int kWidth, class Panel>
  static PADDOCK_INLINE void add(Vec (&sums)[kCount][kWidth], const float* inputs, size_t stride,
                                 Panel panel) {
    PADDOCK_UNROLL for (int term = 0; term < kDepth; ++term) {
      accumulate(
          sums, inputs + term, stride, PADDOCK_LAMBDA(int v) { return widen(panel(v), term); });
      reload();
    }
  }

  static void reorder(auto&) {}
};

template <KvFormat kFormat>
constexpr AttentionKernel kFloatAttention =
    kAttention<FloatNumbers<kFormat>, RegisterMultiplier<WideningDot<kFormat>>>;

}  // namespace
}  // namespace paddock
