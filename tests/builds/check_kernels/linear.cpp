// Packing and linear layers, in every format.
#include "checker.h"

namespace paddock {
namespace {

struct LinearChecks : Checker {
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
    if (name_ == "amx" || name_ == "neon" || name_.starts_with("sve")) {  // they unpack in chunks
      if (name_ == "amx") check_linear(Format::int4, 530, 17, true);
      for (Format format :
           {Format::bf16, Format::int8, Format::int4, Format::offset4, Format::fp4}) {
        check_large_task(format, 530, 2, 1);
        check_large_task(format, 53, 17, kStreams - (format == Format::int4));
      }
    }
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
    for (int part = 0; part <= gated; ++part) {
      take_rounding(Matrix(runtime_, {parts[part]}, inputs, format, false), weights[part]);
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
    take_rounding(packed, weights[0]);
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

  // AMX takes each weight to within 3/4 of bf16's last place. An identity matrix shows to what.
  void take_rounding(const Matrix& matrix, Table& weights) {
    if (name_ != "amx" || matrix.format == Format::f32) return;
    const Buffer identity(runtime_, matrix.inputs, matrix.inputs);
    const Buffer output(runtime_, matrix.inputs, matrix.outputs);
    for (int i = 0; i < matrix.inputs; ++i) identity.row(i)[i] = 1;
    Program program(runtime_, matrix.inputs);
    program.linear(identity, matrix, {}, nullptr, output);
    program.run({range(0, matrix.inputs), {}});
    const double cancelled = matrix.format == Format::offset4 ? 1e-4 : 0;
    for (int n = 0; n < matrix.outputs; ++n) {
      for (int i = 0; i < matrix.inputs; ++i) {
        float& weight = weights[n][i];
        expect_near(output.row(i)[n], weight, std::abs(weight) * 0x1p-7 * 0.63 + cancelled,
                    "a weight");
        weight = output.row(i)[n];
      }
    }
  }

  // More rows or inputs than the runner may put in one task, against rows on their own.
  void check_large_task(Format format, int rows, int slabs, int panels) {
    const LinearKernel& kernel = runtime_.kernels.linear[static_cast<int>(format)];
    if (!kernel.prepare) return;
    std::vector<uint16_t> weights(panels * slabs * slab_bytes(format) / 2);
    for (uint16_t& bits : weights) bits = 0x3800 | (random_() & 0x83FF);  // finite as any type
    const Buffer inputs = buffer_of(exact_table(rows, slabs * kSlab, 0.01f));
    const Buffer carried(runtime_, rows + kMaxTileRows, kSlab),
        output(runtime_, rows, panels * kLanes);
    LinearTask task{};
    task.input_stride = slabs * kernel.input_slab_bytes;
    std::vector<std::byte> prepared(carried.rows * task.input_stride);
    kernel.prepare(inputs.data, prepared.data(), rows * slabs * kSlab / kGroup);
    task.panel_stride = slabs * slab_bytes(format);
    task.output = output.data;
    task.output_stride = output.stride;
    task.panels = panels;
    const auto multiply = [&](int first_row, int end_row, int first_slab, int end_slab) {
      task.input = &prepared[first_slab * kernel.input_slab_bytes];
      task.weights = std::as_bytes(std::span(weights)).data() + first_slab * slab_bytes(format);
      task.slabs = end_slab - first_slab;
      std::tie(task.first_row, task.end_row) = std::pair(first_row, end_row);
      std::tie(task.is_first, task.is_last) = std::pair(first_slab == 0, end_slab == slabs);
      task.carried = task.slabs < slabs ? carried.data : nullptr;
      kernel.multiply(task);
    };
    multiply(0, rows, 0, slabs);
    const Table whole = copy_of(output, rows);
    std::fill_n(output.data, rows * output.stride, NAN);
    multiply(0, rows, 0, 1);
    multiply(0, rows, 1, slabs);
    expect(copy_of(output, rows) == whole, "a large task in two blocks");
    for (int row = rows - 1; row >= 0; row -= 1 + rows / 9) multiply(row, row + 1, 0, slabs);
    expect(copy_of(output, rows) == whole, "a large task");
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
