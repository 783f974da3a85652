// For any CPU: 128-bit vectors, as the compiler provides them.
#include "number_formats.h"

namespace paddock {
namespace {

using Reg = float __attribute__((vector_size(16)));
using RegBits = uint32_t __attribute__((vector_size(16)));

// A vector takes four registers, and baseline x86 has sixteen.
constexpr int kAccumulators = 3;
constexpr int kTileRows = 3;
constexpr int kPanelGroup = 2;

inline Reg multiply_add(Reg a, Reg b, Reg sum) { return a * b + sum; }

// from_f16, on four lanes at once.
inline Reg widen_f16(const uint16_t* from) {
  using RegInts = int32_t __attribute__((vector_size(16)));
  const RegBits halves = {from[0], from[1], from[2], from[3]};
  const RegInts size = (RegInts)(halves & 0x7FFF);
  const RegInts small = (RegInts)(__builtin_convertvector(size, Reg) * 0x1p-24f);
  const RegInts normal = (size << 13) + ((127 - 15) << 23);
  const RegInts wide = size < 0x400 ? small : size < 0x7C00 ? normal : normal | 0x7F800000;
  return (Reg)((RegBits)wide | (halves & 0x8000) << 16);
}

inline void narrow_f16(uint16_t* to, Reg value) {
  for (int i = 0; i < 4; ++i) to[i] = to_f16(value[i]);
}

}  // namespace
}  // namespace paddock

#include "math/all.h"

constinit const paddock::KernelSet paddock::kPortableKernels = make_kernel_set("portable");
