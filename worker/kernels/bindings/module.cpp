// The Python face of the kernels: paddock.worker._kernels.
#include "bindings/bindings.h"
#include "probes/probes.h"
#include "runners/sampler.h"
#include "runtime/require.h"
#include "weights/matrix.h"
#include "weights/word_layouts.h"

using namespace paddock;

namespace {

template <class T>
using Flat = nb::ndarray<nb::numpy, const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<nb::numpy, const float, nb::ndim<2>, nb::device::cpu>;
using Floats = nb::ndarray<nb::numpy, float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;
using ExtentFields = std::vector<std::pair<std::vector<int>, size_t>>;
using Words = nb::ndarray<nb::numpy, const uint32_t, nb::ndim<2>, nb::device::cpu>;
using PartFields = std::tuple<Flat<uint8_t>, Encoding, int, Flat<int32_t>, Flat<uint16_t>, float,
                              Layout, Words, bool>;
using SourceFields =
    std::tuple<std::vector<PartFields>, int, Layout, bool, Flat<float>, Flat<int32_t>>;
using TeamFields = std::tuple<double, std::vector<int>, ExtentFields, ExtentFields>;
using RequestFields = std::tuple<Sampling, double, int, int, std::optional<const LogitRules*>>;
using SampleFields = std::tuple<int, float, std::vector<std::pair<int, float>>>;

template <class T>
std::span<const T> span_of(const Flat<T>& array) {
  return {array.data(), array.size()};
}

std::vector<Matrix> pack(Runtime& runtime, const std::vector<SourceFields>& fields) {
  std::vector<MatrixSource> sources;
  for (const auto& [parts, inputs, layout, gated, biases, order] : fields) {
    std::vector<StoredMatrix> stored;
    for (const auto& [bytes, encoding, outputs, rows, grid, factor, own, words, in_panels] :
         parts) {
      const WordTable headers{words.data(), words.shape(0), words.shape(1), words.stride(0),
                              words.stride(1)};
      stored.push_back({std::as_bytes(span_of(bytes)), encoding, outputs, span_of(rows),
                        span_of(grid), factor, own, headers, in_panels});
    }
    sources.push_back({stored, inputs, layout, gated, span_of(biases), span_of(order)});
  }
  const nb::gil_scoped_release unlocked;
  return Matrix::pack(runtime, sources);
}

void arrange(Runtime& runtime, const Flat<uint8_t>& bytes, WordLayout layout, int outputs,
             int inputs, int bits, const Flat<int32_t>& order,
             nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>, nb::c_contig> into) {
  const nb::gil_scoped_release unlocked;
  arrange_words(runtime, {std::as_bytes(span_of(bytes)), layout, outputs, inputs, bits},
                span_of(order), std::as_writable_bytes(std::span(into.data(), into.size())));
}

void unpack(const Matrix& matrix, Floats into) {
  require(!matrix.gated && static_cast<int>(into.shape(0)) == matrix.outputs &&
              static_cast<int>(into.shape(1)) == matrix.inputs,
          "the array does not have the matrix's shape");
  for (int output = 0; output < matrix.outputs; ++output) matrix.copy_row(output, &into(output, 0));
}

void form_teams(Runtime& runtime, const std::vector<TeamFields>& teams) {
  std::vector<TeamPlan> plans;
  for (const auto& [share, home, weights, cache] : teams) {
    TeamPlan& plan = plans.emplace_back(TeamPlan{share, home});
    for (const auto& [nodes, bytes] : weights) plan.weights.push_back({nodes, bytes});
    for (const auto& [nodes, bytes] : cache) plan.cache.push_back({nodes, bytes});
  }
  runtime.form_teams(plans);
}

std::tuple<size_t, size_t, size_t> allocated(const Runtime& runtime) {
  size_t weights = 0, scratch = runtime.scratch.allocated() + runtime.constants.allocated();
  for (const TeamMemory& team : runtime.teams) {
    weights += team.weights.allocated();
    scratch += team.scratch.allocated();
  }
  return {weights, runtime.cache.allocated(), scratch};
}

void bind_trace(nb::module_& module) {
  module.attr("L2_BYTES") = kL2Bytes;

  nb::class_<TracedWork>(module, "TracedWork")
      .def_prop_ro("is_row",
                   [](const TracedWork& self) { return self.kind == TracedWork::Kind::row; })
      .def_ro("team", &TracedWork::team)
      .def_ro("index", &TracedWork::index)
      .def_ro("cpu", &TracedWork::cpu)
      .def_ro("seconds", &TracedWork::seconds)
      .def_ro("products", &TracedWork::products)
      .def_ro("values", &TracedWork::values)
      .def_prop_ro("reads", [](const TracedWork& self) {
        std::vector<std::tuple<bool, uintptr_t, size_t>> reads;
        for (const auto& [is_cache, address, bytes] : self.reads)
          reads.emplace_back(is_cache, address, bytes);
        return reads;
      });

  nb::class_<TracedJob>(module, "TracedJob")
      .def_ro("name", &TracedJob::name)
      .def_ro("is_inline", &TracedJob::is_inline)
      .def_ro("reads_ahead", &TracedJob::reads_ahead)
      .def_ro("serial_seconds", &TracedJob::serial_seconds)
      .def_ro("work", &TracedJob::work);
}

std::vector<SampleFields> sample_rows(Runtime& runtime, const Logits& logits,
                                      const std::vector<RequestFields>& rows) {
  require(logits.shape(0) == rows.size(), "there must be one request for each row of logits");
  require(logits.stride(1) == 1 && logits.stride(0) >= 0, "each row of logits must be contiguous");
  const nb::gil_scoped_release unlocked;
  std::vector<SampleRequest> requests;
  for (const auto& [sampling, uniform, known, top, rules] : rows) {
    requests.push_back({sampling, uniform, known, top, rules.value_or(nullptr)});
  }
  std::vector<SampleFields> results;
  for (Sample& one : sample(runtime, logits.data(), logits.stride(0), logits.shape(1), requests)) {
    results.emplace_back(one.token, one.logprob, std::move(one.top));
  }
  return results;
}

}  // namespace

