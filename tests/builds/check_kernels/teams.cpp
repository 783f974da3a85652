// A whole layer, whose light operations join the jobs around them, on teams and on one thread.
#include "checker.h"

namespace paddock {
namespace {

constexpr int kWidth = 64, kHead = 32, kInner = 96, kExperts = 3;
constexpr int kPrompt = 20, kStart = kSpan - 12, kPages = kSpan / kLanes + 2;

struct LayerRun : Checker {
  Matrix matrix(Encoding format, int inputs, int outputs, bool gated = false) {
    const std::vector<float> values = exact_table(1, 2 * inputs * outputs, 0x1p-9f)[0];
    std::vector<StoredMatrix> parts;
    for (size_t part = 0, size = inputs * outputs; part <= gated; ++part) {
      parts.push_back(
          {std::as_bytes(std::span(values).subspan(part * size, size)), Encoding::f32, outputs});
    }
    return {runtime_, parts, inputs, layout_of(format), gated};
  }

  Buffer rows(int width) { return {runtime_, kPrompt, width}; }

  // A prompt that crosses into a second span, and then a token. The spans' pages differ in owner.
  Table run(Encoding format, const std::vector<int>& owners) {
    const Buffer x = buffer_of(exact_table(kPrompt, kWidth, 1.0f / 64)), normed = rows(kWidth),
                 qkv = rows(4 * kHead), by_head = rows(4 * kHead), turned = rows(4 * kHead),
                 mixed = rows(kWidth), added = rows(kWidth), scores = rows(kExperts),
                 y = rows(kWidth);
    const size_t page = kv_tile_bytes(KvFormat::f16, kHead);
    const KvCache cache(slots(2 * kPages, page), KvFormat::f16, kLanes, 1, kHead, 0, owners);
    Experts experts{{}, {}, kSilu, {2}};
    for (int expert = 0; expert < kExperts; ++expert) {
      experts.gate_up.push_back(matrix(format, kWidth, kInner, true));
      experts.down.push_back(matrix(format, kInner, kWidth));
    }
    const Buffer gains = buffer_of(exact_table(1, kWidth, 1.0f / 128));
    Program program(runtime_, kPrompt);
    program.norm(x, gains, kWidth, 0.5f, normed);
    program.linear(normed, matrix(format, kWidth, 4 * kHead), {}, nullptr, qkv);
    program.norm(qkv, gains, kHead, 0.5f, by_head);
    program.rotary(by_head, buffer_of(exact_table(kPages * kLanes, kHead, 1.0f / 128)), {3, kHead},
                   turned);
    program.attention(turned, cache, 0.25f, 0, {}, {}, mixed);
    program.linear(mixed, matrix(format, kWidth, kWidth), {}, &x, added);
    program.norm(added, gains, kWidth, 0.5f, normed);
    program.linear(normed, matrix(Encoding::f32, kWidth, kExperts), {}, nullptr, scores);
    program.experts(normed, scores, experts, &added, y);
    expect(program.jobs() == 6, "the joining of operations");

    const std::vector<int32_t> table = range(2, kPages);
    program.run({range(0, kPrompt), {{kStart, kPrompt, {table}}}});
    Table results = copy_of(y, kPrompt);
    program.run({{0}, {{kStart + kPrompt, 1, {table}}}});
    results.push_back(copy_of(y, 1)[0]);
    return results;
  }
};

}  // namespace

void check_teams(const Checker& checker, bool has_threads) {
  for (Encoding format : {Encoding::bf16, Encoding::q4_k}) {
    Runtime alone(checker.name_, {{}}), teams(checker.name_, {{}});
    teams.form_teams({{0.5}, {0.25}, {0.25}});
    if (has_threads) teams.pool.reshape({{}, {}, {}, {}, {}}, {0, 0, 0, 2, 2});
    const Table expected = LayerRun{{alone, checker.digests_}}.run(format, {0});
    checker.expect(LayerRun{{teams, checker.digests_}}.run(format, {0, 2}) == expected,
                   "a layer on teams");
  }
}

}  // namespace paddock
