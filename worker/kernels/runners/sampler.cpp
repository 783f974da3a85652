#include "runners/sampler.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <limits>
#include <memory>
#include <numeric>

#include "runners/logit_search.h"
#include "runtime/buffer.h"
#include "runtime/require.h"

namespace paddock {
namespace {

// Below this, only exact ties have any weight left, and the reciprocal can overflow.
constexpr float kGreedyBelow = 1e-6f;
// Top-p puts tokens in buckets by their distance from the peak. This one is for those that are too
// light to be in the nucleus.
constexpr int kLight = 255;

// Samples one row in a few passes. A pass visits every block, in any order and on any threads, and
// then one thread concludes it.
class RowSampler {
 public:
  void start(const KernelSet& kernels, const float* logits, int vocabulary,
             const SampleRequest& request, Sample& sample) {
    kernels_ = &kernels;
    request_ = &request;
    sample_ = &sample;
    if (vocabulary > room_) {
      room_ = vocabulary;
      copy_ = std::make_unique_for_overwrite<float[]>(room_);
      buckets_ = std::make_unique_for_overwrite<uint8_t[]>(room_);
      candidates_ = std::make_unique_for_overwrite<Candidate[]>(room_);
    }
    rules_ = request.known_token < 0 ? request.rules : nullptr;
    raw_.start(logits, vocabulary);
    if (rules_) adjusted_.start(copy_.get(), vocabulary);
    blocks_.resize(divide_up(vocabulary, kTokensAtOnce));
    const Sampling& sampling = request.sampling;
    if (request.known_token >= 0 || sampling.temperature < kGreedyBelow) {
      draw_ = Draw::none;
    } else if (sampling.top_k > 0 && sampling.top_k < vocabulary) {
      draw_ = Draw::top_k;
    } else {
      draw_ = sampling.top_p < 1 ? Draw::top_p : Draw::any;
    }
    pass_ = Pass::peak;
    visited_ = 0;
  }

  bool is_done() const { return pass_ == Pass::done; }

  void run_alone() {
    while (!is_done()) {
      for (int block = 0; block < std::ssize(blocks_); ++block) visit(block);
      pass_ = conclude();
    }
  }

  // The last thread to finish a block concludes the pass, which saves a job.
  void run_block(int block) {
    visit(block);
    if (visited_.fetch_add(1, std::memory_order_acq_rel) + 1 < std::ssize(blocks_)) return;
    visited_ = 0;
    pass_ = conclude();
  }

 private:
  enum class Pass { peak, mask, weigh, collect, done };
  enum class Draw { none, any, top_k, top_p };

  struct alignas(64) Block {
    float raw_sum;  // for log-probabilities
    bool is_finite;
    int64_t mass;  // of the tokens that may still be drawn
    int members;   // of the bucket in which the nucleus ends
    std::array<int64_t, kLight + 1> bucket_masses;
  };

  void visit(int index) {
    const int first = index * kTokensAtOnce, count = std::min(kTokensAtOnce, raw_.size - first);
    if (pass_ == Pass::peak) {
      raw_.find_maxima(*kernels_, first, first + count);
      if (rules_) std::copy_n(raw_.logits + first, count, &copy_[first]);
    } else if (pass_ == Pass::mask) {
      rules_->mask(copy_.get(), first, first + count);
      adjusted_.find_maxima(*kernels_, first, first + count);
    } else if (pass_ == Pass::weigh) {
      weigh_block(blocks_[index], first, count);
    } else {
      collect_members(blocks_[index], first, count);
    }
  }

  // Returns the next pass. One that finds logits that are not finite leaves no token.
  Pass conclude() {
    if (pass_ == Pass::peak) {
      if (!raw_.find_peak(*kernels_)) return Pass::done;
      if (!rules_) return after_peak();
      rules_->penalize(copy_.get());
      return Pass::mask;
    }
    if (pass_ == Pass::mask) {
      for (int token : rules_->ban_early_stops(copy_.get())) {
        adjusted_.find_maxima(*kernels_, token, token + 1);
      }
      return adjusted_.find_peak(*kernels_) ? after_peak() : Pass::done;
    }
    if (pass_ == Pass::collect) return finish(draw_from_blocks(trim_to_nucleus()));
    if (!std::ranges::all_of(blocks_, &Block::is_finite)) return Pass::done;
    if (draw_ == Draw::none) return finish(certain_token());
    if (draw_ == Draw::top_k) return finish(draw_from_top());
    if (draw_ == Draw::any) return finish(draw_from_blocks({-INFINITY, raw_.size, 0}));
    find_edge_bucket();
    return Pass::collect;
  }

  Pass after_peak() {
    if (draw_ == Draw::none && !wants_logprobs()) return finish(certain_token());
    return Pass::weigh;
  }

