#include "tensor/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace fuseline {

char* map_pages(size_t bytes, size_t before) {
  const size_t length = round_up(bytes, getpagesize());
  const size_t padded = before + length + kHugePage;
  auto* mapping = static_cast<char*>(
      mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  require<OutOfMemory>(mapping != MAP_FAILED, "out of memory: cannot allocate {} bytes", bytes);

  const size_t skipped = -reinterpret_cast<uintptr_t>(mapping + before) % kHugePage;
  char* start = mapping + skipped + before;
  if (skipped > 0) munmap(mapping, skipped);
  munmap(start + length, kHugePage - skipped);
  return start;
}

void prefer_huge_pages(void* start, size_t bytes) {
  if (bytes >= kHugePage) madvise(start, bytes, MADV_HUGEPAGE);
}

}  // namespace fuseline
