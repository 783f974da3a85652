#include "stored_matrix.h"

#include <algorithm>
#include <cstring>

#include "gguf_blocks.h"
#include "require.h"
#include "unaligned.h"

namespace paddock {
namespace {

using enum Encoding;

struct Block {
  int weights, bytes;
};
// By Encoding.
constexpr Block kBlocks[] = {{1, 2},     {1, 2},     {1, 4},   {32, 18},   {32, 20},
                             {256, 144}, {32, 22},   {32, 34}, {32, 18},   {256, 136},
                             {256, 84},  {256, 110}, {32, 24}, {256, 176}, {256, 210},
                             {32, 16},   {32, 32},   {32, 32}, {32, 16}};

size_t row_bytes(Encoding encoding, int inputs) {
  const Block block = kBlocks[static_cast<int>(encoding)];
  return static_cast<size_t>(inputs / block.weights) * block.bytes;
}

// From 32 nibbles in their order to ours, where a byte has one from each half.
void pair_nibbles(Bytes from, PackedGroup& to) {
  using Words = uint64_t __attribute__((vector_size(16)));
  using Sixteen = uint8_t __attribute__((vector_size(16)));
  constexpr uint64_t kLow = 0x0F0F0F0F0F0F0F0F;
  const uint64_t first = read<uint64_t>(from, 0), second = read<uint64_t>(from, 1);
  const auto even = (Sixteen)Words{(first & kLow) | (second & kLow) << 4};
  const auto odd = (Sixteen)Words{(first >> 4 & kLow) | (second & ~kLow)};
  const auto all =
      __builtin_shufflevector(even, odd, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  std::memcpy(to.words, &all, 16);
}

void read_words(const StoredMatrix& matrix, int output, int inputs, int first, int count,
                PackedGroup* groups) {
  const size_t row = matrix.stored_row(output);
  const int words = row_bytes(matrix.encoding, kGroup) / 4, sharing = matrix.group_size / kGroup;
  Bytes at = matrix.row_start(output, inputs) + first * words * 4;
  size_t scale = row * (inputs / matrix.group_size) + first / sharing;
  int left = sharing - first % sharing;
  for (PackedGroup& to : std::span(groups, count)) {
    to.scale = matrix.scales[scale];
    to.offset = matrix.offsets.empty() ? 0 : matrix.offsets[scale];
    if (--left == 0) ++scale, left = sharing;
    if (words == 8) {
      const uint32_t flip = matrix.encoding == signed_bytes ? 128 * kEachByte : 0;
      for (int line = 0; line < 8; ++line) to.words[line] = read<uint32_t>(at, line) ^ flip;
    } else {
      pair_nibbles(at, to);
    }
    at += words * 4;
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

Format StoredMatrix::nearest_format() const {
  if (holds_floats()) return static_cast<Format>(encoding);
  if (encoding == q4_1 || encoding == q4_k) return Format::offset4;
  if (encoding == nibbles) return offsets.empty() ? Format::int4 : Format::offset4;
  return encoding == q4_0 ? Format::int4 : encoding == fp4 ? Format::fp4 : Format::int8;
}

void StoredMatrix::read_packed(int output, int inputs, int first, int count,
                               PackedGroup* groups) const {
  if (encoding >= nibbles) return read_words(*this, output, inputs, first, count, groups);
  read_gguf_packed(encoding, row_start(output, inputs), first, count, groups);
}

void StoredMatrix::read_floats(int output, int inputs, int first, int count, float* weights) const {
  const Bytes row = row_start(output, inputs);
  for (int group = first; group < first + count; ++group, weights += kGroup) {
    if (!has_exact_groups(encoding)) {
      read_gguf_floats(encoding, row, group, weights);
    } else if (!holds_floats()) {
      PackedGroup packed;
      read_packed(output, inputs, group, 1, &packed);
      unpack_group(packed, nearest_format(), weights);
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
