// Packing and linear layers, in every format.
#include "checker.h"
#include "weights/adapter.h"

namespace paddock {
namespace {

struct LinearChecks : Checker {
  void run() {
    using enum Encoding;
    for (Encoding encoding : {bf16, f16, f32, q8_0, int6, q5_k, q4_k}) {
      digest_ = &digests_[encoding > f32];
      for (auto [inputs, outputs] : {std::pair{1, 1}, {33, 70}, {200, 17}}) {
        if (encoding > q8_0 && inputs == 33) continue;  // these share all that a shape can touch
        for (bool gated : {false, true}) check_linear(layout_of(encoding), inputs, outputs, gated);
      }
    }
    for (bool is_f32 : {true, false}) check_adapters(is_f32);
    for (const BlockForm& form : kBlockForms) {
      const auto encoding = static_cast<Encoding>(&form - kBlockForms);
      if (encoding > f32 && encoding != int6) check_stored(layout_of(encoding));
    }
    check_stored(layout_of(nibbles, {Format::bf16, 2, true}));
    if (name_ == "amx") check_linear(layout_of(q4_k), 530, 17, true);
    for (Encoding encoding : {bf16, q4_k}) {
      check_large_task(layout_of(encoding), 530, 5, 1);
      check_large_task(layout_of(encoding), 53, 13, kStreams - (encoding == q4_k));
    }
  }

  void check_linear(Layout format, int inputs, int outputs, bool gated) {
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
        expect(error < std::max(0.01, 4.0 / (1 << std::min(16, info_of(format.format).bits)) / 1.5),
               "packing");
      }
    }
    for (int part = 0; part <= gated; ++part) {
      take_rounding(Matrix(runtime_, {parts[part]}, inputs, format, false), weights[part]);
    }
    check_product(Matrix(runtime_, parts, inputs, format, gated), weights);
  }

  // Two of different ranks and none, mixed in one batch, on a matrix of zeros.
  void check_adapters(bool is_f32) {
    constexpr int kRows = 14, kInputs = 33, kOutputs = 70, kRanks[] = {3, 17};
    const std::vector<float> zeros(kOutputs * kInputs);
    const Matrix matrix(runtime_, {{std::as_bytes(std::span(zeros)), Encoding::f32, kOutputs}},
                        kInputs, layout_of(Encoding::f32), false);
    std::deque<Adapter> adapters;
    std::vector<float> down[2], up[2];
    for (int a = 0; a < 2; ++a) {
      down[a] = exact_table(1, kRanks[a] * kInputs, 1.0f / 128)[0];
      up[a] = exact_table(1, kOutputs * kRanks[a], 1.0f / 128)[0];
      adapters.emplace_back(runtime_, is_f32).add(matrix, 0, kRanks[a], down[a], up[a], 2);
    }
    const Table x = exact_table(kRows, kInputs, 1.0f / 64);
    const Buffer input = buffer_of(x), output(runtime_, kRows, kOutputs);
    Program program(runtime_, kRows);
    program.linear(input, matrix, {}, nullptr, output);
    const auto run = [&](int rows) {
      Batch batch{range(0, rows), {}};
      for (int r = 0; r < rows; ++r)
        batch.adapters.push_back(r % 3 < 2 ? &adapters[r % 3] : nullptr);
      program.run(batch);
      return copy_of(output, rows);
    };
    const Table whole = run(kRows);
    for (int r = 0; r < kRows; ++r) {
      const int a = r % 3, rank = a < 2 ? kRanks[a] : 0;
      for (int n = 0; n < kOutputs; ++n) {
        double wanted = 0;
        for (int k = 0; k < rank; ++k) {
          wanted += 2 * up[a][n * rank + k] *
                    std::inner_product(x[r].begin(), x[r].end(), &down[a][k * kInputs], 0.0);
        }
        expect_near(whole[r][n], wanted, 1e-3, "an adapter");
      }
    }
    expect(std::ranges::equal(run(2), std::span(whole).first(2)), "batching adapters");
  }

