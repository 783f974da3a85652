#include "gguf_blocks.h"

#include <algorithm>
#include <cmath>

#include "unaligned.h"

namespace paddock {
namespace {

using enum Encoding;

// Q4_K and Q5_K start with two f16 units. Then come a step and a floor for each of eight groups,
// in six bits each; the last four groups keep their top two bits in the bytes of the first four.
struct Ladder {
  Ladder(Bytes block, int group) {
    const auto byte = [&](int index) { return read<uint8_t>(block + 4, index); };
    const auto six_bits = [&](int which) {
      if (group < 4) return byte(group + 4 * which) & 63;
      return (byte(group + 4) >> 4 * which & 15) | byte(group - 4 + 4 * which) >> 6 << 4;
    };
    step = read_f16(block, 0) * six_bits(0);
    floor = -read_f16(block, 1) * six_bits(1);
  }
  float step, floor;
};

// Q4_0 and Q4_1 order their nibbles as we do.
void read_q4_0(Bytes row, int group, PackedGroup& to) {
  to.scale = read_f16(row + 18 * group);
  std::memcpy(to.words, row + 18 * group + 2, 16);
}

void read_q4_1(Bytes row, int group, PackedGroup& to) {
  to.scale = read_f16(row + 20 * group);
  to.offset = read_f16(row + 20 * group, 1) + 8 * to.scale;
  std::memcpy(to.words, row + 20 * group + 4, 16);
}

// Two groups share 32 bytes, one in the low nibbles and one in the high.
void read_q4_k(Bytes row, int group, PackedGroup& to) {
  const Bytes block = row + group / 8 * 144, values = block + 16 + group % 8 / 2 * 32;
  const Ladder ladder(block, group % 8);
  to.scale = ladder.step;
  to.offset = ladder.floor + 8 * ladder.step;
  const auto quad = [&](int i) { return read<uint32_t>(values, i) >> group % 2 * 4 & kLowNibbles; };
  for (int line = 0; line < 4; ++line) to.words[line] = quad(line) | quad(line + 4) << 4;
}

// Four levels, from a word with each weight's fifth bit and then nibbles as in Q4_0.
uint32_t five_bit_quad(Bytes values, int quad) {
  const uint32_t low = read<uint32_t>(values + 4, quad % 4) >> quad / 4 * 4 & kLowNibbles;
  return low | ((read<uint32_t>(values) >> 4 * quad & 15) * 0x204081 & kEachByte) << 4;
}

// The zero point is 16.
void read_q5_0(Bytes row, int group, PackedGroup& to) {
  to.scale = read_f16(row + 22 * group);
  for (int quad = 0; quad < 8; ++quad) {
    to.words[quad] = five_bit_quad(row + 22 * group + 2, quad) + (128 - 16) * kEachByte;
  }
}

void read_q8_0(Bytes row, int group, PackedGroup& to) {
  to.scale = read_f16(row + 34 * group);
  std::memcpy(to.words, row + 34 * group + 2, 32);
  for (uint32_t& word : to.words) word ^= 128 * kEachByte;
}

// The IQ4 types order their nibbles as Q4_0 does, but a nibble stands for one of these.
void look_up_nibbles(Bytes values, PackedGroup& to) {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
  auto* levels = reinterpret_cast<uint8_t*>(to.words);
  for (int i = 0; i < 16; ++i) {
    const uint8_t both = read<uint8_t>(values, i);
    levels[i] = kLevels[both & 15] + 128;
    levels[i + 16] = kLevels[both >> 4] + 128;
  }
}

void read_iq4_nl(Bytes row, int group, PackedGroup& to) {
  to.scale = read_f16(row + 18 * group);
  look_up_nibbles(row + 18 * group + 2, to);
}

// An f16 unit, then the top two bits and the low four of each group's scale.
void read_iq4_xs(Bytes row, int group, PackedGroup& to) {
  const Bytes block = row + group / 8 * 136;
  const int high = read<uint16_t>(block, 1) >> group % 8 * 2 & 3;
  const int low = read<uint32_t>(block, 1) >> group % 8 * 4 & 15;
  to.scale = read_f16(block) * ((low | high << 4) - 32);
  look_up_nibbles(block + 8 + group % 8 * 16, to);
}

// A group of the other types: each half has a step and a floor of its own.
struct Rungs {
  uint8_t levels[kGroup];
  int top;  // the highest level that the type has
  float steps[2], floors[2];

