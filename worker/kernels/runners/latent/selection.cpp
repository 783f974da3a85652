#include "runners/latent/selection.h"

#include <cmath>
#include <numeric>

namespace paddock {
namespace {

// A thread rates so many entries at a time.
constexpr int kRatedAtOnce = 4 * kLatentSpan;

void rate(Runtime& runtime, const SelectionOperands& operands, Place place, int row, int first,
          int end, float* ratings) {
  const auto& [cache, queries, weights, output] = operands;
  const int size = cache.form.key_size, heads = queries.width / size;
  LatentRow rows[kMaxLatentRows];
  float ones[kMaxLatentRows];
  for (int head = 0; head < heads; ++head) {
    rows[head] = {nullptr, queries.row(row) + head * size, nullptr, end, 0};
    ones[head] = 1;
  }
  auto& [memory, list] = LatentScratch::own();
  list.clear();
  for (int i = first; i < end; ++i) list.push_back(cache.entry(*place.segment, i));
  std::byte* scratch = memory.take(latent_scratch_bytes(cache.form));
  cache.kernel(runtime.kernels)
      .rate({cache.form, list.data(), first, end, rows, heads, 1, scratch, nullptr},
            weights ? weights->row(row) : ones, ratings + first);
  if (TracedWork* work = Trace::current()) work->products += list.size() * queries.width;
}

void keep_best(std::span<float> ratings, int count, float* indices) {
  thread_local std::vector<float> sorted;
  for (float& rating : ratings) rating = std::isnan(rating) ? -INFINITY : rating;
  sorted.assign(ratings.begin(), ratings.end());
  std::ranges::nth_element(sorted, sorted.begin() + count - 1, std::greater{});
  const float least = sorted[count - 1];
  int ties = std::count(sorted.begin(), sorted.begin() + count, least);
  for (size_t i = 0; i < ratings.size(); ++i) {
    if (ratings[i] > least || (ratings[i] == least && ties-- > 0)) *indices++ = i;
  }
}

}  // namespace

// In waves of as many rows as there is room to rate.
void select_entries(Runtime& runtime, const SelectionOperands& operands,
                    std::span<const Place> places) {
  const Buffer& output = operands.output;
  const auto entries = [&](int row) { return operands.cache.count(places[row].position); };
  std::vector<int> choosing;
  int most = 1;
  for (int row = 0; row < std::ssize(places); ++row) {
    output.clear_padding(row);
    if (entries(row) <= output.width) {
      std::iota(output.row(row), output.row(row) + output.width, 0.0f);
    } else {
      choosing.push_back(row);
      most = std::max(most, entries(row));
    }
  }
  const size_t room = std::max<size_t>(most, runtime.partial_floats());
  float* ratings = runtime.partials.take(room);
  const int pieces = divide_up(most, kRatedAtOnce);
  for (std::span left(choosing); !left.empty();) {
    const std::span wave = left.first(std::min(left.size(), room / most));
    left = left.subspan(wave.size());
    const auto rate_piece = [&](int chunk) {
      const int index = chunk / pieces, row = wave[index], first = chunk % pieces * kRatedAtOnce;
      const int end = std::min(entries(row), first + kRatedAtOnce);
      float* own = ratings + size_t{1} * index * most;
      if (first < end) rate(runtime, operands, places[row], row, first, end, own);
    };
    runtime.pool.run(wave.size() * pieces, rate_piece, "attention");
    const auto choose = [&](int index) {
      keep_best(std::span(ratings + size_t{1} * index * most, entries(wave[index])), output.width,
                output.row(wave[index]));
    };
    runtime.pool.run(wave.size(), choose, "rows");
  }
}

void summarize_runs(Runtime& runtime, const SummaryOperands& operands,
                    std::span<const Place> places) {
  const LatentCache& cache = operands.cache;
  const Buffer& output = operands.output;
  const int rate = operands.rate, size = output.width, width = cache.form.value_size;
  const auto summarize = [&](int row) {
    float* __restrict summary = output.row(row);
    std::fill_n(summary, output.stride, 0.0f);
    const auto [segment, last] = places[row];
    if ((last + 1) % rate) return;
    thread_local std::vector<float> memory;
    const size_t stride = round_up(width, kLanes) + kLanes;
    memory.assign(4 * stride, 0.0f);
    float *values = memory.data(), *gates = values + stride;
    float *peaks = gates + stride, *totals = peaks + stride;
    const auto for_each_position = [&](auto visit) {
      for (int at = std::max(0, last + 1 - width / size * rate); at <= last; ++at) {
        std::fill_n(gates, width, 0.0f);
        runtime.kernels.latent.load(cache.form, cache.entry(*segment, at), values, gates);
        for (int i = 0; operands.biases && i < width; ++i) {
          gates[i] += operands.biases->row(at % rate)[i];
        }
        const int half = last - at < rate ? width - size : 0;
        visit(values + half, gates + half);
      }
    };
    std::fill_n(peaks, size, -INFINITY);
    for_each_position([&](const float*, float* gate) {
      for (int i = 0; i < size; ++i) peaks[i] = std::max(peaks[i], gate[i]);
    });
    for_each_position([&](const float* value, float* gate) {
      for (int i = 0; i < size; ++i) gate[i] -= peaks[i];
      runtime.kernels.exponentiate(gate, gate, size, 0, 1);
      for (int i = 0; i < size; ++i) summary[i] += gate[i] * value[i], totals[i] += gate[i];
    });
    for (int i = 0; i < size; ++i) summary[i] /= totals[i];
  };
  runtime.pool.run(places.size(), summarize, "rows");
}

}  // namespace paddock