  // On any bytes that make sane scales, this set must hold the weights that the portable one does,
  // which Python's tests compare with each format's own library. Then it must multiply by them.
  void check_stored(const Layout& layout) {
    const Encoding encoding = layout.encoding;
    const BlockForm& form = form_of(encoding);
    const int outputs = 19, inputs = form.weights < kBlock ? kBlock + form.weights : kBlock;
    // Any two of these are an f16 from 2^-11 to 2^-7, in which the low byte is free.
    const auto sane = [&] { return 0x1000 | (random_() & 0x8FFF); };
    std::vector<uint8_t> bytes(outputs * inputs / form.weights * form.bytes);
    for (uint8_t& byte : bytes) byte = random_();
    for (size_t block = 0; block < bytes.size(); block += form.bytes) {
      tame_scales(encoding, std::span(bytes).subspan(block, form.bytes));
    }
    std::vector<uint16_t> grid(form.grid_entries);
    for (uint16_t& entry : grid) entry = random_();
    const size_t words = 2 * layout.header_lines;
    std::vector<uint32_t> headers(outputs * words);
    for (uint32_t& word : headers) word = sane() << 16 | sane();
    for (size_t i = 0; layout.scales.has_zero_points && i < headers.size(); ++i) {
      headers[i] = i % 2 ? headers[i] & 0x0707 : (headers[i] & 0x807F807F) | 0x3C003C00;
    }
    StoredMatrix stored{
        std::as_bytes(std::span(bytes)), encoding, outputs, {}, grid, 0x1p-9f, layout};
    stored.headers = {headers.data(), outputs, words, static_cast<ptrdiff_t>(words), 1};

    Table weights[2] = {Table(outputs, std::vector<float>(inputs)), {}};
    std::vector<float> wanted(inputs);
    const Matrix theirs(portable_, {stored}, inputs, layout, false);
    for (const Layout& held : {layout_of(Encoding::f32), layout}) {
      const Matrix ours(runtime_, {stored}, inputs, held, false);
      for (int output : {0, 5, 15, 18}) {
        ours.copy_row(output, weights[0][output].data());
        theirs.copy_row(output, wanted.data());
        expect(weights[0][output] == wanted, form.name);
      }
    }
    const Matrix ours(runtime_, {stored}, inputs, layout, false);
    for (int output = 0; output < outputs; ++output)
      ours.copy_row(output, weights[0][output].data());
    take_rounding(ours, weights[0]);
    check_product(ours, weights);
  }

  // Makes each f16 of a block's own 2^-11 to 2^-7.
  static void tame_scales(Encoding encoding, std::span<uint8_t> block) {
    using enum Encoding;
    const auto tame = [&](size_t at) { block[at + 1] = 0x10 | (block[at + 1] & 0x8F); };
    if (encoding == mxfp4) block[0] = 116 + block[0] % 4;
    if (encoding == mxfp4 || encoding == nvfp4 || has_scales_apart(encoding)) return;
    if (encoding == iq1_m) return void(block[55] = 0x10 | (block[55] & 0x8F));
    const bool is_last = encoding == q2_k || encoding == q3_k || encoding == q6_k ||
                         encoding == tq1_0 || encoding == tq2_0;
    tame(is_last ? block.size() - 2 : 0);
    if (info_of(form_of(encoding).format).has_offsets) tame(is_last ? block.size() - 4 : 2);
  }

  static float largest(const std::vector<float>& row) {
    return std::max(std::ranges::max(row), -std::ranges::min(row));
  }

  // AMX takes each weight to within 3/4 of bf16's last place. An identity matrix shows to what.
  void take_rounding(const Matrix& matrix, Table& weights) {
    if (name_ != "amx" || matrix.layout.format == Format::f32) return;
    const Buffer identity(runtime_, matrix.inputs, matrix.inputs);
    const Buffer output(runtime_, matrix.inputs, matrix.outputs);
    for (int i = 0; i < matrix.inputs; ++i) identity.row(i)[i] = 1;
    Program program(runtime_, matrix.inputs);
    program.linear(identity, matrix, {}, nullptr, output);
    program.run({range(0, matrix.inputs), {}});
    for (int n = 0; n < matrix.outputs; ++n) {
      const double cancelled =
          info_of(matrix.layout.format).has_offsets * 1e-3 * largest(weights[n]);
      for (int i = 0; i < matrix.inputs; ++i) {
        float& weight = weights[n][i];
        expect_near(output.row(i)[n], weight, std::abs(weight) * 0x1p-7 * 0.63 + cancelled,
                    form_of(matrix.layout.encoding).name);
        weight = output.row(i)[n];
      }
    }
  }

