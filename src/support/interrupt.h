#pragma once

// Lets a host end a call that loops for long, as Python does on Ctrl-C.

#include <atomic>
#include <exception>

namespace fuseline {

/// Ends a call because its host asked for that. It is no `Error`, so nothing takes it for a fault.
class Interrupted : public std::exception {
 public:
  const char* what() const noexcept override { return "the call was interrupted"; }
};

/// Is asked in each trip of a loop, so it must be quick. It returns 0 for the call to go on.
using InterruptCheck = int (*)();
inline std::atomic<InterruptCheck> interrupt_check = nullptr;

inline void throw_if_interrupted() {
  const InterruptCheck check = interrupt_check.load(std::memory_order_relaxed);
  if (check && check() != 0) throw Interrupted();
}

}  // namespace fuseline
