// The Python face of a Program and its operands.
#include "runners/program.h"

#include "bindings/bindings.h"

using namespace paddock;

namespace {

using Rows = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
using ByteRows = nb::ndarray<nb::numpy, uint8_t, nb::ndim<2>, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using SegmentFields =
    std::tuple<int, int, std::vector<std::vector<int32_t>>, int, int,
               std::vector<std::pair<int, int>>, std::vector<std::tuple<int, int, int>>, int, int>;
using HeadFields = std::tuple<int, int, int, int, bool, float>;
using MaybeBuffer = std::optional<Buffer>;

// The arrays must come from Runtime.allocate_cache, and so live as long as the runtime.
std::vector<Slots> slots_of(const std::vector<ByteRows>& slices) {
  std::vector<Slots> all;
  for (const ByteRows& rows : slices) {
    require(rows.stride(1) == 1 && rows.stride(0) >= 0 && rows.shape(0) < 1u << 31,
            "each row must be contiguous");
    all.push_back({reinterpret_cast<std::byte*>(rows.data()), static_cast<int>(rows.shape(0)),
                   rows.shape(1), static_cast<size_t>(rows.stride(0))});
  }
  return all;
}

void run(Program& program, std::vector<int32_t> indices, std::vector<SegmentFields> segments,
         const std::vector<std::optional<const Adapter*>>& adapters, int first,
         std::optional<int> end) {
  const nb::gil_scoped_release unlocked;
  Batch batch{std::move(indices), {}};
  for (auto& [position, tokens, tables, state, restore, snapshots, pictures, offset, second] :
       segments) {
    Segment& segment = batch.segments.emplace_back(Segment{position,
                                                           tokens,
                                                           std::move(tables),
                                                           state,
                                                           restore,
                                                           std::move(snapshots),
                                                           {},
                                                           offset,
                                                           second});
    for (const auto& [start, size, columns] : pictures)
      segment.pictures.push_back({start, size, columns});
  }
  for (const auto& adapter : adapters) batch.adapters.push_back(adapter.value_or(nullptr));
  program.run(batch, first, end.value_or(program.jobs()));
}

void columns(Program& program, const std::vector<std::tuple<MaybeBuffer, int, int>>& fields,
             const Buffer& output) {
  std::vector<ColumnRange> ranges;
  for (const auto& [source, first, end] : fields) ranges.push_back({source, first, end});
  program.columns(ranges, output);
}

void bind_operands(nb::module_& module) {
  nb::enum_<Activation::Kind>(module, "ActivationKind")
      .value("none", Activation::Kind::none)
      .value("silu", Activation::Kind::silu)
      .value("gelu", Activation::Kind::gelu)
      .value("exact_gelu", Activation::Kind::exact_gelu)
      .value("squared_relu", Activation::Kind::squared_relu)
      .value("limited_silu", Activation::Kind::limited_silu)
      .value("clamped", Activation::Kind::clamped);

  nb::class_<Activation>(module, "Activation")
      .def(nb::init<Activation::Kind, float, float>(), "kind"_a, "alpha"_a, "limit"_a);

  nb::enum_<Pointwise>(module, "Pointwise")
      .value("add", Pointwise::add)
      .value("multiply", Pointwise::multiply)
      .value("sigmoid_gate", Pointwise::sigmoid_gate)
      .value("silu_gate", Pointwise::silu_gate)
      .value("gelu_gate", Pointwise::gelu_gate)
      .value("scale", Pointwise::scale)
      .value("sigmoid", Pointwise::sigmoid)
      .value("at_most", Pointwise::at_most)
      .value("at_least", Pointwise::at_least)
      .value("soft_cap", Pointwise::soft_cap);

  nb::enum_<MaskKind>(module, "MaskKind")
      .value("causal", MaskKind::causal)
      .value("chunked", MaskKind::chunked)
      .value("pictures", MaskKind::pictures)
      .value("all", MaskKind::all);

  nb::enum_<Routing::Scoring>(module, "Scoring")
      .value("softmax", Routing::Scoring::softmax)
      .value("sigmoid", Routing::Scoring::sigmoid)
      .value("sqrt_softplus", Routing::Scoring::sqrt_softplus);

  nb::class_<Routing>(module, "Routing")
      .def(nb::init<int, bool, Routing::Scoring, std::vector<float>, std::vector<float>, int, int,
                    bool>(),
           "active"_a, "renormalize"_a, "scoring"_a, "scales"_a, "biases"_a, "groups"_a,
           "open_groups"_a, "is_given"_a);

  nb::class_<Experts>(module, "Experts")
      .def(nb::init<std::vector<Matrix>, std::vector<Matrix>, Activation, Routing,
                    std::vector<Matrix>>(),
           "gate_up"_a, "down"_a, "activation"_a, "routing"_a, "up"_a);

  nb::class_<RotaryShape>(module, "RotaryShape")
      .def(nb::init<int, int, int, bool, bool, int, std::vector<int>>(), "heads"_a, "head_size"_a,
           "first"_a, "is_interleaved"_a, "is_inverse"_a, "lag"_a, "axes"_a);

  nb::class_<StreamMixing>(module, "StreamMixing")
      .def(nb::init<int, int, float, std::vector<float>, std::vector<float>>(), "streams"_a,
           "turns"_a, "epsilon"_a, "scales"_a, "biases"_a);

  nb::class_<LatentCache>(module, "LatentCache")
      .def(
          "__init__",
          [](LatentCache* self, const ByteRows& pages, int value_size, int key_size, int value_bits,
             int block_size, int heads, int rate, int window, int group) {
            new (self) LatentCache(slots_of({pages})[0], {value_size, key_size, value_bits},
                                   block_size, heads, rate, window, group);
          },
          "pages"_a.noconvert(), "value_size"_a, "key_size"_a, "value_bits"_a, "block_size"_a,
          "heads"_a, "rate"_a, "window"_a, "group"_a);

  nb::enum_<KvFormat> kv_formats(module, "KvFormat");
  for (int format = 0; format < kKvFormats; ++format) {
    kv_formats.value(kKvFormatNames[format], static_cast<KvFormat>(format));
  }

  nb::class_<KvCache>(module, "KvCache")
      .def(
          "__init__",
          [](KvCache* self, const std::vector<ByteRows>& slices, KvFormat format, int block_size,
             int heads, int head_size, int group, const std::vector<int>& owners) {
            new (self)
                KvCache(slots_of(slices), format, block_size, heads, head_size, group, owners);
          },
          "slices"_a.noconvert(), "format"_a, "block_size"_a, "heads"_a, "head_size"_a, "group"_a,
          "owners"_a);

  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<Runtime&, bool>(), "runtime"_a, "is_f32"_a, nb::keep_alive<1, 2>())
      .def(
          "add",
          [](Adapter& self, const Matrix& matrix, int first_output, const Floats& down,
             const Floats& up, float scale) {
            self.add(matrix, first_output, down.shape(0), {down.data(), down.size()},
                     {up.data(), up.size()}, scale);
          },
          "matrix"_a, "first_output"_a, "down"_a, "up"_a, "scale"_a)
      .def(
          "add_to_table",
          [](Adapter& self, const Matrix& table, const Floats& down, const Floats& up,
             float scale) {
            self.add_to_table(table, down.shape(0), {down.data(), down.size()},
                              {up.data(), up.size()}, scale);
          },
          "table"_a, "down"_a, "up"_a, "scale"_a);

  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<Runtime&, int, int, bool>(), "runtime"_a, "rows"_a, "width"_a,
           "is_constant"_a = false, nb::keep_alive<1, 2>())
      .def_ro("width", &Buffer::width)
      .def(
          "view",
          [](const Buffer& self) {
            return Rows(self.data,
                        {static_cast<size_t>(self.rows), static_cast<size_t>(self.width)},
                        nb::handle(), {static_cast<int64_t>(self.stride), 1});
          },
          nb::rv_policy::reference_internal);
}

}  // namespace

