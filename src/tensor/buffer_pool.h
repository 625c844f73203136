#pragma once

#include <array>
#include <atomic>
#include <cstddef>

#include "support/error.h"

namespace fuseline {

/// It says nothing of the program that was being compiled or run.
class OutOfMemory : public ExecutionError {
 public:
  using ExecutionError::ExecutionError;
};

/// Hands out memory aligned to a cache line, and keeps freed blocks for the next request of about
/// their size, since a fresh large block costs a page fault per page. It takes no locks, so a
/// `fork` cannot leave it stuck.
class BufferPool {
 public:
  /// Keeps blocks of at least `smallest` bytes, up to `capacity` bytes in all.
  constexpr BufferPool(size_t smallest, size_t capacity)
      : smallest_(smallest), capacity_(capacity) {}
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  /// The pool that tensors come from. It outlives them all.
  static BufferPool& for_tensors();

  /// For finding faults: from now on each new block of the process is filled with NaN, ends at a
  /// page that cannot be touched, and is not kept. An access past its end ends the process.
  static void fence_new_blocks();

  /// Throws `OutOfMemory` when memory has run out.
  void* take(size_t bytes);
  void give_back(void* data);

 private:
  struct Slot {
    std::atomic<void*> data = nullptr;
    std::atomic<size_t> bytes = 0;  ///< A hint: only the block's own header is certain.
  };

  void* exchange(Slot& slot, void* data);

  size_t smallest_;
  size_t capacity_;
  std::atomic<size_t> held_ = 0;
  std::atomic<size_t> next_victim_ = 0;
  std::array<Slot, 32> slots_;
};

}  // namespace fuseline
