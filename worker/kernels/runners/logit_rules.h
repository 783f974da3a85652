// A sequence's sampling parameters, and its biases, penalties and masks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

namespace paddock {

// Python's SamplingParams, which has checked the ranges and says what each field means.
struct Sampling {
  float temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;

  // The bindings fill it through this.
  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit("temperature", temperature);
    visit("top_k", top_k);
    visit("top_p", top_p);
    visit("min_p", min_p);
    visit("repetition_penalty", repetition_penalty);
    visit("frequency_penalty", frequency_penalty);
    visit("presence_penalty", presence_penalty);
  }

  // If so, its sequence needs LogitRules.
  bool penalizes() const {
    return repetition_penalty != 1 || frequency_penalty || presence_penalty;
  }
};

// What changes one sequence's logits before they are sampled. It is sparse, and a sequence that
// asks for none of it has none.
class LogitRules {
 public:
  // `stop_tokens` cannot be among the first `min_tokens` of the output.
  LogitRules(int vocabulary, const std::vector<int>& prompt, const Sampling& sampling,
             std::vector<std::pair<int, float>> bias, std::vector<int> stop_tokens, int min_tokens);

  // Counts a token of the output.
  void accept(int token);
  // A bit for each token, lowest first, that says whether it may come next.
  void allow(std::span<const std::byte> mask);

  // These change a copy of the logits, in this order.
  void penalize(float* adjusted) const;
  // `first_token` is a multiple of 32, and `end_token` too unless it ends the vocabulary.
  void mask(float* adjusted, int first_token, int end_token) const;
  // Returns the tokens that it has banned.
  std::span<const int> ban_early_stops(float* adjusted) const;

  const int vocabulary;

 private:
  struct Seen {
    int token, times_in_output;
  };

  void require_token(int token) const;
  Seen& see(int token);

  Sampling sampling_;
  std::vector<std::pair<int, float>> bias_;
  std::vector<int> stop_tokens_;
  int tokens_to_go_;
  std::vector<Seen> seen_;
  std::unordered_map<int, int> index_in_seen_;
  std::vector<uint32_t> mask_;
};

}  // namespace paddock
