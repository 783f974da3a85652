// AVX-512 without VNNI or bf16. It gives the same bits as AVX2.
#include "isa/x86/avx512_registers.h"
#include "math/all.h"

namespace paddock {
namespace {

inline RegBits multiply_words(RegBits a, RegBits b) {
  return (RegBits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
inline RegBits multiply_bytes(RegBits weights, RegBits inputs) {
  return (RegBits)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
}
using Dot = ShortDot<multiply_bytes, multiply_words>;

}  // namespace

constinit const KernelSet kAvx512 =
    with_attention<WordLevels<multiply_words>, NibbleLevels<multiply_bytes, multiply_words>>(
        kKernelSet<Dot, Dot, PairTerms<add_pairs<multiply_words>>>);

}  // namespace paddock
