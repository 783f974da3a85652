// AVX-512 without its bf16 instructions. It gives the same bits as AVX2.
#include "isa/avx512_registers.h"
#include "math/all.h"

constinit const paddock::KernelSet paddock::kAvx512Kernels = make_kernel_set("avx512");
