#include "quantize.h"

#include <algorithm>
#include <cmath>

#include "number_formats.h"

// Every inner loop runs over the lanes, so that the compiler vectorises it.
#define EACH_LANE _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane)

namespace paddock {
namespace {

using Lanes = float[kLanes];

// NaN becomes `low`.
float round_within(float value, float low, float high) {
  const float above = value > low ? value : low;
  return (above < high ? above : high) + kRoundingMagic - kRoundingMagic;
}

// The weight that is farthest from zero, with its sign; NaN if any is not finite.
void find_extremes(const WeightGroup& weights, Lanes& extreme) {
  Lanes poison = {};
  EACH_LANE extreme[lane] = 0;
  for (const Lanes& row : weights) {
    EACH_LANE {
      extreme[lane] = std::abs(row[lane]) > std::abs(extreme[lane]) ? row[lane] : extreme[lane];
      poison[lane] += row[lane] - row[lane];
    }
  }
  EACH_LANE extreme[lane] += poison[lane];
}

// Tries a few ways to stretch the group over -8 to 7, each with the scale that then fits best.
// Weighing errors by the size of the weight keeps a real model closer than equal or squared
// weights.
void search_int4_scales(const WeightGroup& weights, const Lanes& extreme, Lanes& scale) {
  Lanes best_fit = {};
  EACH_LANE scale[lane] = extreme[lane] / -8;
  for (const float reach : {-8.0f, -7.0f, -7.35f, -7.7f, -8.3f, -8.6f, -9.0f}) {
    Lanes factor, products = {}, squares = {};
    EACH_LANE factor[lane] = reach / extreme[lane];
    for (const Lanes& row : weights) {
      EACH_LANE {
        const float level = round_within(row[lane] * factor[lane], -8, 7);
        const float importance = std::abs(row[lane]);
        products[lane] += importance * level * row[lane];
        squares[lane] += importance * level * level;
      }
    }
    EACH_LANE {
      const float fitted = products[lane] / squares[lane], fit = fitted * products[lane];
      scale[lane] = fit > best_fit[lane] ? fitted : scale[lane];
      best_fit[lane] = fit > best_fit[lane] ? fit : best_fit[lane];
    }
  }
}

}  // namespace

void quantize_group(const WeightGroup& weights, Format format, uint16_t* scales, uint32_t* values) {
  const bool is_int4 = format == Format::int4;
  Lanes extreme, scale, factor;
  find_extremes(weights, extreme);
  if (is_int4) {
    search_int4_scales(weights, extreme, scale);
  } else {
    EACH_LANE scale[lane] = extreme[lane] / -128;
  }
  EACH_LANE {
    scales[lane] = to_f16(scale[lane]);
    factor[lane] = from_f16(scales[lane]) != 0 ? 1 / from_f16(scales[lane]) : 0;
  }

  const float zero = is_int4 ? 8 : 128;
  const int lines = is_int4 ? 4 : 8;
  uint32_t packed[8][kLanes] = {};
  for (int input = 0; input < kGroup; ++input) {
    const int quad = input / 4, shift = input % 4 * 8 + quad / lines * 4;
    EACH_LANE {
      const float level = round_within(weights[input][lane] * factor[lane], -zero, zero - 1);
      packed[quad % lines][lane] |= static_cast<uint32_t>(static_cast<int>(level + zero)) << shift;
    }
  }
  for (int line = 0; line < lines; ++line) std::ranges::copy(packed[line], values + line * kLanes);
}

}  // namespace paddock
