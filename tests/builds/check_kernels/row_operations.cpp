// Everything between the products: norms, experts, recurrences and sampling.
#include "checker.h"
#include "runners/sampler.h"

namespace paddock {
namespace {

struct RowChecks : Checker {
  void run() {
    check_rowwise();
    check_pointwise();
    check_experts();
    check_recurrent();
    check_sampler();
  }

  void check_rowwise() {
    constexpr int kRows = 9, kHead = 22, kWidth = 3 * kHead;
    const Table x = exact_table(kRows, kWidth, 1), gain = exact_table(1, kWidth, 1.0f / 64);
    const Table turns = exact_table(kRows, kHead, 1.0f / 128);
    const Buffer input = buffer_of(x), normed(runtime_, kRows, kWidth),
                 turned(runtime_, kRows, kWidth);
    Program program(runtime_, kRows);
    program.norm(input, buffer_of(gain), kWidth, 0.5f, normed);
    program.rotary(input, buffer_of(turns), {2, kHead}, turned);
    program.run({range(0, kRows), {{0, kRows, {}}}});
    for (int r = 0; r < kRows; ++r) {
      const double squares = std::inner_product(x[r].begin(), x[r].end(), x[r].begin(), 0.0);
      for (int i = 0; i < kWidth; ++i) {
        const double wanted = x[r][i] / std::sqrt(squares / kWidth + 0.5) * gain[0][i];
        expect_near(normed.row(r)[i], wanted, 1e-5, "the norm");
        const int half = kHead / 2, pair = i % half;
        const float partner = i % kHead < half ? -x[r][i + half] : x[r][i - half];
        const double rotated = x[r][i] * turns[r][pair] + partner * turns[r][half + pair];
        expect_near(turned.row(r)[i], i < 2 * kHead ? rotated : x[r][i], 0, "the rotation");
      }
    }
  }

  void check_pointwise() {
    constexpr int kWidth = 37;
    const Table a = exact_table(1, kWidth, 1.0f / 16), b = exact_table(1, kWidth, 1.0f / 16);
    const Buffer output(runtime_, 1, kWidth);
    for (int kind = 0; kind <= static_cast<int>(Pointwise::at_least); ++kind) {
      Program program(runtime_, 1);
      program.pointwise(static_cast<Pointwise>(kind), buffer_of(a), buffer_of(b), 3, output);
      program.run({{0}, {}});
      for (int i = 0; i < kWidth; ++i) {
        const double x = a[0][i], y = b[0][i];
        const double gelu = y * sigmoid(2 * std::sqrt(2 / M_PI) * (y + 0.044715 * y * y * y));
        const double wanted[] = {(x + y) * 3,          x * y,          x * sigmoid(y),
                                 x * y * sigmoid(y),   x * gelu,       x * 3,
                                 std::tanh(x / 3) * 3, sigmoid(x) * 3, std::min(x, 3.0),
                                 std::max(x, 3.0)};
        expect_near(output.data[i], wanted[kind], 2e-5, "a pointwise operation");
      }
    }
  }

  // Expert e has e + 1 on the diagonals of its three matrices.
  void check_experts() {
    constexpr int kRows = 21, kWidth = 19, kCount = 5;
    Experts experts{{}, {}, kSilu, {2}};
    for (int expert = 0; expert < kCount; ++expert) {
      std::vector<float> diagonal(kWidth * kWidth);
      for (int i = 0; i < kWidth; ++i) diagonal[i * (kWidth + 1)] = expert + 1;
      const StoredMatrix stored{std::as_bytes(std::span(diagonal)), Encoding::f32, kWidth};
      experts.gate_up.push_back(
          {runtime_, {stored, stored}, kWidth, layout_of(Encoding::f32), true});
      experts.down.push_back({runtime_, {stored}, kWidth, layout_of(Encoding::f32), false});
    }
    const Table x = exact_table(kRows, kWidth, 1.0f / 128);
    Table scores = exact_table(kRows, kCount, 1.0f / 64);
    std::ranges::fill(scores[0], 1.0f);
    const Buffer output(runtime_, kRows, kWidth);
    Program program(runtime_, kRows);
    program.experts(buffer_of(x), buffer_of(scores), experts, nullptr, output);
    program.run({range(0, kRows), {}});
    for (int r = 0; r < kRows; ++r) {
      std::vector<int32_t> best = range(0, kCount);
      std::ranges::stable_sort(best, {}, [&](int expert) { return -scores[r][expert]; });
      const double share = sigmoid(scores[r][best[0]] - scores[r][best[1]]);
      for (int i = 0; i < kWidth; ++i) {
        const auto through = [&](double n) {
          return n * std::pow(n * x[r][i], 2) * sigmoid(n * x[r][i]);
        };
        const double wanted = share * through(best[0] + 1) + (1 - share) * through(best[1] + 1);
        expect_near(output.row(r)[i], wanted, 1e-4, "a mixture of experts");
      }
    }
  }

