// Attention over a list of entries that many heads share: latent and sparse attention. Its part of
// a KernelSet has, as there, plain data and static functions only.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lanes.h"

namespace paddock {

constexpr int kMaxLatentRows = 64;
// As kSpan, but of places in the list.
constexpr int kLatentSpan = 128;

// An entry is two f32 scales, a value and a key. Either may be empty, and each is padded to whole
// vectors. They have scales of their own, since DeepSeek's keys are far larger than its values.
struct EntryForm {
  int value_size, key_size;
  int value_bits;  // 32 is f32; 16 and 8 are integers, beside which the key has 16
};
constexpr int kEntryScaleBytes = 2 * sizeof(float);

static constexpr int in_whole_vectors(int size) { return (size + kLanes - 1) / kLanes * kLanes; }
static constexpr int key_bits(const EntryForm& form) { return form.value_bits == 32 ? 32 : 16; }
static constexpr size_t key_offset(const EntryForm& form) {
  return kEntryScaleBytes + in_whole_vectors(form.value_size) * form.value_bits / 8;
}
static constexpr size_t entry_bytes(const EntryForm& form) {
  return key_offset(form) + in_whole_vectors(form.key_size) * key_bits(form) / 8;
}

// One head of one token. Its score is the sum of its two queries' products.
struct LatentRow {
  const float *value_query, *key_query;  // null in all of a task's rows, or in none
  float* output;
  int entries;  // it sees so many of the list
  float sink;   // a score that takes weight and adds nothing, or minus infinity
};

struct LatentTask {
  EntryForm form;
  const std::byte* const* entries;  // the list from `first`, which starts a span, to `end`
  int first, end;
  const LatentRow* rows;
  int row_count;
  float scale;
  std::byte* scratch;
  // If not null, each span leaves latent_partial_floats() here, for LatentKernel::finish.
  float* partials;
};

static constexpr size_t latent_partial_floats(const EntryForm& form, int rows) {
  return size_t{1} * in_whole_vectors(rows) * (in_whole_vectors(form.value_size) + 2);
}
// For the queries, the totals, and a span's entries once they are widened.
static constexpr size_t latent_scratch_bytes(const EntryForm& form) {
  return sizeof(float) * (2 * kMaxLatentRows + kLatentSpan) *
         (in_whole_vectors(form.value_size) + in_whole_vectors(form.key_size));
}

struct LatentKernel {
  void (*attend)(const LatentTask&);
  // Merges the partial results of all the task's spans, to the bits that attend alone would give.
  void (*finish)(const LatentTask&);
  // For each entry, the sum over the rows of their scores, where positive, times their weights.
  void (*rate)(const LatentTask&, const float* weights, float* ratings);
};

struct LatentKernels {
  void (*store)(const EntryForm&, const float* value, const float* key, std::byte* entry);
  void (*load)(const EntryForm&, const std::byte* entry, float* value, float* key);
  LatentKernel of_floats, of_levels;
};

}  // namespace paddock
