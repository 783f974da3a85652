// Checks every instruction set that the CPU offers against plain loops in double precision, on
// awkward shapes, and checks that batching changes no bit. For each set that passes, it prints its
// name and a digest of its float and quantized results, by which sets can be compared.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#include "math/number_formats.h"
#include "runners/program.h"
#include "runners/sampler.h"

using namespace paddock;

namespace {

using Table = std::vector<std::vector<float>>;
constexpr Format kFormats[] = {Format::bf16, Format::f16, Format::f32, Format::int8, Format::int4};
constexpr Activation kSilu{Activation::Kind::silu};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

class Checker {
 public:
  Checker(const std::string& name, int threads)
      : name_(name), threads_(threads), runtime_(name, std::vector<std::vector<int>>(threads)) {}

  void run() {
    for (Format format : kFormats) {
      digest_ = &digests_[value_bits(format) < 16];
      for (auto [inputs, outputs] : {std::pair{1, 1}, {33, 70}, {200, 17}}) {
        for (bool gated : {false, true}) check_linear(format, inputs, outputs, gated);
      }
    }
    for (Encoding encoding : {Encoding::nibbles, Encoding::fp4}) check_stored_nibbles(encoding);
    for (const BlockForm& form : kBlockForms) {
      if (form.weights > 1) check_decoding(static_cast<Encoding>(&form - kBlockForms));
    }
    digest_ = &digests_[0];
    if (threads_ > 1) runtime_.pool.reshape({{}, {}});
    for (Format format : std::span(kFormats).first(4)) {
      check_attention(format, {1, 7, 24, 16, 70, 0, false});
      check_attention(format, {2, 1, 80, 48, 40, 9, true});
      check_attention(format, {1, 2, 16, 32, 280, format == Format::f16 ? 20 : 0, true});
    }
    check_rowwise();
    check_pointwise();
    check_experts();
    check_recurrent();
    check_sampler();
    std::printf("%s %016lx %016lx\n", name_.c_str(), digests_[0], digests_[1]);
  }

 private:
  struct AttentionShape {
    int kv_heads, group, head_size, block_size, length, window;
    bool alibi;  // and sinks
  };

  void expect(bool holds, const char* what) const {
    if (holds) return;
    std::fprintf(stderr, "%s: %s is wrong\n", name_.c_str(), what);
    std::exit(1);
  }

  void expect_near(float actual, double wanted, double tolerance, const char* what) {
    expect(std::abs(actual - wanted) <= tolerance, what);
    *digest_ = (*digest_ ^ bits_of(actual)) * 0x100000001B3;
  }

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

  void check_linear(Format format, int inputs, int outputs, bool gated) {
    std::vector<float> stored[2];
    std::vector<StoredMatrix> parts;
    Table weights[2];
    for (int part = 0; part <= gated; ++part) {
      for (int i = 0; i < outputs * inputs; ++i) {
        stored[part].push_back((static_cast<int>(random_() % 2001) - 1000) / 999.0f);
      }
      parts.push_back({std::as_bytes(std::span(stored[part])), Encoding::f32, outputs});
      const Matrix packed(runtime_, {parts.back()}, inputs, format, false);
      weights[part].assign(outputs, std::vector<float>(inputs));
      for (int n = 0; n < outputs; ++n) packed.copy_row(n, weights[part][n].data());
      for (int i = 0; i < outputs * inputs; ++i) {
        const double error = std::abs(weights[part][i / inputs][i % inputs] - stored[part][i]);
        expect(error < (format == Format::int4 ? 0.25 : 0.01), "packing");
      }
    }
    check_product(Matrix(runtime_, parts, inputs, format, gated), weights);
  }

  // The formats that only a quantized checkpoint brings. The first rows are each format's extremes.
  void check_stored_nibbles(Encoding encoding) {
    constexpr int kInputs = 96, kOutputs = 70;
    const bool is_fp4 = encoding == Encoding::fp4;
    std::vector<uint8_t> bytes(kOutputs * kInputs / 2);
    for (uint8_t& byte : bytes) byte = random_();
    std::fill_n(&bytes[0], kInputs / 2, 0x77);
    std::fill_n(&bytes[kInputs / 2], kInputs / 2, 0xFF);
    const std::vector<float> scales = exact_table(1, kOutputs * kInputs / kGroup, 0x1p-10f)[0];
    const std::vector<float> offsets = exact_table(1, is_fp4 ? 0 : scales.size(), 0x1p-8f)[0];
    Table weights[2] = {Table(kOutputs), {}};
    for (int i = 0; i < kOutputs * kInputs; ++i) {
      const int nibble = bytes[i / 2] >> i % 2 * 4 & 15;
      const float scale = scales[i / kGroup];
      weights[0][i / kInputs].push_back(is_fp4 ? kFp4Levels[nibble] * scale
                                               : (nibble - 8) * scale + offsets[i / kGroup]);
    }
    const StoredMatrix stored{.bytes = std::as_bytes(std::span(bytes)),
                              .encoding = encoding,
                              .outputs = kOutputs,
                              .group_size = kGroup,
                              .scales = scales,
                              .offsets = offsets};
    const Matrix packed(runtime_, {stored}, kInputs, Format::int4, false);
    expect(packed.format == (is_fp4 ? Format::fp4 : Format::offset4), "a stored format");
    check_product(packed, weights);
  }