  // One head. Its last rows run twice in one step: straight on, and from a snapshot.
  void check_recurrent() {
    constexpr int kLength = 40, kCut = 35, kRows = 2 * kLength - kCut, kKey = 5, kValue = 37;
    constexpr int kWidth = 2 * kKey + kValue;
    Table x = exact_table(kRows, kWidth, 1.0f / 64), gates = exact_table(kRows, 2, 1.0f / 64);
    for (Table* table : {&x, &gates})
      std::copy_n(&(*table)[kCut], kLength - kCut, &(*table)[kLength]);
    const Table taps = exact_table(4, kWidth, 1.0f / 128);
    const Buffer mixed(runtime_, kRows, kWidth), output(runtime_, kRows, kValue);
    Program program(runtime_, kRows);
    program.convolve(buffer_of(x), buffer_of(taps), slots(3, 4 * 2 * round_up(kWidth, kSlab)),
                     mixed);
    program.delta_rule(mixed, buffer_of(gates), buffer_of({{0.1f}, {0.5f}}), {1, kKey, 1, kValue},
                       slots(3, 4 * kKey * round_up(kValue, kStateColumns)), output);
    program.run({range(0, kRows),
                 {{0, kLength, {}, 0, -1, {{kCut, 1}}}, {kCut, kLength - kCut, {}, 2, 1}}});
    const Table whole = copy_of(output, kRows);
    expect(std::equal(whole.begin() + kLength, whole.end(), &whole[kCut]), "a snapshot");

    double state[kValue][kKey] = {};
    for (int r = 0; r < kLength; ++r) {
      for (int i = 0; i < kWidth; ++i) {
        double sum = taps[3][i];
        for (int age = 0; age <= std::min(r, 2); ++age) sum += x[r - age][i] * taps[2 - age][i];
        expect_near(mixed.row(r)[i], sum * sigmoid(sum), 1e-5, "the convolution");
      }
      const float *query = mixed.row(r), *key = query + kKey, *value = key + kKey;
      const auto dot = [](auto* a, auto* b) { return std::inner_product(a, a + kKey, b, 0.0); };
      const double query_length = std::sqrt((dot(query, query) + 1e-6) * kKey);
      const double key_length = std::sqrt(dot(key, key) + 1e-6);
      for (int v = 0; v < kValue; ++v) {
        for (double& cell : state[v])
          cell *= std::exp(-0.1 * std::log1p(std::exp(gates[r][1] + 0.5)));
        const double change = (value[v] - dot(state[v], key) / key_length) * sigmoid(gates[r][0]);
        for (int k = 0; k < kKey; ++k) state[v][k] += change * key[k] / key_length;
        expect_near(whole[r][v], dot(state[v], query) / query_length, 1e-5, "the delta rule");
      }
    }
  }

  void check_sampler() {
    const std::vector<float> logits = exact_table(1, 1001, 0.5f)[0];
    double total = 0;
    for (float logit : logits) total += std::exp(double{logit});
    const std::vector<SampleRequest> requests = {
        {{0}, 0, -1, 3}, {{1, 5}, 0.99, -1, 0}, {{2, 0, 0.5}, 0.5, -1, 20}, {{}, 0, 1000, 0}};
    const auto samples = sample(runtime_, logits.data(), 0, logits.size(), requests);
    for (const Sample& one : samples) {
      expect_near(one.logprob, logits[one.token] - std::log(total), 2e-5, "a log-probability");
    }
    expect(samples[0].token == std::ranges::max_element(logits) - logits.begin(),
           "greedy sampling");
    expect(logits[samples[1].token] == 63.5f && samples[3].token == 1000, "sampling");

    // A row alone is split among the threads, and one of many is not.
    const std::vector<float> wide = exact_table(1, 9001, 0.5f)[0];
    const std::vector crowd(runtime_.pool.threads(), requests[2]);
    const Sample split = sample(runtime_, wide.data(), 0, wide.size(), {crowd[0]})[0];
    const Sample whole = sample(runtime_, wide.data(), 0, wide.size(), crowd)[0];
    expect(split.token == whole.token && split.top == whole.top, "sampling in blocks");
  }
};

}  // namespace

void check_row_operations(const Checker& checker) { RowChecks{checker}.run(); }

}  // namespace paddock
