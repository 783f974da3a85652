// What math/ needs from SVE. Its sources are compiled once for each vector length, because tiles
// are arrays of registers, and a register of unknown size cannot be in an array.
#pragma once

#include <arm_sve.h>

#define PADDOCK_REG_BYTES (__ARM_FEATURE_SVE_BITS / 8)
#include "isa/registers.h"

#define PADDOCK_JOIN(name, bits) name##bits
#define PADDOCK_EXPAND_AND_JOIN(name, bits) PADDOCK_JOIN(name, bits)
#define PADDOCK_WITH_SVE_BITS(name) PADDOCK_EXPAND_AND_JOIN(name, __ARM_FEATURE_SVE_BITS)

namespace paddock {
namespace {

// 24 of the 32 registers hold sums.
constexpr int kAccumulators = 24 * PADDOCK_REG_BYTES / 64;
constexpr int kTileRows = 6;

inline svfloat32_t floats(Reg value) { return value; }
inline svuint32_t lanes(RegBits value) { return value; }
inline svint32_t signed_lanes(RegBits value) { return svreinterpret_s32(lanes(value)); }
inline svint8_t signed_bytes(RegBits value) { return svreinterpret_s8(lanes(value)); }
inline RegBits bits(svint32_t value) { return svreinterpret_u32(value); }

inline void settle(RegBits&) {}
inline void add_product(Reg& sum, Reg a, Reg b) {
  sum = svmla_x(svptrue_b32(), floats(sum), floats(a), floats(b));
}
inline Reg scale_and_shift(Reg x, Reg scale, Reg shift) {
  return svmad_x(svptrue_b32(), floats(x), floats(scale), floats(shift));
}
inline RegBits widen_u16(const uint16_t* from) { return svld1uh_u32(svptrue_b32(), from); }
inline RegInts widen_i8(const int8_t* from) { return svld1sb_s32(svptrue_b32(), from); }
inline RegBits dot_signed_bytes(RegBits sum, RegBits a, RegBits b) {
  return bits(svdot(signed_lanes(sum), signed_bytes(a), signed_bytes(b)));
}
#if PADDOCK_REG_BYTES == 64
inline RegBits load_twice(const void* half) {
  const svuint32_t low = svld1(svptrue_pat_b32(SV_VL8), static_cast<const uint32_t*>(half));
  return svsplice(svptrue_pat_b32(SV_VL8), low, low);
}
#endif
inline RegBits look_up(RegBits table, RegBits indices) {
  return svreinterpret_u32(svtbl(signed_bytes(table), svreinterpret_u8(lanes(indices))));
}
inline Reg widen_f16(const uint16_t* from) {
  return svcvt_f32_x(svptrue_b32(), svreinterpret_f16(lanes(widen_u16(from))));
}
inline void narrow_f16(uint16_t* to, Reg value) {
  svst1h(svptrue_b32(), to, svreinterpret_u32(svcvt_f16_x(svptrue_b32(), floats(value))));
}

}  // namespace
}  // namespace paddock
