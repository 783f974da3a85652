// Gathers the arithmetic into the KernelSet of the instruction set that includes this file.
#pragma once

#include "math/attention.h"
#include "math/float_linear.h"
#include "math/quantized_linear.h"
#include "math/rowwise.h"

namespace paddock {
namespace {

template <class Int8Dot, class Int4Dot>
constexpr KernelSet kKernelSet = {
    .rms_norm = rms_norm,
    .rotate = rotate,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .attention = {kAttention<Format::bf16>, kAttention<Format::f16>, kAttention<Format::f32>,
                  kAttention<Format::int8>},
    .linear = {kLinear<Widened<Format::bf16>>, kLinear<Widened<Format::f16>>,
               kLinear<Widened<Format::f32>>, kLinear<Quantized<Int8Dot>>,
               kLinear<Quantized<Int4Dot>>}};

}  // namespace
}  // namespace paddock
