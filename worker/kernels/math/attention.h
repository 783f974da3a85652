// Causal attention that reads the paged cache in place.
//
// A query's context is cut into spans at fixed positions. Each span gets a softmax of its own, and
// the spans are merged in order. So a row's bits depend on neither the block size nor the rows
// beside it, and prefill and decode are the same arithmetic.
#pragma once

#include "math/softmax.h"

namespace paddock {
namespace {

// Part of the arithmetic: another length changes the last bits of every long answer.
constexpr int kSpan = 256;
constexpr int kSpanTiles = kSpan / kLanes;

PADDOCK_INLINE uint16_t* find_tile(const HeadCache& cache, int tile) {
  return cache.first_block + cache.blocks[tile / cache.tiles_per_block] * cache.block_stride +
         static_cast<size_t>(tile % cache.tiles_per_block) * 2 * kLanes * cache.padded_head;
}

void store_kv(const HeadCache& cache, int position, const float* key, const float* value) {
  uint16_t* keys = find_tile(cache, position / kLanes);
  uint16_t* values = keys + kLanes * cache.padded_head;
  const int lane = position % kLanes;
  for (int d = 0; d < cache.head_size; d += kLanes) {
    uint16_t halves[kLanes];
    store_f16(halves, load_partial(key + d, cache.head_size - d, 0.0f));
    for (int i = 0; i < kLanes; ++i) keys[(d + i) * kLanes + lane] = halves[i];
    store_f16(values + lane * cache.padded_head + d,
              load_partial(value + d, cache.head_size - d, 0.0f));
  }
}

// Scores a tile of queries against tiles [first, end) of keys.
template <int kRows, int kWidth>
void score(const float* queries, int head, const uint16_t* const* tiles, int first, int end,
           float* scores) {
  for (; first + kWidth <= end; first += kWidth) {
    Vec sums[kRows][kWidth];
    clear(sums);
    for (int d = 0; d < head; ++d) {
      Vec keys[kWidth];
      PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
        keys[v] = load_f16(tiles[first + v] + d * kLanes);
        // Blocks are scattered, so the hardware cannot see this tile's values or the next keys
        // coming.
        const uint16_t* wanted =
            d % 2 ? tiles[first + v] + head * kLanes : tiles[first + v + kWidth];
        __builtin_prefetch(wanted + d / 2 * 2 * kLanes, 0, 2);
      }
      accumulate(sums, queries + d, head, keys);
    }
    store_tile(scores + first * kLanes, kSpan, sums);
  }
  if constexpr (kWidth > 1) score<kRows, kWidth / 2>(queries, head, tiles, first, end, scores);
}

// Sums the values that each row sees, by weight, for dimensions from `d` on.
template <int kRows, int kWidth>
void mix(const float* weights, const int* visible, int head, const uint16_t* const* tiles, int d,
         float* mixed) {
  for (; d + kWidth * kLanes <= head; d += kWidth * kLanes) {
    Vec sums[kRows][kWidth];
    clear(sums);
    Vec values[kWidth];
    const auto load_values = [&](unsigned slot) __attribute__((always_inline)) {
      const uint16_t* row = tiles[slot / kLanes] + (kLanes + slot % kLanes) * head + d;
      PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) values[v] = load_f16(row + v * kLanes);
    };
    int slot = 0;
    for (; slot < visible[0]; ++slot) {
      load_values(slot);
      accumulate(sums, weights + slot, kSpan, values);
    }
    // A masked slot is skipped, not given a weight of zero: it may hold anything.
    for (; slot < visible[kRows - 1]; ++slot) {
      load_values(slot);
      PADDOCK_UNROLL for (int r = 0; r < kRows; ++r) {
        if (slot >= visible[r]) continue;
        PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
          sums[r][v] = multiply_add(broadcast(weights[r * kSpan + slot]), values[v], sums[r][v]);
        }
      }
    }
    store_tile(mixed + d, head, sums);
  }
  if constexpr (kWidth > 1) mix<kRows, kWidth / 2>(weights, visible, head, tiles, d, mixed);
}