  Pass finish(int token) {
    sample_->token = token;
    if (!wants_logprobs()) return Pass::done;
    double sum = 0;
    for (const Block& block : blocks_) sum += block.raw_sum;
    const auto logprob = [&](float logit) -> float { return logit - (raw_.peak + std::log(sum)); };
    sample_->logprob = logprob(raw_.logits[token]);
    const Candidates top = raw_.find_top(request_->top_logprobs, candidates_.get());
    std::sort(top.begin(), top.end());
    for (const Candidate& one : top) sample_->top.emplace_back(one.token, logprob(one.logit));
    return Pass::done;
  }

  bool wants_logprobs() const { return request_->top_logprobs >= 0; }
  const Row& row() const { return rules_ ? adjusted_ : raw_; }
  int certain_token() const {
    return request_->known_token >= 0 ? request_->known_token : row().likeliest();
  }

  // Weights are computed again where they are needed, which costs less than to keep a row of them.
  // False if one is not finite.
  bool weigh(const float* logits, int count, float* weights) const {
    const Sampling& sampling = request_->sampling;
    const float scale = 1.0f / sampling.temperature;
    const float sum = kernels_->exponentiate(logits, weights, count, row().peak, scale);
    // The likeliest token weighs 1, so a weight is its token's share of the top probability.
    if (const float least = sampling.min_p; least > 0) {
      for (int i = 0; i < count; ++i) weights[i] = weights[i] >= least ? weights[i] : 0;
    }
    return std::isfinite(sum);
  }

  void weigh(Candidates candidates) const {
    alignas(64) float logits[kTokensAtOnce], weights[kTokensAtOnce];
    for (size_t first = 0; first < candidates.size(); first += kTokensAtOnce) {
      const int count = std::min<size_t>(kTokensAtOnce, candidates.size() - first);
      for (int i = 0; i < count; ++i) logits[i] = candidates[first + i].logit;
      weigh(logits, count, weights);
      for (int i = 0; i < count; ++i) candidates[first + i].weight = weights[i];
    }
  }

  void weigh_block(Block& block, int first, int count) {
    alignas(64) float weights[kTokensAtOnce];
    block.is_finite = true;
    if (wants_logprobs()) {
      block.raw_sum = kernels_->exponentiate(raw_.logits + first, weights, count, raw_.peak, 1.0f);
      block.is_finite = std::isfinite(block.raw_sum);
    }
    if (draw_ == Draw::none) return;
    block.is_finite &= weigh(row().logits + first, count, weights);
    if (!block.is_finite || draw_ == Draw::top_k) return;
    block.mass = mass_of(weights, count);
    if (draw_ == Draw::top_p) fill_buckets(block, first, count, weights);
  }

  // By logit and not by weight, whose last bit may order two tokens the other way.
  void fill_buckets(Block& block, int first, int count, const float* weights) {
    const Sampling& sampling = request_->sampling;
    // All the tokens further from the peak weigh less than half of what top-p leaves out.
    const float reach = std::log(2 * raw_.size / (1 - sampling.top_p)) * sampling.temperature;
    // However hot the draw, a model's logits lie about this close together.
    const float density = kLight / std::min(reach, 32.0f), peak = row().peak;
    const float* logits = row().logits + first;
    uint8_t* __restrict buckets = &buckets_[first];
    for (int i = 0; i < count; ++i) {
      const float distance = peak - logits[i];
      const float bucket = std::min(distance * density, kLight - 1.0f);
      buckets[i] = static_cast<int>(distance > reach ? kLight : bucket);
    }
    block.bucket_masses.fill(0);
    const auto add = [&](int i) { block.bucket_masses[buckets[i]] += mass_of(weights[i]); };
    int i = 0;
    for (uint64_t eight; i + 8 <= count; i += 8) {
      std::memcpy(&eight, buckets + i, 8);
      if (eight == ~uint64_t{0}) continue;  // all light, as most are
      for (int next = i; next < i + 8; ++next) add(next);
    }
    for (; i < count; ++i) add(i);
  }

  int64_t total_mass() const {
    int64_t total = 0;
    for (const Block& block : blocks_) total += block.mass;
    return total;
  }

  // A top-p of 0 keeps the likeliest alone.
  int64_t nucleus_mass(int64_t total) const {
    return std::clamp<int64_t>(std::ceil(request_->sampling.top_p * total), 1, total);
  }

  void find_edge_bucket() {
    wanted_ = nucleus_mass(total_mass());
    for (edge_bucket_ = 0; edge_bucket_ + 1 < kLight; ++edge_bucket_) {
      int64_t mass = 0;
      for (const Block& block : blocks_) mass += block.bucket_masses[edge_bucket_];
      if (mass >= wanted_) break;
      wanted_ -= mass;
    }
  }

  void collect_members(Block& block, int first, int count) {
    const int64_t* masses = block.bucket_masses.data();
    block.mass = std::reduce(masses, masses + edge_bucket_);
    block.members = 0;
    if (masses[edge_bucket_] == 0) return;
    const uint8_t *at = &buckets_[first], *end = at + count;
    while ((at = static_cast<const uint8_t*>(std::memchr(at, edge_bucket_, end - at)))) {
      const int token = at++ - buckets_.get();
      candidates_[first + block.members++] = {row().logits[token], token, 0};
    }
    weigh({&candidates_[first], static_cast<size_t>(block.members)});
  }

