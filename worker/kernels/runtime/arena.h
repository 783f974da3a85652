// Memory for weights, the KV cache and activations.
#pragma once

#include <memory>

#include "runtime/numa.h"

namespace paddock {

// Hands out zeroed, cache-aligned memory that lives as long as the arena. It is anonymous, and it
// asks for huge pages. A page costs nothing until it is touched, and then goes where the placer
// says, or else by the policy of the thread that touches it.
class Arena {
 public:
  explicit Arena(Placer placer = Placer()) : placer_(std::move(placer)) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  template <class T>
  T* allocate(size_t count) {
    return reinterpret_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

  // All reads as zeros again, and costs nothing. Its places stay.
  void release();

  size_t allocated() const { return allocated_; }

 private:
  std::byte* allocate_bytes(size_t bytes);

  std::vector<std::span<std::byte>> regions_;
  std::span<std::byte> unused_;
  size_t allocated_ = 0;
  Placer placer_;
  std::byte* placed_ = nullptr;  // up to here, in the newest region
};

// Grows, and is not initialised, so that a thread touches only what it uses.
template <class T>
class Scratch {
 public:
  T* take(size_t count) {
    if (count > count_) lines_.reset(new Line[((count_ = count) * sizeof(T) + 63) / 64]);
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t count_ = 0;
};

}  // namespace paddock
