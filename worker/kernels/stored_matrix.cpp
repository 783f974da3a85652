#include "stored_matrix.h"

#include <algorithm>
#include <cstring>

#include "number_formats.h"
#include "require.h"

namespace paddock {
namespace {

using enum Encoding;
using Bytes = const std::byte*;

constexpr uint32_t kLowNibbles = 0x0F0F0F0F, kEachByte = 0x01010101;

struct Block {
  int weights, bytes;
};
// By Encoding.
constexpr Block kBlocks[] = {{1, 2},     {1, 2},   {1, 4},     {32, 18},   {32, 20},
                             {256, 144}, {32, 22}, {256, 176}, {256, 210}, {32, 34},
                             {32, 16},   {32, 32}, {32, 32},   {32, 16}};

size_t row_bytes(Encoding encoding, int inputs) {
  const Block block = kBlocks[static_cast<int>(encoding)];
  return static_cast<size_t>(inputs / block.weights) * block.bytes;
}

template <class T>
T read(Bytes at, int index = 0) {
  T value;
  std::memcpy(&value, at + sizeof(T) * index, sizeof(T));
  return value;
}

float read_f16(Bytes at, int index = 0) { return from_f16(read<uint16_t>(at, index)); }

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

// The low four nibbles of a word, each in a byte of its own.
uint32_t spread_nibbles(uint32_t word) {
  word = (word & 0xFF) | (word & 0xFF00) << 8;
  return (word | word << 4) & kLowNibbles;
}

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

// A scale, a word with each weight's fifth bit, then nibbles as in Q4_0. The zero point is 16.
void read_q5_0(Bytes row, int group, PackedGroup& to) {
  const Bytes block = row + 22 * group;
  to.scale = read_f16(block);
  for (int quad = 0; quad < 8; ++quad) {
    const uint32_t low = read<uint32_t>(block + 6, quad % 4) >> quad / 4 * 4 & kLowNibbles;
    const uint32_t fifth = (read<uint32_t>(block + 2) >> 4 * quad & 15) * 0x204081 & kEachByte;
    to.words[quad] = (low | fifth << 4) + (128 - 16) * kEachByte;
  }
}

void read_q8_0(Bytes row, int group, PackedGroup& to) {
  to.scale = read_f16(row + 34 * group);
  std::memcpy(to.words, row + 34 * group + 2, 32);
  for (uint32_t& word : to.words) word ^= 128 * kEachByte;
}

// As Q4_K, with the fifth bits before the nibbles: a byte for each input, a bit for each group.
void read_q5_k(Bytes row, int group, float* __restrict weights) {
  const Bytes block = row + group / 8 * 176, values = block + 48 + group % 8 / 2 * 32;
  const Ladder ladder(block, group % 8);
  for (int i = 0; i < kGroup; ++i) {
    const int low = read<uint8_t>(values, i) >> group % 2 * 4 & 15;
    const int fifth = read<uint8_t>(block + 16, i) >> group % 8 & 1;
    weights[i] = ladder.step * (low | fifth << 4) + ladder.floor;
  }
}

// 128 bytes of nibbles, 64 of top bits, a signed scale for each sixteen weights, and an f16 unit.
void read_q6_k(Bytes row, int group, float* __restrict weights) {
  const Bytes block = row + group / 8 * 210;
  const int half = group % 8 / 4, quarter = group % 4;
  const Bytes lows = block + half * 64 + quarter % 2 * 32, highs = block + 128 + half * 32;
  uint8_t levels[kGroup];
  for (int quad = 0; quad < 8; ++quad) {
    const uint32_t low = read<uint32_t>(lows, quad) >> quarter / 2 * 4 & kLowNibbles;
    const uint32_t both = low | (read<uint32_t>(highs, quad) >> quarter * 2 & 3 * kEachByte) << 4;
    std::memcpy(levels + 4 * quad, &both, 4);
  }
  for (int first = 0; first < kGroup; first += 16) {
    const float scale =
        read_f16(block + 208) * read<int8_t>(block + 192, group % 8 * 2 + first / 16);
    for (int i = first; i < first + 16; ++i) weights[i] = scale * (levels[i] - 32);
  }
}

void read_words(const StoredMatrix& matrix, int output, int inputs, int first, int count,
                PackedGroup* groups) {
  const size_t row = matrix.stored_row(output), length = row_bytes(matrix.encoding, inputs);
  const size_t stride = matrix.rows_are_columns ? matrix.bytes.size() / length * 4 : 4;
  const int words = row_bytes(matrix.encoding, kGroup) / 4, sharing = matrix.group_size / kGroup;
  Bytes at = &matrix.bytes[row * (matrix.rows_are_columns ? 4 : length) + first * words * stride];
  size_t scale = row * (inputs / matrix.group_size) + first / sharing;
  int left = sharing - first % sharing;
  for (PackedGroup& to : std::span(groups, count)) {
    to.scale = matrix.scales[scale];
    to.offset = matrix.offsets.empty() ? 0 : matrix.offsets[scale];
    if (--left == 0) ++scale, left = sharing;
    const auto word = [&](int index) { return read<uint32_t>(at + index * stride); };
    if (words == 8) {
      const uint32_t flip = matrix.encoding == signed_bytes ? 128 * kEachByte : 0;
      for (int line = 0; line < 8; ++line) to.words[line] = word(line) ^ flip;
    } else {
      const auto quad = [&](int i) { return spread_nibbles(word(i / 2) >> i % 2 * 16); };
      for (int line = 0; line < 4; ++line) to.words[line] = quad(line) | quad(line + 4) << 4;
    }
    at += words * stride;
  }
}

template <void (*kRead)(Bytes, int, PackedGroup&)>
void read_blocks(Bytes row, int first, int count, PackedGroup* groups) {
  for (int i = 0; i < count; ++i) {
    groups[i].offset = 0;
    kRead(row, first + i, groups[i]);
  }
}

}  // namespace

void StoredMatrix::check(int inputs) const {
  require(inputs % kBlocks[static_cast<int>(encoding)].weights == 0,
          "a matrix's rows are not whole blocks");
  const size_t length = row_bytes(encoding, inputs), stored_rows = bytes.size() / length;
  require(outputs > 0 && bytes.size() % length == 0 &&
              (rows.empty() ? stored_rows : rows.size()) == static_cast<size_t>(outputs),
          "a matrix's bytes do not match its shape");
  for (size_t row : rows) require(row < stored_rows, "a matrix has no such row");
  if (encoding < nibbles) return;
  require(group_size > 0 && group_size % kGroup == 0 && inputs % group_size == 0 &&
              scales.size() == stored_rows * (inputs / group_size),
          "a matrix's scales do not match its shape");
  require(offsets.empty() || (encoding == nibbles && offsets.size() == scales.size()),
          "a matrix's offsets do not match its scales");
}

const std::byte* StoredMatrix::row_start(int output, int inputs) const {
  return &bytes[stored_row(output) * row_bytes(encoding, inputs)];
}

std::optional<Format> StoredMatrix::exact_format() const {
  if (holds_floats() || encoding == q5_k || encoding == q6_k) return {};
  if (encoding == q4_1 || encoding == q4_k) return Format::offset4;
  if (encoding == nibbles) return offsets.empty() ? Format::int4 : Format::offset4;
  return encoding == q4_0 ? Format::int4 : encoding == fp4 ? Format::fp4 : Format::int8;
}

void StoredMatrix::read_packed(int output, int inputs, int first, int count,
                               PackedGroup* groups) const {
  if (encoding >= nibbles) return read_words(*this, output, inputs, first, count, groups);
  const auto read_row = encoding == q4_0   ? read_blocks<read_q4_0>
                        : encoding == q4_1 ? read_blocks<read_q4_1>
                        : encoding == q4_k ? read_blocks<read_q4_k>
                        : encoding == q5_0 ? read_blocks<read_q5_0>
                                           : read_blocks<read_q8_0>;
  read_row(row_start(output, inputs), first, count, groups);
}

void StoredMatrix::read_floats(int output, int inputs, int first, int count, float* weights) const {
  const Bytes row = row_start(output, inputs);
  for (int group = first; group < first + count; ++group, weights += kGroup) {
    if (const std::optional<Format> format = exact_format()) {
      PackedGroup packed;
      read_packed(output, inputs, group, 1, &packed);
      unpack_group(packed, *format, weights);
    } else if (!holds_floats()) {
      (encoding == q5_k ? read_q5_k : read_q6_k)(row, group, weights);
    } else {
      for (int i = 0, input = group * kGroup; i < kGroup; ++i, ++input) {
        weights[i] = input >= inputs   ? 0
                     : encoding == f32 ? read<float>(row, input)
                     : encoding == f16 ? read_f16(row, input)
                                       : from_bf16(read<uint16_t>(row, input));
      }
    }
  }
}

void unpack_group(const PackedGroup& group, Format format, float* weights) {
  uint8_t values[kGroup];
  std::memcpy(values, group.words, kGroup * value_bits(format) / 8);
  for (int i = 0; i < kGroup; ++i) {
    const int nibble = values[i % 16] >> i / 16 * 4 & 15;
    const int level = format == Format::int8  ? values[i] - 128
                      : format == Format::fp4 ? kFp4Levels[nibble]
                                              : nibble - 8;
    weights[i] = level * group.scale + group.offset;
  }
}

}  // namespace paddock
