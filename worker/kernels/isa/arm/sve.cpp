// Plain SVE. It gives the same bits as NEON, at any vector length.
#include "isa/arm/sve_registers.h"
#include "math/all.h"

namespace paddock {
namespace {

inline RegBits dot_bytes(RegBits sum, RegBits weights, RegBits inputs) {
  return bits(svdot(signed_lanes(sum), signed_bytes(weights), signed_bytes(inputs)));
}

template <Format kFormat>
using Dot = ByteDot<kFormat, dot_bytes, true>;

}  // namespace

constinit const KernelSet PADDOCK_WITH_SVE_BITS(kSve) = kKernelSet<Dot<Format::int8>, Dot>;

}  // namespace paddock
