#include "tensor/buffer_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>

#include "fuseline/support/error.h"

namespace fuseline {
namespace {

constexpr size_t kAlignment = 64;

/// Rounding a block up to whole huge pages makes it faster, and wastes the rest of the last. The
/// blocks of a process may waste this much together.
constexpr size_t kMostWaste = size_t{16} << 20;
std::atomic<size_t> waste = 0;

// A pool without a capacity lets go of a block that this many others have come back after. It does
// not keep a very large one unless one of half its size or more has come before.
constexpr uint64_t kPatience = 64;
constexpr size_t kVeryLarge = size_t{128} << 20;

/// Lies just before the data of every block.
struct Header {
  void* allocation;
  size_t bytes;
  char* end = nullptr;  ///< Of a block that is a mapping of its own.
  size_t wasted = 0;
  bool is_fenced = false;  ///< The mapping's last page cannot be touched.
};

constexpr char kPoison = -1;  // As a float of any width, a NaN.
std::atomic<bool> fencing = false;

Header& header_of(void* data) { return static_cast<Header*>(data)[-1]; }

void* allocate_fenced(size_t bytes) {
  const size_t page = getpagesize();
  const size_t rounded = round_up(bytes, kAlignment);
  const size_t usable = round_up(rounded + sizeof(Header), page);
  auto* start = static_cast<char*>(
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  require<ExecutionError>(start != MAP_FAILED && mprotect(start + usable, page, PROT_NONE) == 0,
                          "out of memory: cannot allocate {} bytes", bytes);
  std::fill_n(start, usable, kPoison);
  char* data = start + usable - rounded;
  header_of(data) = {start, bytes, start + usable + page, 0, true};
  return data;
}

void release(void* data) {
  if (!data) return;
  const auto [start, bytes, end, wasted, is_fenced] = header_of(data);
  if (!end) return std::free(start);
  // Alignment leaves a few bytes before the fence, where a stray store does not fault.
  if (is_fenced && std::any_of(static_cast<char*>(data) + bytes, end - getpagesize(),
                               [](char c) { return c != kPoison; }))
    std::abort();
  waste -= wasted;
  munmap(start, end - static_cast<char*>(start));
}

/// Has room for `bytes`, of which the first `needed` will be used.
void* allocate_large(size_t bytes, size_t needed) {
  size_t huge = round_up(needed, kHugePage);
  if (huge - needed > kHugePage / 2 || waste + (huge - needed) > kMostWaste)
    huge = needed / kHugePage * kHugePage;
  const size_t page = getpagesize();
  const size_t length = std::max(bytes, huge);
  char* data = map_pages(length, page);
  prefer_huge_pages(data, huge);
  if (length > huge) madvise(data + huge, length - huge, MADV_NOHUGEPAGE);

  const size_t wasted = std::max(huge, needed) - needed;
  waste += wasted;
  header_of(data) = {data - page, bytes, data + length, wasted};
  return data;
}

void* allocate(size_t bytes, size_t needed) {
  if (fencing.load(std::memory_order_relaxed)) return allocate_fenced(bytes);
  if (needed >= kHugePage / 2) return allocate_large(bytes, needed);
  auto* start =
      static_cast<char*>(std::malloc(round_up(bytes, kAlignment) + kAlignment + sizeof(Header)));
  require<OutOfMemory>(start != nullptr, "out of memory: cannot allocate {} bytes", bytes);
  char* data = start + sizeof(Header);
  data += -reinterpret_cast<uintptr_t>(data) % kAlignment;
  header_of(data) = {start, bytes};
  return data;
}

/// One of four sizes between two powers of two, so that a block also serves a size that grows.
size_t size_class(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 4, 1);
  return round_up(bytes, step);
}

bool serves(size_t block, size_t request) { return block >= request && block / 2 <= request; }

}  // namespace

BufferPool::~BufferPool() {
  for (Slot& slot : slots_) release(slot.data);
}

BufferPool& BufferPool::for_tensors() {
  static auto* pool = new BufferPool(size_t{32} << 10, size_t{256} << 20);
  return *pool;
}

void BufferPool::fence_new_blocks() { fencing = true; }

void* BufferPool::exchange(Slot& slot, void* data) {
  const size_t bytes = data ? header_of(data).bytes : 0;
  held_ += bytes;
  slot.bytes.store(bytes, std::memory_order_relaxed);
  slot.filled_at.store(clock_.load(std::memory_order_relaxed), std::memory_order_relaxed);
  void* previous = slot.data.exchange(data);
  if (previous) held_ -= header_of(previous).bytes;
  return previous;
}

void* BufferPool::take(size_t bytes) {
  if (bytes < smallest_) return allocate(bytes, bytes);
  for (Slot& slot : slots_) {
    if (!serves(slot.bytes.load(std::memory_order_relaxed), bytes)) continue;
    void* data = exchange(slot, nullptr);
    if (data && serves(header_of(data).bytes, bytes)) return data;
    release(data);
  }
  return allocate(size_class(bytes), bytes);
}

bool BufferPool::is_worth_keeping(size_t bytes) {
  if (capacity_ != kUnbounded) return bytes >= smallest_ && bytes <= capacity_;
  return bytes < kVeryLarge || last_very_large_.exchange(bytes) >= bytes / 2;
}

void BufferPool::release_idle_blocks() {
  const uint64_t now = clock_.load(std::memory_order_relaxed) + 1;
  clock_.store(now, std::memory_order_relaxed);
  if (now % kPatience != 0) return;
  for (Slot& slot : slots_) {
    if (slot.data.load(std::memory_order_relaxed) && slot.filled_at + kPatience < now)
      release(exchange(slot, nullptr));
  }
}

void BufferPool::give_back(void* data) {
  if (capacity_ == kUnbounded) release_idle_blocks();
  const size_t bytes = header_of(data).bytes;
  if (!is_worth_keeping(bytes) || header_of(data).is_fenced) {
    release(data);
    return;
  }
  // Blocks of sizes that are no longer asked for make way in turn.
  for (size_t turn = 0; turn < slots_.size(); ++turn) {
    for (Slot& slot : slots_) {
      if (slot.data.load(std::memory_order_relaxed) || held_ + bytes > capacity_) continue;
      release(exchange(slot, data));
      return;
    }
    release(exchange(slots_[next_victim_++ % slots_.size()], nullptr));
  }
  release(data);
}

}  // namespace fuseline
