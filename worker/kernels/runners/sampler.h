// Turns rows of logits into tokens and log-probabilities.
#pragma once

#include "runners/logit_rules.h"
#include "runtime/runtime.h"

namespace paddock {

struct SampleRequest {
  Sampling sampling;
  double uniform;                     // in [0, 1): the only randomness
  int known_token;                    // scored in place of a sample, unless it is negative
  int top_logprobs;                   // negative for no log-probabilities at all
  const LogitRules* rules = nullptr;  // log-probabilities are taken before them
};

struct Sample {
  int token = -1;  // stays negative if the logits are not finite
  float logprob = 0;
  std::vector<std::pair<int, float>> top;  // likeliest first; ties go to the lower token
};

// One request for each row of the logits.
std::vector<Sample> sample(Runtime& runtime, const float* logits, size_t stride, int vocabulary,
                           const std::vector<SampleRequest>& requests);

}  // namespace paddock
