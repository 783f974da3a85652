// Attention, over every format of cache.
#include <bit>

#include "checker.h"

namespace paddock {
namespace {

// By the orthonormal Hadamard matrix of each block, which is its own inverse.
void turn(std::span<float> values, unsigned block) {
  const std::vector<float> old(values.begin(), values.end());
  for (unsigned i = 0; i < values.size(); ++i) {
    double sum = 0;
    for (unsigned j = 0; j < block; ++j) {
      sum += (std::popcount(i & j) % 2 ? -1 : 1) * old[i / block * block + j];
    }
    values[i] = sum / std::sqrt(block);
  }
}

struct AttentionChecks : Checker {
  void run() {
    for (int index = 0; index < kKvFormats; ++index) {
      const auto format = static_cast<KvFormat>(index);
      check_attention(format, {1, 7, kv_bits(format) < 16 ? 64 : 24, 16, 70, 0, false});
      check_attention(format, {2, 1, 80, 48, 40, 9, true});
      check_attention(format, {1, 2, 16, 32, 280, format == KvFormat::f16 ? 20 : 0, true});
    }
  }

  struct AttentionShape {
    int kv_heads, group, head_size, block_size, length, window;
    bool alibi;  // and sinks
  };

  void check_attention(KvFormat format, AttentionShape shape) {
    const auto [kv_heads, group, size, block_size, length, window, alibi] = shape;
    const int heads = kv_heads * group, width = (heads + 2 * kv_heads) * size;
    Table x = exact_table(length, width, 1.0f / 64);
    for (auto& row : x) {
      for (int i = 0; i < width; i += size) row[i] = 127.0f / 64;
    }
    // The integer formats get heads that are whole levels once the kernel has turned them.
    const bool has_levels = kv_bits(format) < 16;
    for (auto& row : x) {
      for (int i = heads * size; format == KvFormat::int4 && i < width; ++i) {
        row[i] = (std::floor(row[i] * 4) + 0.5f) / 4;
      }
    }
    Table given = x;
    for (int token = 0; has_levels && token < length; ++token) turn(given[token], size & -size);
    std::vector<float> slopes;
    for (int head = 0; alibi && head < heads; ++head) slopes.push_back(0.03f / (head + 1));
    const std::vector<float> sinks = exact_table(1, slopes.size(), 1.0f / 64)[0];
    std::vector<int32_t> blocks = range(0, divide_up(length, block_size));
    std::ranges::reverse(blocks);

    given.resize(2 * length, std::vector<float>(width, NAN));
    const Buffer source = buffer_of(given), qkv(runtime_, length, width);
    const Buffer output(runtime_, length, heads * size);
    const size_t page =
        kv_heads * block_size / kLanes * kv_tile_bytes(format, round_up(size, kLanes));
    const KvCache cache(slots(blocks.size(), page), format, block_size, kv_heads, size, 0);
    const float scale = size > 32 ? 0.125f : 0.25f;  // it leaves the queries exact in bf16
    const bool rounds_weights =
        format <= KvFormat::f16 && (name_ == "amx" || name_.find("bf16") != name_.npos);
    // Of the largest weight, where weights are rounded to integers.
    const double half_step = !has_levels ? 0 : 0.501 / (format == KvFormat::int4 ? 127 : 16383);
    const double of_each_weight = rounds_weights ? 0x1p-8 : has_levels ? 1.1e-4 : 0;
    Program program(runtime_, length);
    program.gather(source, qkv);
    program.attention(qkv, cache, scale, window, slopes, sinks, output);
    program.run({range(0, length), {{0, length, {blocks}}}});
    const Table whole = copy_of(output, length);

    for (int token = 0; token < length; token += 1 + length / 60) {
      std::vector<float> actual = whole[token];
      if (has_levels) turn(actual, size & -size);
      for (int head = 0; head < heads; ++head) {
        const int key = (heads + head / group) * size, value = key + kv_heads * size;
        std::vector<double> mix(size), sizes(size), unweighed(size);
        double total = alibi ? std::exp(sinks[head]) : 0, largest = 0;
        for (int seen = window ? std::max(0, token + 1 - window) : 0; seen <= token; ++seen) {
          const float* query = &x[token][head * size];
          const double score = scale * std::inner_product(query, query + size, &x[seen][key], 0.0);
          const double weight = std::exp(score + (alibi ? slopes[head] * (seen - token) : 0));
          total += weight;
          largest = std::max(largest, weight);
          for (int d = 0; d < size; ++d) {
            mix[d] += weight * x[seen][value + d];
            unweighed[d] += std::abs(x[seen][value + d]);
            sizes[d] += std::abs(weight * x[seen][value + d]);
          }
        }
        for (int d = 0; d < size; ++d) {
          const double rounding =
              of_each_weight * (sizes[d] + std::abs(mix[d])) + half_step * largest * unweighed[d];
          expect_near(actual[head * size + d], mix[d] / total, 5e-5 + rounding / total,
                      "attention");
        }
      }
    }
    // A NaN in the last token's value reaches that token, and none before it in the step.
    std::vector<int32_t> ending = range(length - 5, 5);
    ending.back() = 2 * length - 1;
    std::copy_n(source.row(length - 1), width - 1, source.row(ending.back()));
    program.run({ending, {{length - 5, 5, {blocks}}}});
    expect(std::ranges::equal(copy_of(output, 4), std::span(whole).subspan(length - 5, 4)) &&
               std::isnan(output.row(4)[heads * size - 1]),
           "masking");
    // Again in small chunks, over a cache that is full of NaN.
    program.run({range(length, length), {{0, length, {blocks}}}});
    for (int first = 0, count; first < length; first += count) {
      count = std::min<int>(1 + random_() % 7, length - first);
      program.run({range(first, count), {{first, count, {blocks}}}});
      expect(std::ranges::equal(copy_of(output, count), std::span(whole).subspan(first, count)),
             "chunked attention");
    }
  }
};

}  // namespace

void check_attention(const Checker& checker) { AttentionChecks{checker}.run(); }

}  // namespace paddock
