// Plain SVE. It gives the same bits as NEON, at any vector length.
#include "isa/arm/sve_registers.h"

namespace paddock {
namespace {

// SVE spreads a word as it loads it. Its indexed form can name only eight registers, and GCC
// copies.
inline const int8_t* load_sixteen(const int8_t* from) { return from; }
template <int kLane>
inline RegBits dot_lane(RegBits sum, RegBits weights, const int8_t* inputs) {
  int32_t four;
  __builtin_memcpy(&four, inputs + 4 * kLane, sizeof four);
  return bits(svdot(signed_lanes(sum), signed_bytes(weights), svreinterpret_s8(svdup_s32(four))));
}

}  // namespace
}  // namespace paddock

#include "isa/arm/lane_dot.h"
#include "math/all.h"

namespace paddock {

constinit const KernelSet PADDOCK_WITH_SVE_BITS(kSve) =
    with_attention<ByteLevels<dot_signed_bytes, true>>(kKernelSet<LaneDot<true>, LaneDot<false>>);

}  // namespace paddock
