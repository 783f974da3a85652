// The KV cache as bf16 products read it: in lines of a pair for each lane, like a panel of weights.
// Keys are [dimension / 2][position][2], and values [dimension / kLanes][position / 2][lane][2].
#pragma once

#include "math/attention/kv_tiles.h"

namespace paddock {
namespace {

struct Bf16KvTiles : KvTiles<KvFormat::bf16> {
  // The lines of so many dimensions from `d` on, which is a multiple of kLanes.
  static PADDOCK_INLINE Element* values(Element* tile, int head, int d) {
    return tile + (head + d) * kLanes;
  }

  static void store_key(const HeadCache& cache, int position, const float* key) {
    Element column[kMaxHeadSize];
    narrow(key, cache.head_size, column);
    Element* to = find(cache, position / kLanes) + position % kLanes * 2;
    for (int d = 0; d < cache.padded_head; d += 2) {
      __builtin_memcpy(to + d * kLanes, column + d, 2 * sizeof(Element));
    }
  }

  static void store_value(const HeadCache& cache, int position, const float* value) {
    Element row[kMaxHeadSize];
    narrow(value, cache.head_size, row);
    Element* tile = find(cache, position / kLanes);
    const int slot = position % kLanes, head = cache.padded_head;
    for (int d = 0; d < head; d += kLanes) {
      Element* to = values(tile, head, d) + slot / 2 * 2 * kLanes + slot % 2;
      for (int lane = 0; lane < kLanes; ++lane) to[2 * lane] = row[d + lane];
    }
  }
};

}  // namespace
}  // namespace paddock