  // More rows or inputs than the runner may put in one task, against rows on their own.
  void check_large_task(const Layout& layout, int rows, int slabs, int panels) {
    const LinearKernel& kernel = runtime_.kernels.linear.by_format[static_cast<int>(layout.format)];
    if (!kernel.prepare) return;
    std::vector<uint16_t> weights(panels * bytes_of(layout, slabs) / 2);
    for (uint16_t& bits : weights) bits = 0x3800 | (random_() & 0x83FF);  // finite as any type
    const Buffer inputs = buffer_of(exact_table(rows, slabs * kSlab, 0.01f));
    const Buffer carried(runtime_, rows + kMaxTileRows, kSlab),
        output(runtime_, rows, panels * kLanes);
    LinearTask task{};
    task.input_stride = slabs * kernel.input_slab_bytes;
    std::vector<std::byte> prepared(carried.rows * task.input_stride);
    kernel.prepare(inputs.data, prepared.data(), rows * slabs * kSlab / kGroup);
    task.layout = &layout;
    task.reader = &runtime_.kernels.reader;
    task.panel_stride = bytes_of(layout, slabs);
    task.output = output.data;
    task.output_stride = output.stride;
    task.panels = panels;
    const auto multiply = [&](int first_row, int end_row, int first_slab, int end_slab) {
      task.input = &prepared[first_slab * kernel.input_slab_bytes];
      task.weights = std::as_bytes(std::span(weights)).data() + bytes_of(layout, first_slab);
      task.slabs = end_slab - first_slab;
      std::tie(task.first_row, task.end_row) = std::pair(first_row, end_row);
      std::tie(task.is_first, task.is_last) = std::pair(first_slab == 0, end_slab == slabs);
      task.carried = task.slabs < slabs ? carried.data : nullptr;
      kernel.multiply(task);
    };
    multiply(0, rows, 0, slabs);
    const Table whole = copy_of(output, rows);
    std::fill_n(output.data, rows * output.stride, NAN);
    multiply(0, rows, 0, kBlockSlabs);
    multiply(0, rows, kBlockSlabs, slabs);
    expect(copy_of(output, rows) == whole, "a large task in two bands");
    for (int row = rows - 1; row >= 0; row -= 1 + rows / 9) multiply(row, row + 1, 0, slabs);
    expect(copy_of(output, rows) == whole, "a large task");
  }

  // Inputs that short sums do not round either: one 127 in each run of 16, beside a zero.
  Table spikes(int rows, int width) {
    Table table(rows, std::vector<float>(width));
    for (int r = 0; r < rows; ++r) {
      for (float& value : table[r]) value = (static_cast<int>(random_() % 15) - 7) / 64.0f;
      for (int first = 0; first < width; first += 16) {
        const int at = first + (r + first / 8) % std::min(16, width - first);
        table[r][std::min(width - 1, at ^ 1)] = 0;
        table[r][at] = (random_() % 2 ? 127 : -127) / 64.0f;
      }
    }
    return table;
  }

  void check_product(const Matrix& matrix, const Table (&weights)[2]) {
    constexpr int kRows = 37;
    const int inputs = matrix.inputs, outputs = matrix.outputs;
    const bool gated = matrix.gated;
    Table x = exact_table(kRows, inputs, 1.0f / 64);
    std::ranges::fill(x[1], 127.0f / 64);  // the largest sums of integers
    const bool has_short_sums = name_ == "avx2" || name_ == "avx512";
    if (has_short_sums && info_of(matrix.layout.format).zero == 128) x = spikes(kRows, inputs);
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
        expect_near(whole[r][n], wanted + added[r][n],
                    (gated ? 5e-3 : 2e-4) * std::max(1.0f, largest(weights[0][n])),
                    "a linear layer");
      }
    }
    for (int rows : {1, 2, 3, 4, 5, 6, 17}) {
      std::fill_n(output.data, kRows * output.stride, NAN);
      program.run({range(0, rows), {}});
      expect(std::ranges::equal(copy_of(output, rows), std::span(whole).first(rows)), "batching");
    }
    // Sets that are said to be equal must also round alike.
    for (size_t i = 0; i < 3 * input.stride; ++i) input.data[i] *= 1 + random_() % 99 / 99.0f;
    program.run({range(0, 3), {}});
    for (const auto& row : copy_of(output, 3)) {
      for (float value : row) digest(value);
    }
  }

  Runtime portable_{"portable", {{}}};
};

}  // namespace

void check_linear_layers(const Checker& checker) { LinearChecks{checker}.run(); }

}  // namespace paddock