  // Adds `width` bits to each level, from its place in 32 bytes.
  void add_bits(Bytes from, int shift, int width, int place) {
    const uint32_t mask = ((1 << width) - 1) * kEachByte;
    uint32_t quads[8];
    std::memcpy(quads, levels, kGroup);
    for (int i = 0; i < 8; ++i) quads[i] |= (read<uint32_t>(from, i) >> shift & mask) << place;
    std::memcpy(levels, quads, kGroup);
    top = (1 << (place + width)) - 1;
  }
  void set(int half, float step, float floor) { steps[half] = step, floors[half] = floor; }
};

// Sixteen bytes of a four-bit step and floor, 64 of levels, and the two f16 units.
void read_q2_k(Bytes row, int group, Rungs& to) {
  const Bytes block = row + group / 8 * 84;
  to.add_bits(block + 16 + group % 8 / 4 * 32, group % 4 * 2, 2, 0);
  for (int half = 0; half < 2; ++half) {
    const int both = read<uint8_t>(block, group % 8 * 2 + half);
    to.set(half, read_f16(block + 80) * (both & 15), -read_f16(block + 82) * (both >> 4));
  }
}

// 32 bytes of third bits, 64 of low bits, sixteen scales of six bits, and an f16 unit.
void read_q3_k(Bytes row, int group, Rungs& to) {
  const Bytes block = row + group / 8 * 110;
  to.add_bits(block + 32 + group % 8 / 4 * 32, group % 4 * 2, 2, 0);
  to.add_bits(block, group % 8, 1, 2);
  for (int half = 0, i = group % 8 * 2; half < 2; ++half, ++i) {
    const int low = read<uint8_t>(block + 96, i % 8) >> i / 8 * 4 & 15;
    const int high = read<uint8_t>(block + 104, i % 4) >> i / 4 * 2 & 3;
    const float step = read_f16(block + 108) * ((low | high << 4) - 32);
    to.set(half, step, -4 * step);
  }
}

// As Q5_0, with a floor after the scale.
void read_q5_1(Bytes row, int group, Rungs& to) {
  const Bytes block = row + 24 * group;
  for (int quad = 0; quad < 8; ++quad) {
    const uint32_t levels = five_bit_quad(block + 4, quad);
    std::memcpy(to.levels + 4 * quad, &levels, 4);
  }
  to.top = 31;
  for (int half = 0; half < 2; ++half) to.set(half, read_f16(block), read_f16(block, 1));
}

// As Q4_K, with the fifth bits before the nibbles: a byte for each input, a bit for each group.
void read_q5_k(Bytes row, int group, Rungs& to) {
  const Bytes block = row + group / 8 * 176;
  const Ladder ladder(block, group % 8);
  to.add_bits(block + 48 + group % 8 / 2 * 32, group % 2 * 4, 4, 0);
  to.add_bits(block + 16, group % 8, 1, 4);
  for (int half = 0; half < 2; ++half) to.set(half, ladder.step, ladder.floor);
}

// 128 bytes of nibbles, 64 of top bits, a signed scale for each sixteen weights, and an f16 unit.
void read_q6_k(Bytes row, int group, Rungs& to) {
  const Bytes block = row + group / 8 * 210;
  const int side = group % 8 / 4, quarter = group % 4;
  to.add_bits(block + side * 64 + quarter % 2 * 32, quarter / 2 * 4, 4, 0);
  to.add_bits(block + 128 + side * 32, quarter * 2, 2, 4);
  for (int half = 0; half < 2; ++half) {
    const float step = read_f16(block + 208) * read<int8_t>(block + 192, group % 8 * 2 + half);
    to.set(half, step, -32 * step);
  }
}

// The arithmetic has eight bits after the point, in sixteen that may wrap on the way.
template <void (*kRead)(Bytes, int, Rungs&)>
void read_rounded(Bytes row, int group, PackedGroup& to) {
  Rungs from{};
  kRead(row, group, from);
  float peak = 0;
  for (int half = 0; half < 2; ++half) {
    const float last = from.floors[half] + from.top * from.steps[half];
    peak = std::max(peak, std::max(std::abs(from.floors[half]), std::abs(last)));
  }
  // The sum is NaN if a scale is not finite, and so the model's output will be.
  to.scale = peak / 127 + 0 * (from.steps[0] + from.floors[0]);
  const float factor = peak > 1e-30f ? 127 * 256 / peak : 0;
  uint8_t levels[kGroup];
  for (int half = 0; half < 2; ++half) {
    const uint16_t step = bits_of(from.steps[half] * factor + kRoundingMagic);
    const uint16_t floor = bits_of(from.floors[half] * factor + kRoundingMagic) + 0x8080;
#pragma GCC unroll 1
    for (int i = 16 * half; i < 16 * half + 16; ++i) {
      levels[i] = static_cast<uint16_t>(from.levels[i] * step + floor) >> 8;
    }
  }
  std::memcpy(to.words, levels, kGroup);
}

template <void (*kRead)(Bytes, int, PackedGroup&)>
__attribute__((flatten)) void read_groups(Bytes row, int first, int count, PackedGroup* groups) {
  for (int i = 0; i < count; ++i) {
    groups[i].offset = 0;
    kRead(row, first + i, groups[i]);
  }
}

// Both by Encoding, from q4_0 and from q2_k.
constexpr void (*kPackedReaders[])(Bytes, int, int, PackedGroup*) = {
    read_groups<read_q4_0>,
    read_groups<read_q4_1>,
    read_groups<read_q4_k>,
    read_groups<read_q5_0>,
    read_groups<read_q8_0>,
    read_groups<read_iq4_nl>,
    read_groups<read_iq4_xs>,
    read_groups<read_rounded<read_q2_k>>,
    read_groups<read_rounded<read_q3_k>>,
    read_groups<read_rounded<read_q5_1>>,
    read_groups<read_rounded<read_q5_k>>,
    read_groups<read_rounded<read_q6_k>>};
constexpr void (*kRungReaders[])(Bytes, int, Rungs&) = {read_q2_k, read_q3_k, read_q5_1, read_q5_k,
                                                        read_q6_k};

int distance(Encoding from, Encoding to) { return static_cast<int>(to) - static_cast<int>(from); }

}  // namespace

bool has_exact_groups(Encoding encoding) { return encoding < q2_k || encoding > q6_k; }

void read_gguf_packed(Encoding encoding, Bytes row, int first, int count, PackedGroup* groups) {
  kPackedReaders[distance(q4_0, encoding)](row, first, count, groups);
}

void read_gguf_floats(Encoding encoding, Bytes row, int group, float* weights) {
  Rungs from{};
  kRungReaders[distance(q2_k, encoding)](row, group, from);
  for (int i = 0; i < kGroup; ++i) {
    weights[i] = from.levels[i] * from.steps[i / 16] + from.floors[i / 16];
  }
}

}  // namespace paddock
