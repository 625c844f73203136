#include "executor/plan_cache.h"

#include <algorithm>
#include <thread>

namespace fuseline {

PlanCache::Lease::Lease(Slot& slot) {
  if (slot.users.fetch_add(1, std::memory_order_acquire) >= 0) {
    slot_ = &slot;
  } else {
    slot.users.fetch_sub(1, std::memory_order_relaxed);
  }
}

PlanCache::Lease PlanCache::find(const std::vector<Datum>& arguments, Binding& binding) {
  const int recent = last_.load(std::memory_order_relaxed);
  if (Lease lease(slots_[recent]); lease && lease->signature().match(arguments, binding))
    return lease;
  for (int index = 0; index < count_.load(std::memory_order_acquire); ++index) {
    if (index == recent) continue;
    if (Lease lease(slots_[index]); lease && lease->signature().match(arguments, binding)) {
      mark_used(index);
      return lease;
    }
  }
  return {};
}

void PlanCache::mark_used(int index) {
  slots_[index].used_at.store(++clock_, std::memory_order_relaxed);
  last_.store(index, std::memory_order_relaxed);
}

int PlanCache::evict() {
  for (;; std::this_thread::yield()) {
    const auto oldest = std::ranges::min_element(slots_, std::less(), [](const Slot& slot) {
      return slot.users == 0 ? slot.used_at.load() : INT64_MAX;
    });
    int64_t idle = 0;
    if (oldest->users.compare_exchange_strong(idle, kClosed))
      return static_cast<int>(oldest - slots_.begin());
  }
}

PlanCache::Lease PlanCache::add(std::unique_ptr<const Executable> executable) {
  const int count = count_;
  const int index = count < kCapacity ? count : evict();
  Slot& slot = slots_[index];
  slot.executable = std::move(executable);
  slot.users -= kClosed;
  count_ = std::max(count, index + 1);
  mark_used(index);
  return Lease(slot);
}

void PlanCache::for_each(const std::function<void(const Executable&)>& visit) {
  for (Slot& slot : slots_) {
    if (const Lease lease(slot); lease) visit(*lease);
  }
}

}  // namespace fuseline
