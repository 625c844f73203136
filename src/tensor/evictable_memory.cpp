#include "tensor/evictable_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include "support/fork.h"
#include "tensor/pages.h"
#include "tensor/spill.h"

namespace fuseline {

EvictableMemory::EvictableMemory(size_t bytes) : start_(map_pages(bytes)), bytes_(bytes) {
  prefer_huge_pages(start_, bytes);
}

EvictableMemory::~EvictableMemory() { munmap(start_, bytes_); }

void EvictableMemory::pin() {
  if (is_pinned_.load(std::memory_order_acquire)) return;
  const ForkGuard guard;
  const std::lock_guard lock(mutex_);
  restore({start_, start_ + bytes_});
  backups_.clear();
  is_pinned_.store(true, std::memory_order_release);
}

void EvictableMemory::borrow(const char* source, Copy copy) {
  source_ = source;
  copy_ = std::move(copy);
}

void EvictableMemory::settle() {
  const ForkGuard guard;
  const std::lock_guard lock(mutex_);
  fill();
}

void EvictableMemory::spill() {
  const ForkGuard guard;
  const std::lock_guard lock(mutex_);
  if (is_pinned_ || is_spilled_) return;
  if (!source_) restore({start_, start_ + bytes_});
  is_spilled_ = spill_to_file(source_ ? source_ : start_, start_, bytes_);
  if (!is_spilled_) return;
  source_ = nullptr;
  backups_.clear();
}

/// Copies from the source all that has no packed copy.
void EvictableMemory::fill() {
  if (!source_) return;
  char* next = start_;
  const auto copy_up_to = [&](const char* end) {
    if (end > next) copy_(next, source_ + (next - start_), end - next);
  };
  for (const auto& [range, backup] : backups_) {
    if (!backup.is_evicted) continue;
    copy_up_to(range.first);
    next = std::max(next, range.second);
  }
  copy_up_to(start_ + bytes_);
  source_ = nullptr;
}

void EvictableMemory::restore(const Range& range) {
  fill();
  for (auto& [covered, backup] : backups_) {
    if (!backup.is_evicted || covered.first >= range.second || covered.second <= range.first)
      continue;
    prefer_huge_pages(start_, bytes_);
    backup.restore();
    backup.is_evicted = false;
  }
}

void EvictableMemory::evict() {
  if (is_spilled_ && !is_pinned_) madvise(start_, bytes_, MADV_DONTNEED);
  const size_t page = getpagesize();
  for (auto& [range, backup] : backups_) {
    if (std::exchange(backup.is_evicted, true)) continue;
    const size_t first = round_up(range.first - start_, page);
    const size_t end = (range.second - start_) / page * page;
    if (first >= end) continue;
    // The system would otherwise fill a huge page again around the few elements that are left.
    madvise(start_, bytes_, MADV_NOHUGEPAGE);
    madvise(start_ + first, end - first, MADV_DONTNEED);
  }
}

TensorLease::TensorLease(Tensor tensor, bool is_anywhere)
    : tensor_(std::move(tensor)), data_(tensor_.address()) {
  EvictableMemory* memory = tensor_.evictable();
  if (!memory) return;
  const ForkGuard guard;
  const std::lock_guard lock(memory->mutex_);
  if (is_anywhere && memory->source_) {
    data_ = memory->source_ + (static_cast<const char*>(data_) - memory->start_);
  } else {
    memory->restore(range());
  }
  ++memory->leases_;
}

TensorLease::~TensorLease() {
  EvictableMemory* memory = tensor_.evictable();
  if (!memory) return;
  const ForkGuard guard;
  const std::lock_guard lock(memory->mutex_);
  if (--memory->leases_ == 0) memory->evict();
}

void TensorLease::allow_eviction(std::function<void()> restore) const {
  EvictableMemory* memory = tensor_.evictable();
  if (!memory) return;
  const ForkGuard guard;
  const std::lock_guard lock(memory->mutex_);
  if (!memory->is_pinned_ && !memory->is_spilled_) memory->backups_[range()] = {std::move(restore)};
}

EvictableMemory::Range TensorLease::range() const {
  const Tensor elements = tensor_.extent();
  auto* first = static_cast<char*>(elements.address());
  return {first, first + elements.sizes()[0] * size_of(elements.dtype())};
}

}  // namespace fuseline
