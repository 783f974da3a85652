#include "runners/logit_rules.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/require.h"

namespace paddock {

LogitRules::LogitRules(int vocabulary, const std::vector<int>& prompt, const Sampling& sampling,
                       std::vector<std::pair<int, float>> bias, std::vector<int> stop_tokens,
                       int min_tokens)
    : vocabulary(vocabulary),
      sampling_(sampling),
      bias_(std::move(bias)),
      stop_tokens_(std::move(stop_tokens)),
      tokens_to_go_(min_tokens) {
  for (auto [token, amount] : bias_) {
    require_token(token);
    require(std::isfinite(amount), "a bias is not finite");
  }
  std::erase_if(stop_tokens_, [&](int token) { return token < 0 || token >= vocabulary; });
  if (sampling.repetition_penalty != 1) {
    for (int token : prompt) see(token);
  }
}

void LogitRules::require_token(int token) const {
  require(token >= 0 && token < vocabulary, "a token is out of range");
}

LogitRules::Seen& LogitRules::see(int token) {
  require_token(token);
  const auto [entry, is_new] = index_in_seen_.try_emplace(token, seen_.size());
  if (is_new) seen_.push_back({token, 0});
  return seen_[entry->second];
}

void LogitRules::accept(int token) {
  ++see(token).times_in_output;
  tokens_to_go_ -= tokens_to_go_ > 0;
}

void LogitRules::allow(std::span<const std::byte> mask) {
  mask_.resize((vocabulary + 31) / 32);
  require(mask.size() >= 4 * mask_.size(), "the mask does not cover the vocabulary");
  std::memcpy(mask_.data(), mask.data(), 4 * mask_.size());
}

void LogitRules::penalize(float* adjusted) const {
  for (auto [token, amount] : bias_) adjusted[token] += amount;
  const float repetition = sampling_.repetition_penalty, frequency = sampling_.frequency_penalty,
              presence = sampling_.presence_penalty;
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (auto [token, times] : seen_) {
    float logit = adjusted[token];
    logit = logit > 0 ? logit / repetition : logit * repetition;
    adjusted[token] =
        std::clamp(logit, -kLargest, kLargest) - frequency * times - (times ? presence : 0);
  }
}

void LogitRules::mask(float* adjusted, int first_token, int end_token) const {
  for (int word = first_token / 32; word < std::ssize(mask_) && 32 * word < end_token; ++word) {
    float* const first = adjusted + 32 * word;
    const int count = std::min(32, vocabulary - 32 * word);
    if (mask_[word] == 0) {
      std::fill_n(first, count, -INFINITY);
      continue;
    }
    for (uint32_t banned = ~mask_[word]; banned; banned &= banned - 1) {
      if (const int bit = __builtin_ctz(banned); bit < count) first[bit] = -INFINITY;
    }
  }
}

std::span<const int> LogitRules::ban_early_stops(float* adjusted) const {
  if (tokens_to_go_ == 0) return {};
  // A grammar that allows nothing but the end has the last word.
  for (int token = 0; token < vocabulary; ++token) {
    if (adjusted[token] > -INFINITY && std::ranges::count(stop_tokens_, token) == 0) {
      for (int stop : stop_tokens_) adjusted[stop] = -INFINITY;
      return stop_tokens_;
    }
  }
  return {};
}

}  // namespace paddock