NB_MODULE(_kernels, module) {
  const nb::keep_alive<1, 2> keeps_runtime;

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : usable_instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def("check_instruction_set", check_instruction_set, "name"_a,
             nb::call_guard<nb::gil_scoped_release>());

  nb::enum_<Encoding> encodings(module, "Encoding");
  for (const BlockForm& form : kBlockForms) {
    encodings.value(form.name, static_cast<Encoding>(&form - kBlockForms));
  }

  nb::class_<Layout>(module, "Layout")
      .def(
          "__init__",
          [](Layout* self, Encoding encoding, Encoding scales, int count, bool has_zero_points) {
            new (self)
                Layout(checked_layout(encoding, {form_of(scales).format, count, has_zero_points}));
          },
          "encoding"_a, "scale_encoding"_a, "scales"_a, "has_zero_points"_a);

  nb::enum_<WordLayout>(module, "WordLayout")
      .value("by_output", WordLayout::by_output)
      .value("gptq", WordLayout::gptq)
      .value("awq", WordLayout::awq);
  module.def("arrange_words", arrange, "runtime"_a, "bytes"_a, "layout"_a, "outputs"_a, "inputs"_a,
             "bits"_a, "order"_a, "into"_a.noconvert());

  bind_trace(module);

  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, std::vector<std::vector<int>>>(), "instruction_set"_a,
           "thread_cpus"_a)
      .def_prop_ro("instruction_set", [](const Runtime& self) { return self.instruction_set.name; })
      .def_prop_ro("warnings", [](const Runtime& self) { return self.instruction_set.warnings; })
      .def_prop_ro("progress", [](const Runtime& self) { return self.pool.progress(); })
      .def("pin_caller", [](const Runtime& self) { self.pool.pin_caller(); })
      .def_prop_ro("threads", [](const Runtime& self) { return self.pool.threads(); })
      .def_prop_ro("shares",
                   [](const Runtime& self) {
                     std::vector<double> shares;
                     for (const TeamMemory& team : self.teams) shares.push_back(team.share);
                     return shares;
                   })
      .def("form_teams", form_teams, "teams"_a)
      .def(
          "reshape",
          [](Runtime& self, std::vector<std::vector<int>> cpus, std::vector<int> teams,
             std::vector<int> caches) {
            self.pool.reshape(std::move(cpus), std::move(teams), std::move(caches));
          },
          "thread_cpus"_a, "teams"_a, "caches"_a)
      .def(
          "allocate_cache",
          [](Runtime& self, size_t bytes, const std::vector<int>& owners) {
            return Bytes(self.allocate_cache(bytes, owners).data(), {bytes}, nb::handle());
          },
          "bytes"_a, "owners"_a, nb::rv_policy::reference_internal)
      .def("release_cache", &Runtime::release_cache)
      .def("touch_cache", &Runtime::touch_cache)
      .def_prop_ro("allocated", allocated)
      .def("pack", pack, "sources"_a)
      .def("start_trace", [](Runtime& self) { self.pool.trace = std::make_unique<Trace>(); })
      .def("end_trace",
           [](Runtime& self) {
             require(self.pool.trace != nullptr, "no trace has been started");
             return std::move(std::exchange(self.pool.trace, nullptr)->jobs);
           })
      .def("sample", sample_rows, "logits"_a, "requests"_a);

  nb::class_<BandwidthProbe>(module, "BandwidthProbe")
      .def(nb::init<Runtime&, size_t>(), "runtime"_a, "bytes"_a, keeps_runtime)
      .def("read", &BandwidthProbe::read, "streams"_a, "look_ahead"_a);
  module.def("time_barrier", time_barrier, "runtime"_a, "jobs"_a);

  nb::class_<Sampling>(module, "Sampling")
      .def(
          "__init__",
          [](Sampling* self, nb::handle params) {
            (new (self) Sampling)->for_each_field([&]<class T>(const char* name, T& field) {
              field = nb::cast<T>(params.attr(name));
            });
          },
          "params"_a)
      .def_prop_ro("penalizes", &Sampling::penalizes);

  nb::class_<LogitRules>(module, "LogitRules")
      .def(nb::init<int, const std::vector<int>&, const Sampling&,
                    std::vector<std::pair<int, float>>, std::vector<int>, int>(),
           "vocabulary"_a, "prompt"_a, "sampling"_a, "bias"_a, "stop_tokens"_a, "min_tokens"_a)
      .def("accept", &LogitRules::accept, "token"_a)
      .def(
          "allow",
          [](LogitRules& self, const nb::bytes& mask) {
            self.allow({static_cast<const std::byte*>(mask.data()), mask.size()});
          },
          "mask"_a);

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Runtime& runtime, const SourceFields& source) {
            new (self) Matrix(pack(runtime, {source})[0]);
          },
          "runtime"_a, "source"_a, keeps_runtime)
      .def("unpack", unpack, "into"_a.noconvert())
      .def_prop_ro("bits",
                   [](const Matrix& self) {
                     return 8.0 * bytes_of(self.layout, self.slabs) / (self.slabs * kSlab * kLanes);
                   })
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("outputs", &Matrix::outputs);

  // It costs nothing until it is touched.
  module.def(
      "allocate_on",
      [](const std::vector<int>& nodes, size_t bytes) {
        auto* arena = new Arena(Placer({{nodes, bytes}}));
        const nb::capsule owner(arena, [](void* own) noexcept { delete static_cast<Arena*>(own); });
        return Bytes(arena->allocate<std::byte>(bytes), {bytes}, owner);
      },
      "nodes"_a, "bytes"_a);
  bind_program(module);
}
