#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "tensor/pages.h"

namespace fuseline {

/// Hands out memory aligned to a cache line, and keeps freed blocks for the next request of about
/// their size, since a fresh large block costs a page fault per page. It takes no locks, so a
/// `fork` cannot leave it stuck.
class BufferPool {
 public:
  /// Keeps blocks of at least `smallest` bytes, up to `capacity` bytes in all.
  constexpr BufferPool(size_t smallest, size_t capacity)
      : smallest_(smallest), capacity_(capacity) {}

  /// Keeps blocks of any size, but only while they are asked for again and again.
  constexpr BufferPool() = default;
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
    std::atomic<uint64_t> filled_at = 0;
  };

  static constexpr size_t kUnbounded = SIZE_MAX / 2;

  void* exchange(Slot& slot, void* data);
  bool is_worth_keeping(size_t bytes);
  void release_idle_blocks();

  size_t smallest_ = 0;
  size_t capacity_ = kUnbounded;
  std::atomic<uint64_t> clock_ = 0;  ///< Roughly, the blocks that have come back.
  std::atomic<size_t> last_very_large_ = 0;
  std::atomic<size_t> held_ = 0;
  std::atomic<size_t> next_victim_ = 0;
  std::array<Slot, 32> slots_;
};

}  // namespace fuseline
