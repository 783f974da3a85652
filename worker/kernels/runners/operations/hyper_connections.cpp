// A Program's operations on a residual that is several streams side by side.
#include <cmath>

#include "runners/program.h"

namespace paddock {

namespace {

constexpr int kMostStreams = 16;

// In f64, so that rounding hides the differences between C libraries.
float exponential(float x) { return std::exp(double{x}); }
float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Sinkhorn's turns take a square toward one whose rows and columns each add up to one.
void balance(float (&square)[kMostStreams][kMostStreams], const StreamMixing& mixing) {
  const int count = mixing.streams;
  const auto normalize = [&](bool rows, float epsilon) {
    for (int i = 0; i < count; ++i) {
      float sum = 0;
      for (int j = 0; j < count; ++j) sum += rows ? square[i][j] : square[j][i];
      for (int j = 0; j < count; ++j) (rows ? square[i][j] : square[j][i]) /= sum + epsilon;
    }
  };
  for (int i = 0; i < count; ++i) {
    const float peak = *std::max_element(square[i], square[i] + count);
    for (int j = 0; j < count; ++j) square[i][j] = exponential(square[i][j] - peak);
  }
  normalize(true, 0);
  for (int i = 0; i < count * count; ++i) square[i / count][i % count] += mixing.epsilon;
  for (int turn = 0; turn < mixing.turns; ++turn) {
    if (turn) normalize(true, mixing.epsilon);
    normalize(false, mixing.epsilon);
  }
}

}  // namespace

void Program::stream_shares(const Buffer& input, const StreamMixing& mixing, const Buffer& output) {
  const int count = mixing.streams;
  const bool only_reads = input.width == count;
  require_rows(input, output, input.width);
  require(
      count > 0 && count <= kMostStreams && (only_reads || input.width == count * (2 + count)) &&
          std::ssize(mixing.biases) == input.width && mixing.scales.size() == (only_reads ? 1 : 3),
      "the scores do not fit the streams");
  add(output, [=](int row) {
    const auto score = [&](int i) {
      return input.row(row)[i] * mixing.scales[std::min(2, i / count)] + mixing.biases[i];
    };
    float* shares = output.row(row);
    output.clear_padding(row);
    for (int i = 0; i < count; ++i) *shares++ = sigmoid(score(i)) + mixing.epsilon;
    if (only_reads) return;
    float square[kMostStreams][kMostStreams];
    for (int i = 0; i < count * count; ++i) square[i / count][i % count] = score(2 * count + i);
    balance(square, mixing);
    for (int to = 0; to < count; ++to) {
      for (int from = 0; from < count; ++from) *shares++ = square[from][to];
      *shares++ = 2 * sigmoid(score(count + to));
    }
  });
}

void Program::blend(const Buffer& shares, int first, const std::vector<Buffer>& sources, int size,
                    const Buffer& output) {
  require_rows(shares, output, output.width);
  require(size > 0 && output.width % size == 0 && first >= 0, "the streams do not fit the output");
  int64_t streams = 0;
  for (const Buffer& source : sources) {
    require_rows(source, output, output.width);
    require(source.width % size == 0, "the streams do not fit an input");
    streams += source.width / size;
  }
  require(first + streams * (output.width / size) <= shares.width, "there are too few shares");
  add(output, [=](int row) {
    const float* share = shares.row(row) + first;
    std::fill_n(output.row(row), output.stride, 0.0f);
    for (int column = 0; column < output.width; column += size) {
      float* __restrict to = output.row(row) + column;
      for (const Buffer& source : sources) {
        for (int at = 0; at < source.width; at += size) {
          const float *from = source.row(row) + at, own = *share++;
          for (int i = 0; i < size; ++i) to[i] += own * from[i];
        }
      }
    }
  });
}

}  // namespace paddock
