// Gathers the arithmetic into the KernelSet of the instruction set that includes this file.
#pragma once

#include "math/attention/attention.h"
#include "math/linear/float_linear.h"
#include "math/linear/quantized_linear.h"
#include "math/recurrent.h"
#include "math/rowwise.h"
#include "math/weights/packing.h"
#include "math/weights/unpacking.h"

namespace paddock {
namespace {

template <class Int8Dot, template <Format> class Dot4, template <class> class Product = Quantized>
constexpr KernelSet kKernelSet = {
    .normalize = normalize,
    .rotate = rotate,
    .pointwise = pointwise,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .transpose_group = transpose_group,
    .quantize_group = quantize_group,
    .decode_levels = decode_levels,
    .pack_levels = pack_levels,
    .widen_levels = widen_levels,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .attention = kAttentionKernels,
    .linear = {kLinear<Widened<Format::bf16>>, kLinear<Widened<Format::f16>>,
               kLinear<Widened<Format::f32>>, kLinear<Product<Int8Dot>>,
               kLinear<Product<Dot4<Format::int4>>>, kLinear<Product<Dot4<Format::offset4>>>,
               kLinear<Product<Dot4<Format::fp4>>>}};

}  // namespace
}  // namespace paddock