  // On any bytes at all, this set must pack and widen as the portable one does, which Python's
  // tests compare with each format's own library.
  void check_decoding(Encoding encoding) {
    const BlockForm& form = form_of(encoding);
    const int outputs = 19, inputs = 256 + form.weights;
    std::vector<uint8_t> bytes(outputs * inputs / form.weights * form.bytes);
    std::vector<uint32_t> grid(form.grid_words);
    for (uint8_t& byte : bytes) byte = random_();
    for (uint32_t& word : grid) word = random_();
    const std::vector<float> scales = exact_table(1, outputs * inputs / kGroup, 0x1p-10f)[0];
    const StoredMatrix stored{
        std::as_bytes(std::span(bytes)), encoding, outputs, {}, grid, kGroup, scales};
    const Format own = stored.nearest_format() == Format::int8 ? Format::int8 : Format::int4;
    for (Format format : {own, Format::f32}) {
      const Matrix ours(runtime_, {stored}, inputs, format, false);
      const Matrix theirs(portable_, {stored}, inputs, format, false);
      std::vector<float> actual(inputs), wanted(inputs);
      for (int output = 0; output < outputs; ++output) {
        ours.copy_row(output, actual.data());
        theirs.copy_row(output, wanted.data());
        const auto alike = [](float a, float b) { return a == b || (a != a && b != b); };
        expect(std::ranges::equal(actual, wanted, alike), form.name);
      }
    }
  }

  void check_product(const Matrix& matrix, const Table (&weights)[2]) {
    constexpr int kRows = 37;
    const int inputs = matrix.inputs, outputs = matrix.outputs;
    const bool gated = matrix.gated;
    Table x = exact_table(kRows, inputs, 1.0f / 64);
    std::ranges::fill(x[1], 127.0f / 64);  // the largest sums of integers
    const Table added = exact_table(kRows, outputs, 1);
    const Buffer input = buffer_of(x), residual = buffer_of(added),
                 output(runtime_, kRows, outputs);
    Program program(runtime_, kRows);
    program.linear(input, matrix, gated ? kSilu : Activation{}, &residual, output);
    program.run({range(0, kRows), {}});
    const Table whole = copy_of(output, kRows);

    for (int r = 0; r < kRows; ++r) {
      for (int n = 0; n < outputs; ++n) {
        const auto dot = [&](int part) {
          return std::inner_product(x[r].begin(), x[r].end(), weights[part][n].begin(), 0.0);
        };
        const double wanted = gated ? dot(0) * sigmoid(dot(0)) * dot(1) : dot(0);
        expect_near(whole[r][n], wanted + added[r][n], gated ? 5e-3 : 2e-4, "a linear layer");
      }
    }
    for (int rows : {1, 2, 3, 4, 5, 6, 17}) {
      std::fill_n(output.data, kRows * output.stride, NAN);
      program.run({range(0, rows), {}});
      expect(std::ranges::equal(copy_of(output, rows), std::span(whole).first(rows)), "batching");
    }
  }

