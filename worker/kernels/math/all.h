// Gathers the arithmetic into the KernelSet of the instruction set that includes this file.
#pragma once

#include "math/attention/kernels.h"
#include "math/linear/float_linear.h"
#include "math/linear/fp8_linear.h"
#include "math/linear/quantized_linear.h"
#include "math/recurrent.h"
#include "math/rowwise.h"
#include "math/weights/quantizing.h"
#include "math/weights/repacking.h"
#include "math/weights/unpacking.h"

namespace paddock {
namespace {

template <class WideDot, class NarrowDot>
constexpr KernelSet kKernelSet = {
    .normalize = normalize,
    .rotate = rotate,
    .pointwise = pointwise,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .packing = {transpose_group, pack_values, quantize, widen},
    .reader = {read_scales, unpack},
    .linear = with_integers<WideDot, NarrowDot>(
        {{kLinear<Widened<Format::bf16>>, kLinear<Widened<Format::f16>>,
          kLinear<Widened<Format::f32>>, kLinear<Fp8Linear>}})};

}  // namespace
}  // namespace paddock
