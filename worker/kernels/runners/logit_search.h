// Searches a row of logits for its likeliest tokens.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "runners/sampler.h"
#include "runtime/buffer.h"

namespace paddock {

// A thread takes so many tokens at a time. It is part of the arithmetic of log-probabilities.
constexpr int kTokensAtOnce = 4096;
// The largest of each run of so many logits is kept, so that a search can skip most of them.
constexpr int kRun = 256;

struct Candidate {
  float logit;
  int token;
  float weight;
  // Likelier sorts first.
  bool operator<(const Candidate& other) const {
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};
using Candidates = std::span<Candidate>;

// Weights are summed as integers, so that the order of a sum cannot matter.
inline int64_t mass_of(float weight) { return static_cast<int64_t>(weight * 0x1p36f); }

// Of at most a block. In two halves, since vectors of floats convert only to 32 bits.
inline int64_t mass_of(const float* weights, int count) {
  static_assert(kTokensAtOnce < 1 << (31 - 18));
  int32_t high = 0, low = 0;
  for (int i = 0; i < count; ++i) {
    const float scaled = weights[i] * 0x1p18f;
    const auto whole = static_cast<int32_t>(scaled);
    high += whole;
    low += static_cast<int32_t>((scaled - whole) * 0x1p18f);
  }
  return (int64_t{high} << 18) + low;
}

inline int64_t mass_of(Candidates candidates) {
  int64_t mass = 0;
  for (const Candidate& candidate : candidates) mass += mass_of(candidate.weight);
  return mass;
}

// The smallest set of the likeliest candidates that reaches `wanted` mass. Its least likely member
// comes last. It halves the range at each turn, so it never sorts.
inline Candidates find_nucleus(Candidates candidates, int64_t wanted) {
  auto first = candidates.begin(), last = candidates.end();
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last);
    if (const int64_t mass = mass_of({first, middle}); mass >= wanted) {
      last = middle;
    } else {
      wanted -= mass;
      first = middle;
    }
  }
  return {candidates.begin(), last};
}

// A row of logits, with the largest of each run.
struct Row {
  void start(const float* row, int vocabulary) {
    logits = row;
    size = vocabulary;
    maxima.resize(divide_up(size, kRun));
  }

  void find_maxima(const KernelSet& kernels, int first, int end) {
    for (int at = first / kRun * kRun; at < end; at += kRun) {
      maxima[at / kRun] = kernels.maximum(logits + at, std::min(kRun, size - at));
    }
  }

  // False if it is not finite.
  bool find_peak(const KernelSet& kernels) {
    peak = kernels.maximum(maxima.data(), maxima.size());
    return std::isfinite(peak);
  }

  int likeliest() const {
    const int run = std::ranges::find(maxima, peak) - maxima.begin();
    return std::find(logits + run * kRun, logits + size, peak) - logits;
  }

  // The `count` likeliest tokens, in no order.
  Candidates find_top(int count, Candidate* top) const {
    if (count == 0) return {};
    // So many runs have a token at least as likely as the bar.
    float bar = std::numeric_limits<float>::lowest();
    if (count < std::ssize(maxima)) {
      std::vector<float> ranked = maxima;
      std::ranges::nth_element(ranked, ranked.begin() + count - 1, std::greater{});
      bar = std::max(bar, ranked[count - 1]);
    }
    int found = 0;
    const auto trim = [&] {
      std::nth_element(top, top + count - 1, top + found);
      found = count;
    };
    for (int first = 0; first < size; first += kRun) {
      if (maxima[first / kRun] < bar) continue;
      for (int token = first, end = std::min(size, first + kRun); token < end; ++token) {
        if (!(logits[token] >= bar)) continue;
        top[found++] = {logits[token], token, 0};
        if (found == 2 * count + 64) {
          trim();
          bar = top[count - 1].logit;
        }
      }
    }
    if (found > count) trim();
    return {top, top + found};
  }

  const float* logits = nullptr;
  int size = 0;
  float peak = 0;
  std::vector<float> maxima;
};

}  // namespace paddock
