// One register's worth of each type, for the width that the includer sets in PADDOCK_REG_BYTES.
#pragma once

#include <cstdint>

namespace paddock {
namespace {

using Reg = float __attribute__((vector_size(PADDOCK_REG_BYTES)));
using RegBits = uint32_t __attribute__((vector_size(PADDOCK_REG_BYTES)));
using RegInts = int32_t __attribute__((vector_size(PADDOCK_REG_BYTES)));
using RegWords = uint16_t __attribute__((vector_size(PADDOCK_REG_BYTES)));

}  // namespace
}  // namespace paddock
