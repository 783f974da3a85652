// Memory for weights, the KV cache and activations.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace paddock {

// Hands out zeroed, cache-aligned memory that lives as long as the arena. It is anonymous, so it
// follows the worker's memory policy, and it asks for huge pages. A page costs nothing until it is
// touched.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  template <class T>
  T* allocate(size_t count) {
    return reinterpret_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

 private:
  std::byte* allocate_bytes(size_t bytes);

  std::vector<std::span<std::byte>> slabs_;
  std::span<std::byte> unused_;
};

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace paddock
