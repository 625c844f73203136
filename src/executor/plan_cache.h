#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>

#include "executor/executable.h"

namespace fuseline {

/// The plans of one program. Calls search it without a lock, while at most one thread adds to it.
/// When it is full, the plan that was used longest ago goes, unless a call is still using it.
class PlanCache {
 private:
  struct Slot {
    /// The leases on it; far below zero while it is empty or being filled.
    std::atomic<int64_t> users = kClosed;
    std::atomic<int64_t> used_at = 0;
    std::unique_ptr<const Executable> executable;
  };

 public:
  static constexpr int kCapacity = 64;

  /// Keeps a plan alive. It is empty if there was none.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&& other) noexcept : slot_(std::exchange(other.slot_, nullptr)) {}
    Lease& operator=(Lease other) noexcept {
      std::swap(slot_, other.slot_);
      return *this;
    }
    ~Lease() {
      if (slot_) slot_->users.fetch_sub(1, std::memory_order_release);
    }

    explicit operator bool() const { return slot_ != nullptr; }
    const Executable& operator*() const { return *slot_->executable; }
    const Executable* operator->() const { return slot_->executable.get(); }

   private:
    friend PlanCache;
    explicit Lease(Slot& slot);

    Slot* slot_ = nullptr;
  };

  /// A plan that matches `arguments`, for which it fills `binding`.
  Lease find(const std::vector<Datum>& arguments, Binding& binding);

  /// The plan that was found or added last.
  Lease last() { return Lease(slots_[last_.load(std::memory_order_relaxed)]); }

  Lease add(std::unique_ptr<const Executable> executable);

  /// Calls `visit` on each plan.
  void for_each(const std::function<void(const Executable&)>& visit);

 private:
  static constexpr int64_t kClosed = INT64_MIN / 2;

  void mark_used(int index);
  int evict();

  std::array<Slot, kCapacity> slots_;
  std::atomic<int> count_ = 0;
  std::atomic<int> last_ = 0;
  std::atomic<int64_t> clock_ = 0;
};

}  // namespace fuseline
