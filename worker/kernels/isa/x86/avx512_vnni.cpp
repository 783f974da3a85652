// AVX-512 with its byte dot product.
#include "isa/x86/avx512_registers.h"
#include "math/attention/kernels.h"
#include "math/latent/latent_attention.h"
#include "math/linear/quantized_linear.h"

namespace paddock {
namespace {

inline RegBits dot_bytes(RegBits sum, RegBits weights, RegBits inputs) {
  return (RegBits)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
}
inline RegBits dot_words(RegBits sum, RegBits a, RegBits b) {
  return (RegBits)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

}  // namespace

constinit const Upgrade kAvx512Vnni = with_attention<ByteLevels<dot_bytes>>(
    Upgrade{.linear = with_integers<ByteDot<dot_bytes>, ByteDot<dot_bytes>>(),
            .latent_levels = kLatent<PairTerms<dot_words>>});

}  // namespace paddock
