// Arm NEON with the dot product extension, as on Graviton 2 and Ampere Altra.
#include <arm_neon.h>

#define PADDOCK_REG_BYTES 16
#include "isa/registers.h"

namespace paddock {
namespace {

// A vector takes four of the 32 registers.
constexpr int kAccumulators = 6;
constexpr int kTileRows = 6;

inline void settle(RegBits& value) { asm volatile("" : "+w"(value)); }
inline void add_product(Reg& sum, Reg a, Reg b) { sum = vfmaq_f32(sum, a, b); }
inline Reg scale_and_shift(Reg x, Reg scale, Reg shift) { return vfmaq_f32(shift, x, scale); }
inline RegBits widen_u16(const uint16_t* from) { return vmovl_u16(vld1_u16(from)); }
inline Reg widen_f16(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
inline void narrow_f16(uint16_t* to, Reg value) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(value)));
}
inline RegInts widen_i8(const int8_t* from) {
  uint32_t four;
  __builtin_memcpy(&four, from, sizeof four);
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}
inline RegBits look_up(RegBits table, RegBits indices) {
  return (RegBits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}
inline RegBits dot_signed_bytes(RegBits sum, RegBits a, RegBits b) {
  return (RegBits)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}
inline RegBits load_sixteen(const int8_t* from) { return (RegBits)vld1q_s8(from); }
template <int kLane>
inline RegBits dot_lane(RegBits sum, RegBits weights, RegBits inputs) {
  return (RegBits)vdotq_laneq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs, kLane);
}

}  // namespace
}  // namespace paddock

#include "isa/arm/lane_dot.h"
#include "math/all.h"

namespace paddock {

constinit const KernelSet kNeon =
    with_attention<ByteLevels<dot_signed_bytes, true>>(kKernelSet<LaneDot<true>, LaneDot<false>>);

}  // namespace paddock