// A softmax over some positions: the largest score, and the sum of exp(score - peak).
struct Mass {
  float peak, sum;
};

void merge(Mass& total, float* total_mix, Mass span, const float* span_mix, int head) {
  const float peak = total.peak > span.peak ? total.peak : span.peak;
  const Vec old_share = exp(broadcast(total.peak - peak));
  const Vec new_share = exp(broadcast(span.peak - peak));
  for (int d = 0; d < head; d += kLanes) {
    store(total_mix + d,
          multiply_add(load(span_mix + d), new_share, load(total_mix + d) * old_share));
  }
  total = {peak, total.sum * old_share.reg[0][0] + span.sum * new_share.reg[0][0]};
}

template <int kRows>
void attend_span(const float* queries, const int* visible, int head, const uint16_t* const* tiles,
                 Mass* totals, float* total_mixes) {
  alignas(64) float scores[kRows * kSpan];
  alignas(64) float mixed[kRows * kMaxHeadSize];
  Mass masses[kRows];
  score<kRows, tile_width(kRows)>(queries, head, tiles, 0, divide_up(visible[kRows - 1], kLanes),
                                  scores);
  for (int r = 0; r < kRows; ++r) {
    float* row = scores + r * kSpan;
    const float peak = maximum(row, visible[r]);
    masses[r] = {peak, exponentiate(row, row, visible[r], peak, 1.0f)};
  }
  mix<kRows, tile_width(kRows)>(scores, visible, head, tiles, 0, mixed);
  for (int r = 0; r < kRows; ++r) {
    merge(totals[r], total_mixes + r * head, masses[r], mixed + r * head, head);
  }
}

void attend(const AttentionTask& task) {
  const int head = task.cache.padded_head, head_size = task.cache.head_size;
  alignas(64) float queries[kMaxAttentionRows * kMaxHeadSize];
  alignas(64) float mixes[kMaxAttentionRows * kMaxHeadSize];
  Mass totals[kMaxAttentionRows];
  int context[kMaxAttentionRows] = {};
  const auto offset = [&](int r, size_t stride) {
    return (task.first_row + r) / task.group * stride +
           (task.first_row + r) % task.group * head_size;
  };

  for (int r = 0; r < task.rows; ++r) {
    const float* query = task.queries + offset(r, task.query_stride);
    for (int d = 0; d < head; d += kLanes) {
      store(queries + r * head + d,
            load_partial(query + d, head_size - d, 0.0f) * broadcast(task.scale));
      store(mixes + r * head + d, broadcast(0.0f));
    }
    totals[r] = {-kInfinity, 0.0f};
    context[r] = task.first_position + (task.first_row + r) / task.group + 1;
  }

  const int longest = context[task.rows - 1];
  for (int start = 0; start < longest; start += kSpan) {
    const uint16_t* tiles[kSpanTiles + 4];  // and the few that score() prefetches
    for (int i = 0; i < kSpanTiles + 4; ++i) {
      tiles[i] = find_tile(task.cache, lesser(start / kLanes + i, (longest - 1) / kLanes));
    }
    int row = 0;
    while (context[row] <= start) ++row;
    for (; row < task.rows; row += kTileRows) {
      with_rows(task.rows - row, [&]<int kRows>() {
        int visible[kRows];
        for (int r = 0; r < kRows; ++r) visible[r] = lesser(context[row + r] - start, kSpan);
        attend_span<kRows>(queries + row * head, visible, head, tiles, totals + row,
                           mixes + row * head);
      });
    }
  }

  for (int r = 0; r < task.rows; ++r) {
    float* output = task.output + offset(r, task.output_stride);
    for (int d = 0; d < head_size; ++d) output[d] = mixes[r * head + d] / totals[r].sum;
  }
}

}  // namespace
}  // namespace paddock
