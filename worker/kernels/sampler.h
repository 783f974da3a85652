// Turns rows of logits into tokens and log-probabilities.
#pragma once

#include <utility>

#include "runtime.h"

namespace paddock {

struct SampleRequest {
  float temperature;  // 0 is greedy
  int top_k;          // 0 is off
  double top_p;
  double uniform;    // in [0, 1): the only randomness
  int known_token;   // scored in place of a sample, unless it is negative
  int top_logprobs;  // negative for no log-probabilities at all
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
