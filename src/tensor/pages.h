#pragma once

// Memory that comes straight from the system.

#include <cstddef>

#include "fuseline/support/error.h"

namespace fuseline {

/// It says nothing of the program that was being compiled or run.
class OutOfMemory : public ExecutionError {
 public:
  using ExecutionError::ExecutionError;
};

constexpr size_t kHugePage = size_t{2} << 20;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/// Maps `bytes` of zeros at the start of a huge page, and `before` more in whole pages in front of
/// them. They are released by `munmap`. Throws `OutOfMemory`.
char* map_pages(size_t bytes, size_t before = 0);

/// Large blocks are streamed through, where huge pages save most misses of the TLB. The system uses
/// only those that lie wholly within the range.
void prefer_huge_pages(void* start, size_t bytes);

}  // namespace fuseline