  void check_attention(Format format, AttentionShape shape) {
    const auto [kv_heads, group, size, block_size, length, window, alibi] = shape;
    const int heads = kv_heads * group, width = (heads + 2 * kv_heads) * size;
    Table x = exact_table(length, width, 1.0f / 64);
    for (auto& row : x) {
      for (int i = 0; i < width; i += size) row[i] = 127.0f / 64;
    }
    std::vector<float> slopes;
    for (int head = 0; alibi && head < heads; ++head) slopes.push_back(0.03f / (head + 1));
    const std::vector<float> sinks = exact_table(1, slopes.size(), 1.0f / 64)[0];
    std::vector<int32_t> blocks = range(0, divide_up(length, block_size));
    std::ranges::reverse(blocks);

    x.resize(2 * length, std::vector<float>(width, NAN));
    const Buffer source = buffer_of(x), qkv(runtime_, length, width);
    const Buffer output(runtime_, length, heads * size);
    const size_t page =
        kv_heads * block_size / kLanes * kv_tile_bytes(format, round_up(size, kLanes));
    const KvCache cache(slots(blocks.size(), page), format, block_size, kv_heads, size, 0);
    const float scale = 1 / std::sqrt(static_cast<float>(size));
    Program program(runtime_, length);
    program.gather(source, qkv);
    program.attention(qkv, cache, scale, window, slopes, sinks, output);
    program.run({range(0, length), {{0, length, {blocks}}}});
    const Table whole = copy_of(output, length);

    for (int token = 0; token < length; token += 1 + length / 60) {
      for (int head = 0; head < heads; ++head) {
        const int key = (heads + head / group) * size, value = key + kv_heads * size;
        std::vector<double> mix(size);
        double total = alibi ? std::exp(sinks[head]) : 0;
        for (int seen = window ? std::max(0, token + 1 - window) : 0; seen <= token; ++seen) {
          const float* query = &x[token][head * size];
          const double score = scale * std::inner_product(query, query + size, &x[seen][key], 0.0);
          const double weight = std::exp(score + (alibi ? slopes[head] * (seen - token) : 0));
          total += weight;
          for (int d = 0; d < size; ++d) mix[d] += weight * x[seen][value + d];
        }
        for (int d = 0; d < size; ++d) {
          expect_near(whole[token][head * size + d], mix[d] / total, 5e-5, "attention");
        }
      }
    }
    // Again in small chunks, over a cache that is full of NaN.
    program.run({range(length, length), {{0, length, {blocks}}}});
    for (int first = 0, count; first < length; first += count) {
      count = std::min<int>(1 + random_() % 7, length - first);
      program.run({range(first, count), {{first, count, {blocks}}}});
      expect(std::ranges::equal(copy_of(output, count), std::span(whole).subspan(first, count)),
             "chunked attention");
    }
  }

  void check_rowwise() {
    constexpr int kRows = 9, kHead = 22, kWidth = 3 * kHead;
    const Table x = exact_table(kRows, kWidth, 1), gain = exact_table(1, kWidth, 1.0f / 64);
    const Table turns = exact_table(kRows, kHead, 1.0f / 128);
    const Buffer input = buffer_of(x), normed(runtime_, kRows, kWidth),
                 turned(runtime_, kRows, kWidth);
    Program program(runtime_, kRows);
    program.norm(input, buffer_of(gain), kWidth, 0.5f, normed);
    program.rotary(input, buffer_of(turns), 2, kHead, turned);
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
    for (int kind = 0; kind <= static_cast<int>(Pointwise::soft_cap); ++kind) {
      Program program(runtime_, 1);
      program.pointwise(static_cast<Pointwise>(kind), buffer_of(a), buffer_of(b), 3, output);
      program.run({{0}, {}});
      for (int i = 0; i < kWidth; ++i) {
        const double x = a[0][i], y = b[0][i];
        const double wanted[] = {(x + y) * 3,        x * y, x * sigmoid(y),
                                 x * y * sigmoid(y), x * 3, std::tanh(x / 3) * 3};
        expect_near(output.data[i], wanted[kind], 2e-5, "a pointwise operation");
      }
    }
  }

  // Expert e has e + 1 on the diagonals of its three matrices.
  void check_experts() {
    constexpr int kRows = 21, kWidth = 19, kCount = 5;
    Experts experts{{}, {}, kSilu, 2, true, {}};
    for (int expert = 0; expert < kCount; ++expert) {
      std::vector<float> diagonal(kWidth * kWidth);
      for (int i = 0; i < kWidth; ++i) diagonal[i * (kWidth + 1)] = expert + 1;
      const StoredMatrix stored{std::as_bytes(std::span(diagonal)), Encoding::f32, kWidth};
      experts.gate_up.push_back({runtime_, {stored, stored}, kWidth, Format::f32, true});
      experts.down.push_back({runtime_, {stored}, kWidth, Format::f32, false});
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
    const Table taps = exact_table(3, kWidth, 1.0f / 128);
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
        double sum = 0;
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

  std::vector<Slots> slots(int count, size_t bytes) {
    return {{runtime_.cache.allocate<std::byte>(count * bytes), count, bytes, bytes}};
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
    const std::vector crowd(threads_, requests[2]);
    const Sample split = sample(runtime_, wide.data(), 0, wide.size(), {crowd[0]})[0];
    const Sample whole = sample(runtime_, wide.data(), 0, wide.size(), crowd)[0];
    expect(split.token == whole.token && split.top == whole.top, "sampling in blocks");
  }

  const std::string name_;
  const int threads_;
  Runtime runtime_, portable_{"portable", {{}}};
  std::mt19937 random_;
  uint64_t digests_[2] = {};
  uint64_t* digest_ = nullptr;
};

}  // namespace

int main(int count, char** arguments) {
  const int threads = count > 1 && !std::strcmp(arguments[1], "--one-thread") ? 1 : 3;
  for (const InstructionSet& set : usable_instruction_sets()) Checker(set.name, threads).run();
}
