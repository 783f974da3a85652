// Where things lie in the KV cache's tiles.
#pragma once

#include "math/vec.h"

namespace paddock {
namespace {

constexpr int kSpanTiles = kSpan / kLanes, kLineBytes = 64;

// The slots [begin, end) of a span that some rows see. Both grow from row to row.
struct Visible {
  int begin, end;
};

template <KvFormat kFormat>
struct KvTiles {
  static constexpr int kSquareBytes = kLanes * kLanes * kv_bits(kFormat) / 8;
  static constexpr int kScaleBytes = kv_scale_bytes(kFormat);

  // Of the keys, and so where the values start.
  static constexpr size_t half_bytes(int head) { return head / kLanes * kSquareBytes; }

  // Where its keys start, after any scales.
  static PADDOCK_INLINE std::byte* find(const HeadCache& cache, int tile) {
    return cache.first_block + cache.blocks[tile / cache.tiles_per_block] * cache.block_stride +
           tile % cache.tiles_per_block * kv_tile_bytes(kFormat, cache.padded_head) + kScaleBytes;
  }
};

// Where a square has a term of a lane's sum, if an instruction takes kPack terms for each lane.
template <int kPack>
constexpr int place_of(int term, int lane) {
  return (term / kPack * kLanes + lane) * kPack + term % kPack;
}

}  // namespace
}  // namespace paddock
