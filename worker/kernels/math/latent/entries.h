// Writes and reads the entries of a latent cache.
#pragma once

#include "math/number_formats.h"
#include "math/rowwise.h"

namespace paddock {
namespace {

// Two vectors of levels that are no longer than this have a product that fits 32 bits. So a level
// has about eleven bits, as an f16 has.
constexpr float kLongestLevels = 46000;
// With this, and weights that add up to kMostTotalWeight, a weighted sum of values fits too.
constexpr int kMostValueLevel = 8191, kMostTotalWeight = 262000;
constexpr int kMostWordLevel = 32767;

// The step between levels. It is NaN if any value is.
inline float step_for(const float* values, int count, float most) {
  Vec peak{};
  for (int i = 0; i < count; i += kLanes) {
    peak = max(keep_bits(load_partial(values + i, count - i, 0.0f), 0x7FFFFFFF), peak);
  }
  const float by_peak = max_lane(peak) / most;
  const float by_length = __builtin_sqrtf(sum_squares(values, count)) / kLongestLevels;
  return by_peak > by_length ? by_peak : by_length;
}

// Pads with zeros, and returns the step.
template <class Level>
float to_levels(const float* __restrict values, int count, float most, Level* __restrict levels) {
  float step = 1;
  if constexpr (sizeof(Level) == 4) {
    for (int i = 0; i < count; ++i) levels[i] = values[i];
  } else {
    step = step_for(values, count, most);
    const float factor = step > 1e-30f ? 1 / step : 0;
    for (int i = 0; i < count; ++i) levels[i] = bits_of(values[i] * factor + kRoundingMagic);
  }
  for (int i = count; i < in_whole_vectors(count); ++i) levels[i] = 0;
  return step;
}

template <class Body>
PADDOCK_INLINE void with_level(int bits, Body body) {
  bits == 32 ? body(float{}) : bits == 16 ? body(int16_t{}) : body(int8_t{});
}

struct EntryPart {
  int size, bits;
  size_t offset;
};
constexpr int kValuePart = 0, kKeyPart = 1;

inline EntryPart part_of(const EntryForm& form, int part) {
  return part == kKeyPart ? EntryPart{form.key_size, key_bits(form), key_offset(form)}
                          : EntryPart{form.value_size, form.value_bits, kEntryScaleBytes};
}

PADDOCK_INLINE float step_of(const std::byte* entry, int part) {
  return reinterpret_cast<const float*>(entry)[part];
}

inline void store_entry(const EntryForm& form, const float* value, const float* key,
                        std::byte* entry) {
  for (int index = 0; index < 2; ++index) {
    const EntryPart part = part_of(form, index);
    const float most = part.bits == 8 ? 127 : index == kKeyPart ? kMostWordLevel : kMostValueLevel;
    with_level(part.bits, [&]<class Level>(Level) {
      reinterpret_cast<float*>(entry)[index] =
          to_levels(index == kKeyPart ? key : value, part.size, most,
                    reinterpret_cast<Level*>(entry + part.offset));
    });
  }
}

inline void load_entry(const EntryForm& form, const std::byte* entry, float* value, float* key) {
  for (int index = 0; index < 2; ++index) {
    const EntryPart part = part_of(form, index);
    float* __restrict to = index == kKeyPart ? key : value;
    with_level(part.bits, [&]<class Level>(Level) {
      const auto* levels = reinterpret_cast<const Level*>(entry + part.offset);
      const float step = step_of(entry, index);
      for (int i = 0; i < part.size; ++i) to[i] = levels[i] * step;
    });
  }
}

}  // namespace
}  // namespace paddock
