#pragma once

// Lets a host end a call or a compilation early, as Python and the command do on Ctrl-C.

#include <atomic>
#include <exception>

namespace fuseline {

/// Ends a call because its host asked for that. It is no `Error`, so nothing takes it for a fault.
class Interrupted : public std::exception {
 public:
  const char* what() const noexcept override { return "the call was interrupted"; }
};

/// Is asked between kernels, passes and the iterations of a loop, so it must be quick. It returns 0
/// for the work to go on.
using InterruptCheck = int (*)();
inline std::atomic<InterruptCheck> interrupt_check = nullptr;

/// The temporary files and folders that exist. A signal handler must not end the process while
/// there are any, but interrupt it, so that their destructors remove them.
inline std::atomic<int> temporary_files = 0;

/// Counts among `temporary_files` while it lives.
struct TemporaryMark {
  TemporaryMark() { ++temporary_files; }
  TemporaryMark(const TemporaryMark&) = delete;
  TemporaryMark& operator=(const TemporaryMark&) = delete;
  ~TemporaryMark() { --temporary_files; }
};

inline void throw_if_interrupted() {
  const InterruptCheck check = interrupt_check.load(std::memory_order_relaxed);
  if (check && check() != 0) throw Interrupted();
}

}  // namespace fuseline
