#include "tensor/buffer_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>

#include "support/error.h"

namespace fuseline {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;

/// Lies just before the data of every block.
struct Header {
  void* allocation;
  size_t bytes;
  char* fence = nullptr;  ///< The page after a fenced block, which is a mapping of its own.
};

constexpr char kPoison = -1;  // As a float of any width, a NaN.
std::atomic<bool> fencing = false;

Header& header_of(void* data) { return static_cast<Header*>(data)[-1]; }

void* allocate_fenced(size_t bytes) {
  const size_t page = getpagesize();
  const size_t rounded = (bytes + kAlignment - 1) / kAlignment * kAlignment;
  const size_t usable = (rounded + sizeof(Header) + page - 1) / page * page;
  auto* start = static_cast<char*>(
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  require<ExecutionError>(start != MAP_FAILED && mprotect(start + usable, page, PROT_NONE) == 0,
                          "out of memory: cannot allocate {} bytes", bytes);
  std::fill_n(start, usable, kPoison);
  char* data = start + usable - rounded;
  header_of(data) = {start, bytes, start + usable};
  return data;
}

void release(void* data) {
  if (!data) return;
  const auto [start, bytes, fence] = header_of(data);
  if (!fence) return std::free(start);
  // Alignment leaves a few bytes before the fence, where a stray store does not fault.
  if (std::any_of(static_cast<char*>(data) + bytes, fence, [](char c) { return c != kPoison; }))
    std::abort();
  munmap(start, fence - static_cast<char*>(start) + getpagesize());
}

void* allocate(size_t bytes) {
  if (fencing.load(std::memory_order_relaxed)) return allocate_fenced(bytes);
  // Large blocks are streamed through, where huge pages save most misses of the TLB.
  const bool huge = bytes >= kHugePage / 2;
  const size_t alignment = huge ? kHugePage : kAlignment;
  const size_t rounded = (bytes + alignment - 1) / alignment * alignment;
  auto* start = static_cast<char*>(std::malloc(rounded + alignment + sizeof(Header)));
  require<OutOfMemory>(start != nullptr, "out of memory: cannot allocate {} bytes", bytes);

  char* data = start + sizeof(Header);
  data += -reinterpret_cast<uintptr_t>(data) % alignment;
  if (huge) madvise(data, (bytes + kHugePage / 2) / kHugePage * kHugePage, MADV_HUGEPAGE);
  header_of(data) = {start, bytes};
  return data;
}

/// One of four sizes between two powers of two, so that a block also serves a size that grows.
size_t size_class(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 4, 1);
  return (bytes + step - 1) / step * step;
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
  void* previous = slot.data.exchange(data);
  if (previous) held_ -= header_of(previous).bytes;
  return previous;
}

void* BufferPool::take(size_t bytes) {
  if (bytes < smallest_) return allocate(bytes);
  for (Slot& slot : slots_) {
    if (!serves(slot.bytes.load(std::memory_order_relaxed), bytes)) continue;
    void* data = exchange(slot, nullptr);
    if (data && serves(header_of(data).bytes, bytes)) return data;
    release(data);
  }
  return allocate(size_class(bytes));
}

void BufferPool::give_back(void* data) {
  const size_t bytes = header_of(data).bytes;
  if (bytes < smallest_ || bytes > capacity_ || header_of(data).fence) {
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
