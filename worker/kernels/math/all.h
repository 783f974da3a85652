// Gathers the arithmetic into the KernelSet of the instruction set that includes this file.
#pragma once

#include "math/attention/kernels.h"
#include "math/latent/latent_attention.h"
#include "math/linear/float_linear.h"
#include "math/linear/fp8_linear.h"
#include "math/linear/low_rank.h"
#include "math/linear/quantized_linear.h"
#include "math/recurrent.h"
#include "math/rowwise.h"
#include "math/weights/quantizing.h"
#include "math/weights/repacking.h"
#include "math/weights/unpacking.h"

namespace paddock {
namespace {

template <class WideDot, class NarrowDot, class LatentTerms = FloatTerms>
constexpr KernelSet kKernelSet = {
    .normalize = normalize,
    .rotate = rotate,
    .pointwise = pointwise,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .state_space = state_space,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .latent = {store_entry, load_entry, kLatent<FloatTerms>, kLatent<LatentTerms>},
    .packing = {transpose_group, pack_values, quantize, widen},
    .f16_adapters = kLowRank<uint16_t>,
    .f32_adapters = kLowRank<float>,
    .reader = {read_scales, unpack},
    .linear = with_integers<WideDot, NarrowDot>(
        {{kLinear<Widened<Format::bf16>>, kLinear<Widened<Format::f16>>,
          kLinear<Widened<Format::f32>>, kLinear<Fp8Linear>}})};

}  // namespace
}  // namespace paddock
