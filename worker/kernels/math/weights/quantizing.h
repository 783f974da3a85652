// Quantizes weights at load, with no calibration data.
//
// Below eight bits, each group's scale is searched for, and then becomes a small multiple of a unit
// that the block shares. Errors are weighed by the size of the weight, which keeps a real model
// closer than equal weights do.
#pragma once

#include "math/number_formats.h"
#include "math/weights/levels.h"

namespace paddock {
namespace {

// Some neighbouring weights of as many outputs as a register holds.
struct Columns {
  const float* first;
  PADDOCK_INLINE Reg operator[](int input) const { return load_reg(first + input * kLanes); }
  PADDOCK_INLINE Columns from(int input) const { return {first + input * kLanes}; }
};

PADDOCK_INLINE Reg magnitude(Reg value) { return (Reg)((RegBits)value & 0x7FFFFFFF); }
// Both return b where either is NaN.
PADDOCK_INLINE Reg larger(Reg a, Reg b) { return a > b ? a : b; }
PADDOCK_INLINE Reg smaller(Reg a, Reg b) { return a < b ? a : b; }
PADDOCK_INLINE Reg inverse(Reg value) { return value != 0 ? 1 / value : Reg{}; }

// Or the compiler would compare and blend, where it can use the minimum and maximum instructions.
PADDOCK_INLINE Reg opaque(float value) {
  RegBits bits = (RegBits)(value - Reg{});
  settle(bits);
  return (Reg)bits;
}

struct Range {
  PADDOCK_INLINE Range(float least, float most) : low(opaque(least)), high(opaque(most)) {}
  // Leaves the rounded value in the low bits. NaN becomes the least.
  PADDOCK_INLINE RegBits bits(Reg value) const {
    return (RegBits)(smaller(larger(value, low), high) + kRoundingMagic);
  }
  PADDOCK_INLINE Reg nearest(Reg value) const { return (Reg)bits(value) - kRoundingMagic; }
  const Reg low, high;
};

// Rounds it in place, and returns its bits.
PADDOCK_INLINE RegBits round_to_f16(Reg& value) {
  uint16_t halves[kRegLanes];
  narrow_f16(halves, value);
  value = widen_f16(halves);
  return widen_u16(halves);
}

// A unit of which `size` is at most so many. An f16 that small is coarse, so it is rounded up.
PADDOCK_INLINE Reg unit_for(Reg size, int most) {
  return size / static_cast<float>(most) + (size > 0 ? 0x1p-25f - Reg{} : Reg{});
}

template <int kCount>
struct Spread {
  PADDOCK_INLINE explicit Spread(Columns weights) {
    Reg squares = {};
    _Pragma("GCC unroll 4") for (int i = 0; i < kCount; ++i) {
      low = smaller(weights[i], low), high = larger(weights[i], high);
      squares += weights[i] * weights[i];
    }
    poison = squares - squares;
    typical = (high - low) * 0.25f;
  }
  PADDOCK_INLINE Reg extreme() const { return high > -low ? high : low; }
  PADDOCK_INLINE Reg importance(Reg weight) const { return typical + magnitude(weight); }

  Reg low = {}, high = {};  // with zero among them
  Reg typical;
  Reg poison;  // NaN if a weight is not finite, and so the model's output will be
};

// A weight is level * step - floor.
struct Ladder {
  Reg step, floor;
};

template <int kBits, class LadderOf>
PADDOCK_INLINE void write_group(Columns weights, int zero, LadderOf ladder_of, std::byte* lines) {
  const Range levels(-zero, (1 << kBits) - 1 - zero);
  const Reg factors[] = {inverse(ladder_of(0).step), inverse(ladder_of(1).step)};
  RegBits quads[kGroupQuads];
  PADDOCK_KEEP_LOOP for (int quad = 0; quad < kGroupQuads; ++quad) {
    RegBits four = {};
    PADDOCK_UNROLL for (int i = 0; i < 4; ++i) {
      const Reg level = (weights[4 * quad + i] + ladder_of(quad / 4).floor) * factors[quad / 4];
      four |= ((levels.bits(level) + zero) & 255) << 8 * i;
    }
    quads[quad] = four;
  }
  write_levels<kBits>(lines, PADDOCK_LAMBDA(int quad) { return quads[quad]; });
}

// With 256 levels, a search would gain nothing.
void quantize_to_8_bits(Columns weights, int groups, std::byte* block) {
  RegBits header[kBlockGroups / 2] = {};
  for (int group = 0; group < groups; ++group) {
    const Columns own = weights.from(group * kGroup);
    const Spread<kGroup> spread(own);
    Ladder ladder{spread.extreme() / -128 + spread.poison, Reg{}};
    header[group / 2] |= round_to_f16(ladder.step) << group % 2 * 16;
    write_group<8>(
        own, 128, PADDOCK_LAMBDA(int) { return ladder; }, block + (4 + 8 * group) * kLineBytes);
  }
  for (int i = 0; i < 4; ++i) store_bits(block + i * kLineBytes, header[i]);
}

// A group, with the sums that give any ladder's error once its levels are known.
template <int kCount>
class Fitter {
 public:
  struct Moments {
    Reg levels = {}, squares = {}, products = {};
  };