void bind_program(nb::module_& module) {
  bind_operands(module);
  nb::class_<Program>(module, "Program")
      .def(nb::init<Runtime&, int>(), "runtime"_a, "max_rows"_a, nb::keep_alive<1, 2>())
      .def("embed", &Program::embed, "table"_a, "output"_a)
      .def("gather", &Program::gather, "source"_a, "output"_a)
      .def("embed_places", &Program::embed_places, "table"_a, "by_text"_a, "output"_a)
      .def("overlay", &Program::overlay, "input"_a, "given"_a, "marks"_a, "output"_a)
      .def("columns", columns, "ranges"_a, "output"_a)
      .def("pointwise", &Program::pointwise, "kind"_a, "a"_a, "b"_a, "constant"_a, "output"_a)
      .def("norm", &Program::norm, "input"_a, "weights"_a, "size"_a, "epsilon"_a, "output"_a)
      .def("linear", &Program::linear, "input"_a, "weights"_a, "activation"_a, "residual"_a.none(),
           "output"_a)
      .def("experts", &Program::experts, "input"_a, "scores"_a, "experts"_a, "residual"_a.none(),
           "output"_a)
      .def("rotary", &Program::rotary, "input"_a, "table"_a, "shape"_a, "output"_a)
      .def("scale_by_position", &Program::scale_by_position, "input"_a, "columns"_a, "strength"_a,
           "period"_a, "lead"_a, "output"_a)
      .def("best_score", &Program::best_score, "input"_a, "output"_a)
      .def("grouped_linear", &Program::grouped_linear, "input"_a, "weights"_a, "output"_a)
      .def("stream_shares", &Program::stream_shares, "input"_a, "mixing"_a, "output"_a)
      .def("blend", &Program::blend, "shares"_a, "first"_a, "sources"_a, "size"_a, "output"_a)
      .def("store", &Program::store, "entries"_a, "cache"_a)
      .def(
          "latent_attention",
          [](Program& self, const LatentCache& cache, const std::optional<LatentCache>& summaries,
             const MaybeBuffer& value_queries, const MaybeBuffer& key_queries,
             const MaybeBuffer& selected, int run, float scale, const std::vector<float>& sinks,
             const Buffer& output) {
            self.latent_attention({cache, summaries, value_queries, key_queries, selected, run,
                                   scale, sinks, output});
          },
          "cache"_a, "summaries"_a.none(), "value_queries"_a.none(), "key_queries"_a.none(),
          "selected"_a.none(), "run"_a, "scale"_a, "sinks"_a, "output"_a)
      .def(
          "select",
          [](Program& self, const LatentCache& cache, const Buffer& queries,
             const MaybeBuffer& weights,
             const Buffer& output) { self.select({cache, queries, weights, output}); },
          "cache"_a, "queries"_a, "weights"_a.none(), "output"_a)
      .def(
          "summarize",
          [](Program& self, const LatentCache& cache, int rate, const MaybeBuffer& biases,
             const Buffer& output) { self.summarize({cache, rate, biases, output}); },
          "cache"_a, "rate"_a, "biases"_a.none(), "output"_a)
      .def("attention", &Program::attention, "qkv"_a, "cache"_a, "scale"_a, "window"_a, "slopes"_a,
           "sinks"_a, "output"_a, "mask"_a = MaskKind::causal, "distance_biases"_a = nb::none())
      .def(
          "convolve",
          [](Program& self, const Buffer& input, const Buffer& weights,
             const std::vector<ByteRows>& slices, const std::vector<int>& owners,
             const Buffer& output) {
            self.convolve(input, weights, slots_of(slices), output, owners);
          },
          "input"_a, "weights"_a, "slices"_a.noconvert(), "owners"_a, "output"_a)
      .def(
          "delta_rule",
          [](Program& self, const Buffer& qkv, const Buffer& gates, const Buffer& decays,
             HeadFields shape, const std::vector<ByteRows>& slices, const std::vector<int>& owners,
             const Buffer& output) {
            self.delta_rule(qkv, gates, decays, std::make_from_tuple<DeltaShape>(shape),
                            slots_of(slices), output, owners);
          },
          "qkv"_a, "gates"_a, "decays"_a, "shape"_a, "slices"_a.noconvert(), "owners"_a, "output"_a)
      .def(
          "state_space",
          [](Program& self, const Buffer& input, const Buffer& steps, const Buffer& constants,
             HeadFields shape, std::pair<float, float> limits, const std::vector<ByteRows>& slices,
             const std::vector<int>& owners, const Buffer& output) {
            self.state_space(input, steps, constants, std::make_from_tuple<DeltaShape>(shape),
                             limits.first, limits.second, slots_of(slices), output, owners);
          },
          "input"_a, "steps"_a, "constants"_a, "shape"_a, "limits"_a, "slices"_a.noconvert(),
          "owners"_a, "output"_a)
      .def_prop_ro("jobs", &Program::jobs)
      .def("run", run, "indices"_a, "segments"_a, "adapters"_a = nb::tuple(), "first"_a = 0,
           "end"_a = nb::none());
}
