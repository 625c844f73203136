#pragma once

// Python's global lock, for work that may meet Ctrl-C, a `fork` or the end of the interpreter.

#include "bindings.h"
#include "support/fork.h"

namespace fuseline::python {

/// Releases the lock while it lives.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

/// Holds the lock while it lives, on any thread.
class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil();

 private:
  ForkGuard::Pause pause_;
  bool was_working_;
  PyGILState_STATE state_{};
};

/// Python ends a daemon thread that wants the lock back during its exit, by unwinding it. That is
/// not safe through C++, so such a thread sleeps here until the process ends.
[[noreturn]] void sleep_until_exit();

}  // namespace fuseline::python
