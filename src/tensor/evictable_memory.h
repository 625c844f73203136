#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

#include "fuseline/tensor/tensor.h"

namespace fuseline {

/// The memory of a large weight. Kernels read most weights from a packed copy, so the original is
/// given back to the system and unpacked again if it is ever needed. Nobody has to know of this:
/// `Tensor::data` brings the elements back for good, and a `TensorLease` for a while.
class EvictableMemory {
 public:
  static constexpr int64_t kLeastBytes = 64 << 10;

  /// Throws `OutOfMemory` when memory has run out.
  explicit EvictableMemory(size_t bytes);
  EvictableMemory(const EvictableMemory&) = delete;
  EvictableMemory& operator=(const EvictableMemory&) = delete;
  ~EvictableMemory();

  char* start() const { return start_; }

  /// Restores all, and evicts nothing from now on.
  void pin();

  /// Lets `source` stand for the elements until `settle` is called, so that what is packed before
  /// then is never copied. The caller keeps `source` alive and unchanged for that long.
  using Copy = std::function<void(char* to, const char* from, int64_t bytes)>;
  void borrow(const char* source, Copy copy);
  void settle();

  /// For a weight that kernels read only in a form from which it cannot be restored. It moves to a
  /// file, unless it is pinned or no file can be had.
  void spill();

 private:
  friend class TensorLease;

  /// From its first byte to the one after its last.
  using Range = std::pair<char*, char*>;

  struct Backup {
    std::function<void()> restore;
    bool is_evicted = false;
  };

  void fill();
  void restore(const Range& range);
  void evict();

  char* start_;
  size_t bytes_;
  std::atomic<bool> is_pinned_ = false;

  std::mutex mutex_;
  std::map<Range, Backup> backups_;
  int leases_ = 0;
  bool is_spilled_ = false;
  const char* source_ = nullptr;  ///< While it is set, the memory itself holds nothing.
  Copy copy_;
};

/// Keeps the elements of any tensor readable while it lives, without pinning them.
class TensorLease {
 public:
  /// With `is_anywhere`, the caller reads only through `data`, which may lie elsewhere.
  explicit TensorLease(Tensor tensor, bool is_anywhere = false);
  TensorLease(const TensorLease&) = delete;
  TensorLease& operator=(const TensorLease&) = delete;
  ~TensorLease();

  const void* data() const { return data_; }

  /// Lets the tensor be evicted after the last lease, since `restore` can write all of its span
  /// again. That function must not hold the tensor.
  void allow_eviction(std::function<void()> restore) const;

 private:
  EvictableMemory::Range range() const;

  Tensor tensor_;
  const void* data_;
};

}  // namespace fuseline
