// Reads numbers from a file's bytes, which have no alignment.
#pragma once

#include <cstddef>
#include <cstring>

#include "number_formats.h"

namespace paddock {

using Bytes = const std::byte*;

constexpr uint32_t kLowNibbles = 0x0F0F0F0F, kEachByte = 0x01010101;

template <class T>
T read(Bytes at, size_t index = 0) {
  T value;
  std::memcpy(&value, at + sizeof(T) * index, sizeof(T));
  return value;
}

inline float read_f16(Bytes at, size_t index = 0) { return from_f16(read<uint16_t>(at, index)); }

}  // namespace paddock
