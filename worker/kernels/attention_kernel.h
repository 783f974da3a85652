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

enum class KvFormat { bf16, f16, f32, int8 };
constexpr const char* kKvFormatNames[] = {"bf16", "f16", "f32", "int8"};
constexpr int kKvFormats = sizeof kKvFormatNames / sizeof *kKvFormatNames;

// One head's share of the KV cache. A tile holds kLanes positions: keys as [padded_head][lane], so
// that positions fill the lanes, then values as [position][padded_head]. In int8 there follow an
// f32 scale for each key and then one for each value. An Upgrade lays the same bytes out its own
// way.
static constexpr size_t kv_tile_bytes(KvFormat format, int padded_head) {
  const int bytes = format == KvFormat::f32 ? 4 : format == KvFormat::int8 ? 1 : 2;
  return 2 * kLanes * (padded_head * bytes + (format == KvFormat::int8 ? 4 : 0));
}

struct HeadCache {
  std::byte* first_block;
  size_t block_stride;
  int tiles_per_block;
  int head_size, padded_head;
  const int32_t* blocks;  // the sequence's block table
};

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
  int window;           // a token sees this many positions, its own included
  const float* slopes;  // ALiBi, one for each head of the group; may be null
  const float* sinks;   // for each head, a score that takes weight and adds nothing; may be null
  int first_span, end_span;
  // If not null, the result is left here for AttentionKernel::finish, as
  // [row][span][padded_head + kLanes], and a task for `attend` has one span.
  float* partials;
  size_t partial_stride;  // from row to row
  int horizon = 0;        // if not 0, every row sees the positions before it, later ones too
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
