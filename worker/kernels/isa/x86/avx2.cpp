#include "isa/x86/avx2_registers.h"
#include "math/all.h"

namespace paddock {
namespace {

inline RegBits multiply_words(RegBits a, RegBits b) {
  return (RegBits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
inline RegBits multiply_bytes(RegBits weights, RegBits inputs) {
  return (RegBits)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
}
using Dot = ShortDot<multiply_bytes, multiply_words>;

}  // namespace

constinit const KernelSet kAvx2 =
    with_attention<WordLevels<multiply_words>, NibbleLevels<multiply_bytes, multiply_words>>(
        kKernelSet<Dot, Dot, PairTerms<add_pairs<multiply_words>>>);

}  // namespace paddock