  // Completes the blocks' masses, and returns the least likely token of the nucleus.
  Candidate trim_to_nucleus() {
    size_t members = 0;
    for (size_t index = 0; index < blocks_.size(); ++index) {
      for (int i = 0; i < blocks_[index].members; ++i) {
        candidates_[members++] = candidates_[index * kTokensAtOnce + i];
      }
    }
    const Candidates kept = find_nucleus({candidates_.get(), members}, wanted_);
    for (const Candidate& one : kept)
      blocks_[one.token / kTokensAtOnce].mass += mass_of(one.weight);
    return kept.back();
  }

  // A draw inverts the cumulative distribution of the tokens that are kept, in token order.
  int64_t drawn_mass(int64_t total) const {
    return std::min<int64_t>(request_->uniform * total, total - 1);
  }

  int draw_from_top() {
    Candidates kept = row().find_top(request_->sampling.top_k, candidates_.get());
    weigh(kept);
    if (request_->sampling.top_p < 1) kept = find_nucleus(kept, nucleus_mass(mass_of(kept)));
    std::ranges::sort(kept, {}, &Candidate::token);
    int64_t left = drawn_mass(mass_of(kept));
    while (kept.size() > 1 && (left -= mass_of(kept[0].weight)) >= 0) kept = kept.subspan(1);
    return kept[0].token;
  }

  // Among `edge` and the tokens that are likelier.
  int draw_from_blocks(const Candidate edge) const {
    int64_t left = drawn_mass(total_mass());
    int index = 0;
    while (left >= blocks_[index].mass) left -= blocks_[index++].mass;
    const int first = index * kTokensAtOnce, count = std::min(kTokensAtOnce, raw_.size - first);
    const float* logits = row().logits + first;
    alignas(64) float weights[kTokensAtOnce];
    weigh(logits, count, weights);
    for (int i = 0; i < count; ++i) {
      const bool is_kept =
          (logits[i] > edge.logit) | ((logits[i] == edge.logit) & (first + i <= edge.token));
      weights[i] = is_kept ? weights[i] : 0;
    }
    int i = 0;
    while (i + 1 < count && (left -= mass_of(weights[i])) >= 0) ++i;
    return first + i;
  }

  const KernelSet* kernels_ = nullptr;
  const SampleRequest* request_ = nullptr;
  const LogitRules* rules_ = nullptr;
  Sample* sample_ = nullptr;
  Draw draw_ = Draw::none;
  Pass pass_ = Pass::done;
  Row raw_, adjusted_;
  std::vector<Block> blocks_;
  int edge_bucket_ = 0;
  int64_t wanted_ = 0;  // from that bucket
  // 17 bytes a token, which host/footprint.py counts on. Most draws touch few of their pages.
  int room_ = 0;
  std::unique_ptr<float[]> copy_;
  std::unique_ptr<uint8_t[]> buckets_;
  std::unique_ptr<Candidate[]> candidates_;
  alignas(64) std::atomic<int> visited_{0};
};

}  // namespace

std::vector<Sample> sample(Runtime& runtime, const float* logits, size_t stride, int vocabulary,
                           const std::vector<SampleRequest>& requests) {
  require(vocabulary > 0 && vocabulary <= 1 << 26, "the vocabulary's size is out of range");
  for (const SampleRequest& request : requests) {
    require(!request.rules || request.rules->vocabulary == vocabulary,
            "the rules are for another vocabulary");
    require(request.uniform >= 0 && request.uniform < 1, "the random number must be in [0, 1)");
    require(request.known_token < vocabulary, "the token to score is out of range");
  }
  std::vector<Sample> samples(requests.size());
  const auto start = [&](RowSampler& sampler, int row) {
    sampler.start(runtime.kernels, logits + row * stride, vocabulary, requests[row], samples[row]);
  };
  const int rows = requests.size(), blocks = divide_up(vocabulary, kTokensAtOnce);
  // On one thread, a row stays in its cache from pass to pass, and needs no barrier between them.
  if (2 * rows > runtime.pool.threads() || blocks == 1) {
    const auto run_row = [&](int row) {
      static thread_local RowSampler sampler;
      start(sampler, row);
      sampler.run_alone();
    };
    runtime.pool.run(rows, run_row, "sample");
    return samples;
  }
  static thread_local std::deque<RowSampler> shared;
  if (std::ssize(shared) < rows) shared.resize(rows);
  std::vector<RowSampler*> going;
  for (int row = 0; row < rows; ++row) start(*going.emplace_back(&shared[row]), row);
  while (!going.empty()) {
    const auto run_block = [&](int chunk) { going[chunk / blocks]->run_block(chunk % blocks); };
    runtime.pool.run(going.size() * blocks, run_block, "sample");
    std::erase_if(going, std::mem_fn(&RowSampler::is_done));
  }
  return samples;
}

}  // namespace paddock
