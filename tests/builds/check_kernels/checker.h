// What the checks of one instruction set share.
#pragma once

#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "math/number_formats.h"
#include "runners/program.h"

namespace paddock {

using Table = std::vector<std::vector<float>>;
constexpr Activation kSilu{Activation::Kind::silu};

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Checker {
  void expect(bool holds, const char* what) const {
    if (holds) return;
    std::fprintf(stderr, "%s: %s is wrong\n", name_.c_str(), what);
    std::exit(1);
  }

  void expect_near(float actual, double wanted, double tolerance, const char* what) {
    const bool is_near = std::abs(actual - wanted) <= tolerance;
    if (!is_near) std::fprintf(stderr, "%g is not within %g of %g\n", actual, tolerance, wanted);
    expect(is_near, what);
    digest(actual);
  }

  void digest(float value) { *digest_ = (*digest_ ^ bits_of(value)) * 0x100000001B3; }

  // Whole numbers times a power of two, with 127 in each run of 16. No format has anything to
  // round.
  Table exact_table(int rows, int width, float unit) {
    Table table(rows, std::vector<float>(width));
    for (auto& row : table) {
      for (int i = 0; i < width; ++i) {
        row[i] = unit * (i % 16          ? static_cast<int>(random_() % 255) - 127
                         : random_() % 2 ? 127
                                         : -127);
      }
    }
    return table;
  }

  Buffer buffer_of(const Table& table) {
    Buffer buffer(runtime_, table.size(), table[0].size());
    for (int r = 0; r < buffer.rows; ++r) std::ranges::copy(table[r], buffer.row(r));
    return buffer;
  }

  static std::vector<int32_t> range(int first, int count) {
    std::vector<int32_t> indices(count);
    std::iota(indices.begin(), indices.end(), first);
    return indices;
  }

  static Table copy_of(const Buffer& buffer, int rows) {
    Table table;
    for (int r = 0; r < rows; ++r) table.emplace_back(buffer.row(r), buffer.row(r) + buffer.width);
    return table;
  }

  std::vector<Slots> slots(int count, size_t bytes) {
    return {{runtime_.cache.allocate<std::byte>(count * bytes), count, bytes, bytes}};
  }

  Runtime& runtime_;
  uint64_t* digests_;  // of the float results, and of the quantized ones
  uint64_t* digest_ = digests_;
  const std::string name_ = runtime_.instruction_set.name;
  std::mt19937 random_{};
};

void check_linear_layers(const Checker&);
void check_attention(const Checker&);
void check_latent(const Checker&);
void check_row_operations(const Checker&);
void check_teams(const Checker&, bool has_threads);

}  // namespace paddock