  PADDOCK_INLINE explicit Fitter(Columns weights) : spread(weights), weights_(weights) {
    _Pragma("GCC unroll 4") for (int i = 0; i < kCount; ++i) {
      total += importances_[i] = spread.importance(weights[i]);
      weighed += importances_[i] * weights[i];
    }
  }

  // Of the levels that are nearest to weight * factor + shift.
  template <bool kShifted>
  __attribute__((noinline)) Moments round(const Range& range, Reg factor, Reg shift) const {
    Moments sums;
    _Pragma("GCC unroll 4") for (int i = 0; i < kCount; ++i) {
      const Reg scaled = weights_[i] * factor;
      const Reg level = range.nearest(kShifted ? scaled + shift : scaled);
      const Reg counted = importances_[i] * level;
      if (kShifted) sums.levels += counted;
      sums.squares += counted * level;
      sums.products += counted * weights_[i];
    }
    return sums;
  }

  // Less the part that every ladder has.
  PADDOCK_INLINE Reg error(const Moments& sums, Ladder ladder) const {
    const auto [step, floor] = ladder;
    return step * (step * sums.squares - 2 * (sums.products + floor * sums.levels)) +
           floor * (floor * total + 2 * weighed);
  }

  // By least squares. A floor cannot be negative.
  PADDOCK_INLINE Ladder fit(const Moments& sums) const {
    const Reg share = 1 / (total * sums.squares - sums.levels * sums.levels);
    const Reg step = (total * sums.products - weighed * sums.levels) * share;
    const Reg floor = (sums.levels * sums.products - sums.squares * weighed) * share;
    return {floor >= 0 ? step : sums.products / sums.squares, larger(floor, Reg{})};
  }

  const Spread<kCount> spread;
  Reg total = {}, weighed = {};

