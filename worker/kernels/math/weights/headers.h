// From a block's header to the steps and offsets of its groups.
#pragma once

#include "math/weights/block_reading.h"

namespace paddock {
namespace {

// The kernels' product of a step and kRoundingMagic must be exact.
PADDOCK_INLINE Reg to_22_bits(Reg value) { return (Reg)((RegBits)value & ~3u); }

// A unit, to multiply a field of any byte by. Scaling the unit saves shifting the field.
struct Unit {
  PADDOCK_INLINE explicit Unit(Reg unit) {
    PADDOCK_UNROLL for (int i = 0; i < 4; ++i) by_byte[i] = unit * (1.0f / (1 << 8 * i));
  }
  // The field must leave the byte's top bit out.
  PADDOCK_INLINE Reg times(RegBits word, int byte, uint32_t mask) const {
    return to_floats(word & mask << 8 * byte) * by_byte[byte];
  }
  Reg by_byte[4];
};

PADDOCK_INLINE void read_f16_scales(const Layout&, Fields header, Unpacking to) {
  PADDOCK_UNROLL for (int i = 0; i < kBlockGroups; ++i) to.set_step(i, header.f16(2 * i));
}

PADDOCK_INLINE void read_scale_list(const Layout& layout, Fields header, Unpacking to) {
  const auto [format, count, has_zero_points] = layout.scales;
  const int each = kBlockGroups / count, zero_points = 4 * (layout.header_lines - words_of(count));
  for (int i = 0; i < count; ++i) {
    const Reg step = format == Format::f16    ? header.f16(2 * i)
                     : format == Format::bf16 ? (Reg)(header.bits(2 * i, 0, 16) << 16)
                                              : to_22_bits((Reg)header.word(i));
    for (int group = i * each; group < (i + 1) * each; ++group) to.set_step(group, step);
    if (!has_zero_points) continue;
    const Reg offset = -step * to_floats(header.signed_bits(zero_points + i, 0, 8) + 8);
    for (int group = i * each; group < (i + 1) * each; ++group) to.set_offset(group, offset);
  }
}

template <int kZero>
PADDOCK_INLINE Reg offset_of(Reg step, Reg floor) {
  return kZero ? scale_and_shift(step, float{kZero} - Reg{}, floor) : floor;
}

// Q4_1 and Q5_1: a step and a floor.
template <int kZero>
PADDOCK_INLINE void read_floors(const Layout&, Fields header, Unpacking to) {
  PADDOCK_UNROLL for (int i = 0; i < kBlockGroups; ++i) {
    const Reg step = header.f16(4 * i);
    to.set_step(i, step);
    to.set_offset(i, offset_of<kZero>(step, header.f16(4 * i + 2)));
  }
}

// Two f16 units, and then for each sixteen weights a step and a floor of four bits.
PADDOCK_INLINE void read_q2_k(const Layout&, Fields header, Unpacking to) {
  const Unit step(header.f16(0)), floor(-header.f16(2));
  PADDOCK_UNROLL for (int word = 0; word < 4; ++word) {
    const RegBits steps = header.word(1 + word), floors = steps >> 4;
    PADDOCK_UNROLL for (int i = 0; i < 4; ++i) {
      to.set_step(4 * word + i, step.times(steps, i, 15));
      to.set_offset(4 * word + i, floor.times(floors, i, 15));
    }
  }
}

// Sixteen scales of six bits, plus 32: their low nibbles, their top bits, and then an f16 unit.
PADDOCK_INLINE void read_q3_k(const Layout&, Fields header, Unpacking to) {
  const Unit unit(header.f16(12));
  const Reg start = -32 * unit.by_byte[0];
  PADDOCK_UNROLL for (int word = 0; word < 4; ++word) {
    const RegBits four = header.quad(word % 2, word / 2 * 4, 4) | header.quad(2, 2 * word, 2) << 4;
    PADDOCK_UNROLL for (int i = 0; i < 4; ++i) {
      to.set_step(4 * word + i,
                  scale_and_shift(to_floats(four & 63 << 8 * i), unit.by_byte[i], start));
    }
  }
}

// Q4_K and Q5_K start with two f16 units. Then come a step (0) and a floor (1) for each of eight
// groups, in six bits each; the last four groups keep their top two in the bytes of the first four.
template <int kZero>
PADDOCK_INLINE void read_rungs(const Layout&, Fields header, Unpacking to) {
  const Unit step_unit(header.f16(0)), floor_unit(-header.f16(2));
  PADDOCK_UNROLL for (int half = 0; half < 2; ++half) {
    const auto rungs = PADDOCK_LAMBDA(int which) {
      return half ? header.quad(3, 4 * which, 4) | header.quad(1 + which, 6, 2) << 4
                  : header.word(1 + which);
    };
    const RegBits steps = rungs(0), floors = rungs(1);
    PADDOCK_UNROLL for (int i = 0; i < 4; ++i) {
      const Reg step = step_unit.times(steps, i, 63);
      to.set_step(4 * half + i, step);
      to.set_offset(4 * half + i, offset_of<kZero>(step, floor_unit.times(floors, i, 63)));
    }
  }
}

// A signed byte for each sixteen weights, and an f16 unit.
PADDOCK_INLINE void read_q6_k(const Layout&, Fields header, Unpacking to) {
  const Reg unit = header.f16(16);
  PADDOCK_UNROLL for (int i = 0; i < 16; ++i) {
    to.set_step(i, unit * to_floats(header.signed_bits(i, 0, 8)));
  }
}

// Each word has four signed scales of seven bits, and then a nibble of the f16 unit.
PADDOCK_INLINE void read_int6(const Layout&, Fields header, Unpacking to) {
  RegBits nibbles = {};
  PADDOCK_UNROLL for (int i = 0; i < 4; ++i) nibbles |= header.word(i) >> 28 << 4 * i;
  const Reg unit = from_halves(nibbles);
  PADDOCK_UNROLL for (int i = 0; i < 16; ++i) {
    to.set_step(i, unit * to_floats(header.signed_bits(i / 4 * 4, i % 4 * 7, 7)));
  }
}

// An f16 unit, then the top two bits and the low four of each group's scale.
PADDOCK_INLINE void read_iq4_xs(const Layout&, Fields header, Unpacking to) {
  const Reg unit = header.f16(0), start = -32 * unit;
  PADDOCK_UNROLL for (int i = 0; i < kBlockGroups; ++i) {
    const RegBits scale = header.bits(4, 4 * i, 4) | header.bits(2, 2 * i, 2) << 4;
    to.set_step(i, scale_and_shift(to_floats(scale), unit, start));
  }
}

// A scale is an exponent. Both four-bit floats halve theirs, since our levels are doubled.
PADDOCK_INLINE void read_mxfp4(const Layout&, Fields header, Unpacking to) {
  PADDOCK_UNROLL for (int i = 0; i < kBlockGroups; ++i) {
    to.set_step(i, (Reg)(header.byte(i) << 23) * 0.5f);
  }
}

// The scales are unsigned E4M3, with NaN for zero. They are an f16's bits but for the bias.
PADDOCK_INLINE void read_nvfp4(const Layout&, Fields header, Unpacking to) {
  const Reg factor = (Reg)header.word(4) * 128;
  PADDOCK_UNROLL for (int i = 0; i < 16; ++i) {
    const RegBits scale = header.byte(i);
    to.set_step(i, to_22_bits(from_halves((scale & (RegBits)(scale != 127) & 127) << 7) * factor));
  }
}

void read_scales(const Layout& layout, const std::byte* block, size_t stride, int panels,
                 UnpackedBlock* to) {
  const auto read = PADDOCK_LAMBDA(auto* each) { each(layout, block, stride, panels, to); };
  using enum Encoding;
  switch (layout.encoding) {
    case q4_1:
      return read(in_each_lane<read_floors<0>>);
    case q5_1:
      return read(in_each_lane<read_floors<16>>);
    case q2_k:
      return read(in_each_lane<read_q2_k>);
    case q3_k:
      return read(in_each_lane<read_q3_k>);
    case q4_k:
      return read(in_each_lane<read_rungs<0>>);
    case q5_k:
      return read(in_each_lane<read_rungs<16>>);
    case q6_k:
      return read(in_each_lane<read_q6_k>);
    case int6:
      return read(in_each_lane<read_int6>);
    case iq4_xs:
      return read(in_each_lane<read_iq4_xs>);
    case mxfp4:
      return read(in_each_lane<read_mxfp4>);
    case nvfp4:
      return read(in_each_lane<read_nvfp4>);
    default:
      return read(has_scales_apart(layout.encoding) ? in_each_lane<read_scale_list>
                                                    : in_each_lane<read_f16_scales>);
  }
}

}  // namespace
}  // namespace paddock
