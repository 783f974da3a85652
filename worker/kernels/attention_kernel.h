// Attention's part of a KernelSet. As there, plain data and static functions only.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lanes.h"

namespace paddock {

constexpr int kMaxHeadSize = 512;
constexpr int kMaxAttentionRows = 48;
// Attention takes a softmax over each span of this many positions. It is part of the arithmetic:
// another length changes the last bits of every long answer.
constexpr int kSpan = 256;

enum class KvFormat { bf16, f16, f32, int8, int4 };
constexpr const char* kKvFormatNames[] = {"bf16", "f16", "f32", "int8", "int4"};
constexpr int kKvFormats = sizeof kKvFormatNames / sizeof *kKvFormatNames;

static constexpr int kv_bits(KvFormat format) {
  constexpr int kBits[] = {16, 16, 32, 8, 4};
  return kBits[static_cast<int>(format)];
}

// One head's share of the KV cache is in tiles of kLanes positions. In int8 and int4 a tile starts
// with an f32 scale for each key and then for each value. Its keys, and then its values, have a
// square for every kLanes dimensions. A key has a lane of each square, and a value a row of lanes.
// The order within a square is that in which the instruction set's products read it.
static constexpr size_t kv_scale_bytes(KvFormat format) {
  return kv_bits(format) < 16 ? 2 * kLanes * sizeof(float) : 0;
}
static constexpr size_t kv_tile_bytes(KvFormat format, int padded_head) {
  return 2 * kLanes * padded_head * kv_bits(format) / 8 + kv_scale_bytes(format);
}

struct HeadCache {
  std::byte* first_block;
  size_t block_stride;
  int tiles_per_block;
  int head_size, padded_head;
  const int32_t* blocks;  // the sequence's block table
};

// Some positions of a sequence that show an image, row by row.
struct Picture {
  int first, tokens, columns;
};

// Which positions a token sees.
struct AttentionMask {
  int window;               // so many, its own included
  bool is_chunked = false;  // or only those since the last multiple of that
  int horizon = 0;          // if not 0, all before this, and the window reaches forward too
  // Within one of these, a token also sees the later ones.
  const Picture* pictures = nullptr;
  int picture_count = 0;
};

static constexpr int first_seen(const AttentionMask& mask, int position) {
  if (mask.is_chunked) return position - position % mask.window;
  return position < mask.window ? 0 : position + 1 - mask.window;
}
static constexpr int end_seen(const AttentionMask& mask, int position) {
  for (int i = 0; i < mask.picture_count; ++i) {
    const Picture& picture = mask.pictures[i];
    const int end = picture.first + picture.tokens;
    if (picture.first <= position && position < end) return end;
  }
  if (!mask.horizon) return position + 1;
  return mask.window < mask.horizon - position ? position + mask.window : mask.horizon;
}

// Row r is query head r % group of the sequence's token r / group, counted within this step.
struct AttentionTask {
  HeadCache cache;
  const float* queries;
  size_t query_stride;
  float* output;
  size_t output_stride;
  int group;
  int first_position;
  int first_row, rows;
  float scale;
  AttentionMask mask;
  const float* slopes;  // ALiBi, one for each head of the group; may be null
  const float* sinks;   // for each head, a score that takes weight and adds nothing; may be null
  // Added to a score, by the key's position less the query's. May be null; needs a group of one.
  const float* distance_biases = nullptr;
  int first_span, end_span;
  // If not null, the result is left here for AttentionKernel::finish, as
  // [row][span - first_span][padded_head + kLanes].
  float* partials;
  size_t partial_stride;  // from row to row
};

struct AttentionKernel {
  // Different threads may store a position's key, its value, and other positions, all at once.
  void (*store_key)(const HeadCache&, int position, const float* key);
  void (*store_value)(const HeadCache&, int position, const float* value);
  void (*attend)(const AttentionTask&);
  // Merges the partial results of all the task's spans, to the bits that attend alone would give.
  void (*finish)(const AttentionTask&);
};

struct AttentionKernels {
  AttentionKernel by_format[kKvFormats];
};

}  // namespace paddock
