// Latent attention over every form of entry, the indexer's ratings, and Mamba-2's recurrence.
#include "checker.h"

namespace paddock {
namespace {

struct LatentChecks : Checker {
  void run() {
    for (int bits : {32, 16, 8}) {
      digest_ = digests_ + (bits < 32);
      check_latent({40, 6, bits}, 19, kLatentSpan + 13);
      check_latent({16, 0, bits}, 3, 7);
    }
    digest_ = digests_;
    check_state_space();
  }

  void check_latent(EntryForm form, int row_count, int length) {
    const LatentKernels& all = runtime_.kernels.latent;
    const LatentKernel& kernel = form.value_bits == 32 ? all.of_floats : all.of_levels;
    const int size = form.value_size, width = size + form.key_size;
    const Table stored = exact_table(length, width, 1.0f / 128);
    const Table queries = exact_table(row_count, width, 1.0f / 128);
    const auto allocate = [&](size_t bytes) { return slots(1, bytes)[0].data; };
    std::vector<const std::byte*> entries;
    for (const auto& row : stored) {
      std::byte* entry = allocate(entry_bytes(form));
      all.store(form, row.data(), row.data() + size, entry);
      entries.push_back(entry);
    }
    Table outputs(row_count, std::vector<float>(size));
    std::vector<LatentRow> rows;
    for (int r = 0; r < row_count; ++r) {
      const float* key = form.key_size ? &queries[r][size] : nullptr;
      rows.push_back({&queries[r][0], key, &outputs[r][0], length - r, r % 2 ? 1 : -INFINITY});
    }
    const float scale = 0.5f, tolerance = form.value_bits == 32 ? 1e-5f : 3e-3f;
    LatentTask task{form,        entries.data(), 0,     length,
                    rows.data(), row_count,      scale, allocate(latent_scratch_bytes(form)),
                    nullptr};
    const auto score = [&](int r, int i) {
      return scale * std::inner_product(&queries[r][0], &queries[r][0] + width, &stored[i][0], 0.0);
    };

    kernel.attend(task);
    const Table whole = outputs;
    for (int r = 0; r < row_count; ++r) {
      std::vector<double> mix(size);
      double total = std::exp(rows[r].sink);
      for (int i = 0; i < rows[r].entries; ++i) {
        const double weight = std::exp(score(r, i));
        total += weight;
        for (int d = 0; d < size; ++d) mix[d] += weight * stored[i][d];
      }
      for (int d = 0; d < size; ++d) {
        expect_near(whole[r][d], mix[d] / total, tolerance, "latent attention");
      }
    }

    const std::vector<float> weights = exact_table(1, row_count, 1.0f / 512)[0];
    std::vector<float> ratings(length);
    kernel.rate(task, weights.data(), ratings.data());
    for (int i = 0; i < length; ++i) {
      double wanted = 0;
      for (int r = 0; r < row_count; ++r) wanted += weights[r] * std::max(0.0, score(r, i));
      expect_near(ratings[i], wanted, tolerance, "an entry's rating");
    }

    const auto expect_same_bits = [&](auto compute, const char* what) {
      for (auto& row : outputs) std::ranges::fill(row, NAN);
      compute(task);
      expect(outputs == whole, what);
    };
    expect_same_bits(
        [&](LatentTask one) {
          for (one.row_count = 1; one.rows != rows.data() + row_count; ++one.rows) {
            one.end = one.rows->entries;
            kernel.attend(one);
          }
        },
        "latent attention of a row alone");
    expect_same_bits(
        [&](LatentTask split) {
          const size_t floats =
              divide_up(length, kLatentSpan) * latent_partial_floats(form, row_count);
          split.partials = reinterpret_cast<float*>(allocate(floats * sizeof(float)));
          kernel.attend(split);
          kernel.finish(split);
        },
        "latent attention in spans");
  }

  void check_state_space() {
    const int rows = 35, keys = 5, values = 37, step_at = 2 * keys + values;
    const Table x = exact_table(rows, step_at + 1, 1.0f / 128);
    const Buffer input = buffer_of(x), output(runtime_, rows, values);
    const size_t stride = input.row(1) - input.row(0),
                 output_stride = output.row(1) - output.row(0);
    const StateSpaceHead head{0,      keys, 2 * keys, keys, values, input.row(0) + step_at,
                              stride, 0.3f, 0.1f,     0.7f, 0.5f,   1.2f};
    const size_t bytes = keys * 2 * kStateColumns * sizeof(float);
    auto* state = reinterpret_cast<float*>(slots(1, bytes)[0].data);
    std::fill_n(state, bytes / sizeof(float), 0.0f);
    runtime_.kernels.state_space({input.row(0), stride, output.row(0), output_stride, rows}, head,
                                 state);
    std::vector<double> held(keys * values);
    for (int r = 0; r < rows; ++r) {
      const double step = std::clamp(std::log1p(std::exp(x[r][step_at] + 0.1)), 0.5, 1.2);
      for (int v = 0; v < values; ++v) {
        const double value = x[r][2 * keys + v];
        double read = 0.7 * value;
        for (int k = 0; k < keys; ++k) {
          double& cell = held[k * values + v];
          cell = cell * std::exp(-0.3 * step) + step * x[r][keys + k] * value;
          read += x[r][k] * cell;
        }
        expect_near(output.row(r)[v], read, 5e-5, "Mamba-2");
      }
    }
  }
};

}  // namespace

void check_latent(const Checker& checker) { LatentChecks{checker}.run(); }

}  // namespace paddock