 private:
  const Columns weights_;
  Reg importances_[kCount];
};

// The candidate with the least error so far, in each lane. One whose error is NaN never wins.
struct Best {
  PADDOCK_INLINE void consider(Ladder other, Reg other_error) {
    const auto wins = other_error < error;
    ladder = {wins ? other.step : ladder.step, wins ? other.floor : ladder.floor};
    error = wins ? other_error : error;
  }
  Ladder ladder;
  Reg error = kInfinity - Reg{};
};

// How many levels past the lowest and the highest a group's ends are put, to be cut off there.
constexpr float kOverhangs[][2] = {{0, 0},         {0.3f, 0.3f},   {-0.3f, -0.3f},
                                   {0.35f, -0.2f}, {-0.2f, 0.35f}, {0.6f, 0.05f},
                                   {0.05f, 0.6f},  {-0.55f, 0},    {0, -0.55f}};

// Q4_K and Q5_K.
template <int kBits>
void quantize_with_floors(Columns weights, int groups, std::byte* block) {
  constexpr float kTop = (1 << kBits) - 1;
  const Range levels(0, kTop), rungs(0, 63);
  Ladder ladders[kBlockGroups], unit = {};
  Reg poison = {};
  for (int group = 0; group < groups; ++group) {
    const Fitter<kGroup> fitter(weights.from(group * kGroup));
    const Reg low = fitter.spread.low, width = fitter.spread.high - low, share = inverse(width);
    Best best{{width / kTop, -low}};
    PADDOCK_KEEP_LOOP for (const auto& [below, above] : kOverhangs) {
      const Reg factor = (kTop + below + above) * share;
      const auto sums = fitter.template round<true>(levels, factor, -low * factor - below);
      const Ladder fitted = fitter.fit(sums);
      best.consider(fitted, fitter.error(sums, fitted));
    }
    ladders[group] = best.ladder;
    unit = {larger(best.ladder.step, unit.step), larger(best.ladder.floor, unit.floor)};
    poison += fitter.spread.poison;
  }
  unit = {unit_for(unit.step, 63) + poison, unit_for(unit.floor, 63)};
  RegBits header[4] = {round_to_f16(unit.step) | round_to_f16(unit.floor) << 16};
  const Ladder per_unit = {inverse(unit.step), inverse(unit.floor)};

  for (int group = 0; group < groups; ++group) {
    const Columns own = weights.from(group * kGroup);
    const Fitter<kGroup> fitter(own);
    const Ladder wanted = ladders[group];
    Best best{};
    // The steps on either side, each with the floor that keeps the middle where it was.
    PADDOCK_KEEP_LOOP for (int side = 0; side < 2; ++side) {
      const Reg step = rungs.nearest(wanted.step * per_unit.step + (side - 0.5f));
      const Reg moved = wanted.floor + (step * unit.step - wanted.step) * (kTop / 2);
      const Reg floor = rungs.nearest(moved * per_unit.floor);
      const Ladder ladder{step * unit.step, floor * unit.floor};
      const Reg factor = inverse(ladder.step);
      const auto sums = fitter.template round<true>(levels, factor, ladder.floor * factor);
      best.consider({step, floor}, fitter.error(sums, ladder));
    }
    const Reg chosen[] = {best.ladder.step, best.ladder.floor};
    for (int which = 0; which < 2; ++which) {
      const RegBits rung = (rungs.bits(chosen[which]) & 63) << group % 4 * 8;
      header[1 + which] |= group < 4 ? rung : (rung & 0x30 * kOneInEachByte) << 2;
      if (group >= 4) header[3] |= (rung & 15 * kOneInEachByte) << 4 * which;
    }
    const Ladder ladder{chosen[0] * unit.step, chosen[1] * unit.floor};
    write_group<kBits>(
        own, 0, PADDOCK_LAMBDA(int) { return ladder; }, block + (4 + kBits * group) * kLineBytes);
  }
  for (int i = 0; i < 4; ++i) store_bits(block + i * kLineBytes, header[i]);
}

// Scales are so coarse beside the levels that the search tries them as they will be stored.
void quantize_to_6_bits(Columns weights, int groups, std::byte* block) {
  constexpr int kHalf = kGroup / 2, kTries = 7;
  const Range levels(-32, 31), rungs(-64, 63);
  const Spread<kBlock> all(weights);
  Reg unit = unit_for(magnitude(all.extreme()), 32 * 60) + all.poison;
  const RegBits unit_bits = round_to_f16(unit);
  const Reg per_unit = inverse(unit);
  RegBits header[4];
  for (int i = 0; i < 4; ++i) header[i] = unit_bits >> 4 * i << 28;
  for (int group = 0; group < groups; ++group) {
    Reg steps[2];
    PADDOCK_KEEP_LOOP for (int half = 0; half < 2; ++half) {
      const int part = 2 * group + half;
      const Fitter<kHalf> fitter(weights.from(part * kHalf));
      const Reg plain = fitter.spread.extreme() * per_unit / -32;
      const Reg outward = plain < 0 ? -1 - Reg{} : 1 - Reg{};
      Best best{};
      PADDOCK_KEEP_LOOP for (int attempt = 0; attempt < kTries; ++attempt) {
        const Reg rung = rungs.nearest(plain + outward * (attempt - 1.0f));
        const auto sums = fitter.round<false>(levels, inverse(rung * unit), Reg{});
        best.consider({rung, Reg{}}, fitter.error(sums, {rung * unit, Reg{}}));
      }
      header[part / 4] |= (rungs.bits(best.ladder.step) & 127) << part % 4 * 7;
      steps[half] = best.ladder.step * unit;
    }
    write_group<6>(
        weights.from(group * kGroup), 32,
        PADDOCK_LAMBDA(int half) { return Ladder{steps[half], Reg{}}; },
        block + (4 + 6 * group) * kLineBytes);
  }
  for (int i = 0; i < 4; ++i) store_bits(block + i * kLineBytes, header[i]);
}

void quantize(const FloatBlock& from, const Layout& layout, int groups, std::byte* block) {
  const int bits = info_of(layout.format).bits;
  const auto columns = bits == 8   ? quantize_to_8_bits
                       : bits == 6 ? quantize_to_6_bits
                       : bits == 5 ? quantize_with_floors<5>
                                   : quantize_with_floors<4>;
  for (int lane = 0; lane < kLanes; lane += kRegLanes) {
    columns({&from.weights[0][lane]}, groups, block + 4 * lane);
  }
}

}  // namespace
}  // namespace paddock
