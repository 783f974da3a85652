#include "word_layouts.h"

#include <algorithm>
#include <array>

#include "buffer.h"
#include "unaligned.h"

namespace paddock {
namespace {

// A task takes this many outputs, which in AWQ's layout are one cache line.
constexpr int kOutputs = 128;

// For each word, that of each output.
using Tile = std::vector<std::array<uint32_t, kOutputs>>;

void transpose(Bytes from, size_t stride, std::byte* to, size_t to_stride) {
  transpose_square({from, from + stride, from + 2 * stride, from + 3 * stride}, to, to_stride);
}

// Copies between a tile and its outputs' rows, eight rows at a time.
template <bool kIntoTile, class Byte>
void exchange(Tile& tile, Byte* rows, int outputs) {
  const size_t words = tile.size(), row_bytes = 4 * words;
  const auto copy = [&](int output, size_t word, bool is_square) {
    auto* held = reinterpret_cast<std::byte*>(&tile[word][output]);
    Byte* stored = rows + output * row_bytes + 4 * word;
    if constexpr (kIntoTile) {
      is_square ? transpose(stored, row_bytes, held, 4 * kOutputs)
                : void(std::memcpy(held, stored, 4));
    } else {
      is_square ? transpose(held, 4 * kOutputs, stored, row_bytes)
                : void(std::memcpy(stored, held, 4));
    }
  };
  int output = 0;
  for (; output + 8 <= outputs; output += 8) {
    for (size_t word = 0; word < words; word += 4)
      copy(output, word, true), copy(output + 4, word, true);
  }
  for (; output < outputs; ++output) {
    for (size_t word = 0; word < words; ++word) copy(output, word, false);
  }
}

// Eight inputs' words, of eight outputs each, are a square of nibbles that is transposed.
void read_awq(const PackedWords& from, int first, int outputs, Tile& tile) {
  constexpr int kSquares = kOutputs / 8, kNibbleOf[8] = {0, 4, 1, 5, 2, 6, 3, 7};
  const size_t stride = from.outputs / 2;
  uint32_t rows[8][kSquares] = {};
  for (size_t word = 0; word < tile.size(); ++word) {
    for (size_t input = 0; input < 8; ++input) {
      const Bytes at = &from.bytes[(8 * word + input) * stride + first / 2];
      for (int end = 0; word + 2 < tile.size() && end < 2; ++end) {
        __builtin_prefetch(at + 16 * stride + end * (outputs / 2 - 1));
      }
      outputs == kOutputs ? std::memcpy(rows[input], at, kOutputs / 2)
                          : std::memcpy(rows[input], at, outputs / 2);
    }
    for (const auto& [step, mask] :
         {std::pair{4, 0x0000FFFFu}, {2, 0x00FF00FFu}, {1, 0x0F0F0F0Fu}}) {
      for (int pair = 0; pair < 4; ++pair) {
        uint32_t* __restrict low = rows[pair + pair / step * step];
        uint32_t* __restrict high = rows[pair + pair / step * step + step];
        for (int i = 0; i < kSquares; ++i) {
          const uint32_t difference = (low[i] >> 4 * step ^ high[i]) & mask;
          high[i] ^= difference;
          low[i] ^= difference << 4 * step;
        }
      }
    }
    for (int i = 0; i < kSquares; ++i) {
      for (int j = 0; j < 8; ++j) tile[word][8 * i + j] = rows[kNibbleOf[j]][i];
    }
  }
}

void read_tile(const PackedWords& from, size_t first, int outputs, Tile& tile) {
  if (from.layout == WordLayout::awq) return read_awq(from, first, outputs, tile);
  if (from.layout == WordLayout::by_output) {
    return exchange<true>(tile, &from.bytes[4 * first * tile.size()], outputs);
  }
  for (size_t word = 0; word < tile.size(); ++word) {
    const Bytes at = &from.bytes[4 * (word * from.outputs + first)];
    for (int line = 0; word + 4 < tile.size() && line < 4 * outputs; line += 64) {
      __builtin_prefetch(at + size_t{16} * from.outputs + line);
    }
    std::memcpy(tile[word].data(), at, 4 * outputs);
  }
}

Tile reorder(const Tile& tile, std::span<const int32_t> order, int bits) {
  const int in_word = 32 / bits;
  const uint32_t mask = (1 << bits) - 1;
  Tile ordered(tile.size());
  for (size_t place = 0; place < order.size(); ++place) {
    const uint32_t* __restrict from = tile[order[place] / in_word].data();
    uint32_t* __restrict to = ordered[place / in_word].data();
    const int down = order[place] % in_word * bits, up = place % in_word * bits;
    for (int i = 0; i < kOutputs; ++i) to[i] |= (from[i] >> down & mask) << up;
  }
  return ordered;
}

}  // namespace

void check_order(std::span<const int32_t> order, int inputs) {
  require(std::ssize(order) == inputs, "an order must have a place for each input");
  std::vector<bool> seen(inputs);
  for (const int32_t input : order) {
    require(input >= 0 && input < inputs && !seen[input], "an order must have each input once");
    seen[input] = true;
  }
}

void arrange_words(Runtime& runtime, const PackedWords& from, std::span<const int32_t> order,
                   std::span<std::byte> to) {
  require(from.bits == 4 || from.bits == 8, "packed integers have 4 or 8 bits");
  require(from.layout != WordLayout::awq || (from.bits == 4 && from.outputs % 8 == 0),
          "AWQ has the nibbles of eight outputs in a word");
  const int words = from.inputs / (32 / from.bits);
  require(from.outputs > 0 && words > 0 && from.inputs % kGroup == 0 &&
              from.bytes.size() == size_t{4} * from.outputs * words &&
              to.size() == from.bytes.size(),
          "a matrix's bytes do not match its shape");
  if (!order.empty()) check_order(order, from.inputs);
  runtime.pool.run(divide_up(from.outputs, kOutputs), [&](int task) {
    const size_t first = size_t{1} * task * kOutputs;
    const int outputs = std::min<int>(kOutputs, from.outputs - first);
    Tile tile(words);
    read_tile(from, first, outputs, tile);
    if (!order.empty()) tile = reorder(tile, order, from.bits);
    exchange<false>(tile, &to[4 * first * words], outputs);
  });
}

}  // namespace paddock
