// Ctrl-C for calls that loop without the GIL.

#include "support/interrupt.h"

#include <unistd.h>

#include <ctime>

#include "bindings.h"

namespace fuseline::python {
namespace {

/// Only the main thread runs signal handlers. It asks for them this often.
constexpr int64_t kNanosecondsBetween = 50'000'000;

int run_signal_handlers() {
  thread_local int64_t next = 0;
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  if (now < next) return 0;
  next = now + kNanosecondsBetween;
  if (gettid() != getpid()) return 0;
  const nb::gil_scoped_acquire acquire;
  return PyErr_CheckSignals();
}

}  // namespace

void bind_interrupts() {
  interrupt_check = run_signal_handlers;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Interrupted&) {
      // What the handler raised is still set.
      if (!PyErr_Occurred()) PyErr_SetNone(PyExc_KeyboardInterrupt);
    }
  });
}

}  // namespace fuseline::python
