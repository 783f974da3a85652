// A Program's operations on one token's row.
#include "runners/program.h"

namespace paddock {

void Program::embed(const Matrix& table, const Buffer& output) {
  require(!table.gated && output.width == table.inputs && output.rows >= max_rows_,
          "the output does not fit the embedding table");
  index_limit_ = std::min(index_limit_, table.outputs);
  add(output, [=, this](int row) {
    output.clear_padding(row);
    table.copy_row(batch_->indices[row], output.row(row));
    if (!batch_->adapters.empty() && batch_->adapters[row]) {
      batch_->adapters[row]->add_to_row(table, batch_->indices[row], output.row(row));
    }
  });
}

void Program::gather(const Buffer& source, const Buffer& output) {
  require(output.width == source.width && output.rows >= max_rows_ && output.data != source.data,
          "the output does not fit the gathered rows");
  index_limit_ = std::min(index_limit_, source.rows);
  add(output, [=, this](int row) {
    std::copy_n(source.row(batch_->indices[row]), source.stride, output.row(row));
  });
}

void Program::overlay(const Buffer& input, const Buffer& given, const Buffer& marks,
                      const Buffer& output) {
  require_rows(input, output, input.width);
  require_rows(given, output, given.width);
  require_rows(marks, output, output.width);
  add(output, [=](int row) {
    const Buffer& source = *marks.row(row) ? given : input;
    std::copy_n(source.row(row), output.stride, output.row(row));
  });
}

void Program::columns(const std::vector<ColumnRange>& ranges, const Buffer& output) {
  int64_t width = 0;
  for (const auto& [source, first, end] : ranges) {
    if (source) require_rows(*source, output, output.width);
    require(0 <= first && first < end && (!source || end <= source->width),
            "a range of columns is not valid");
    width += end - first;
  }
  require(width == output.width, "the output has the wrong width");
  add(output, [=](int row) {
    float* to = output.row(row);
    for (const auto& [source, first, end] : ranges) {
      to = source ? std::copy(source->row(row) + first, source->row(row) + end, to)
                  : std::fill_n(to, end - first, 0.0f);
    }
    output.clear_padding(row);
  });
}

void Program::pointwise(Pointwise kind, const Buffer& a, const Buffer& b, float constant,
                        const Buffer& output) {
  require_rows(a, output, a.width);
  require_rows(b, output, b.width == 1 ? a.width : b.width);
  add(output, [=, this](int row) {
    runtime_.kernels.pointwise(kind, a.row(row), b.row(row), b.width > 1, constant, output.row(row),
                               a.width);
    output.clear_padding(row);
  });
}

void Program::norm(const Buffer& input, const Buffer& weights, int size, float epsilon,
                   const Buffer& output) {
  require_rows(input, output, input.width);
  require(
      size > 0 && weights.width % size == 0 && weights.width <= input.width && weights.rows <= 2,
      "the gain has the wrong width");
  const auto apply = [=, this](int row, int first, int end) {
    const float* from = input.row(row);
    for (; first < std::min(end, weights.width); first += size) {
      const float* shift = weights.rows == 2 ? weights.row(1) + first : nullptr;
      runtime_.kernels.normalize(from + first, weights.data + first, shift, output.row(row) + first,
                                 size, epsilon);
    }
    output.copy_rest(input, row, first, end);
  };
  // The last thread to end would be left with every whole row.
  add({apply, input, output.data, size < input.width ? size : 0});
}

void Program::best_score(const Buffer& input, const Buffer& output) {
  require_rows(input, output, 1);
  add(output, [=, this](int row) {
    *output.row(row) = runtime_.kernels.maximum(input.row(row), input.width);
    output.clear_padding(row);
  });
}

}  // namespace paddock
