#include "gil.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <ctime>
#include <thread>

#include "support/interrupt.h"

namespace fuseline::python {
namespace {

/// Only the main thread runs signal handlers. It asks for them this often, since it may have to
/// wait 5 ms for the lock.
constexpr int64_t kNanosecondsBetweenPolls = 200'000'000;

/// A kernel cannot be interrupted, but uses nothing that the exit destroys.
constexpr std::chrono::seconds kLongestWaitAtExit{5};

/// The threads that are in Fuseline's code without the lock.
constinit std::atomic<int> working_threads = 0;
constinit std::atomic<bool> is_exiting = false;

struct ThreadState {
  bool is_working = false;
  int64_t next_poll = 0;  ///< It is 0 until the first poll of a call.
};
constinit thread_local ThreadState own;

/// Returns whether the thread was working before.
bool set_working(bool is_working) {
  const bool before = std::exchange(own.is_working, is_working);
  if (before != is_working) working_threads += is_working ? 1 : -1;
  return before;
}

int poll() {
  if (is_exiting) return 1;
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  int64_t& next = own.next_poll;
  if (now < next) return 0;
  if (std::exchange(next, now + kNanosecondsBetweenPolls) == 0) return 0;
  if (gettid() != getpid()) {
    const ForkGuard::Pause lets_others_fork;
    return 0;
  }
  const WithGil gil;
  return PyErr_CheckSignals();
}

/// Runs after Python's exit, and before the static objects of Fuseline and LLVM are destroyed.
void stop_daemon_threads() {
  is_exiting = true;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitAtExit;
  while (working_threads > 0 && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace

void sleep_until_exit() {
  while (true) pause();
}

WithoutGil::WithoutGil() {
  set_working(true);
  own.next_poll = 0;
  state_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() {
  set_working(false);
  if (is_exiting) sleep_until_exit();
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    sleep_until_exit();
  }
}

WithGil::WithGil() : was_working_(set_working(false)) {
  if (is_exiting) sleep_until_exit();
  try {
    state_ = PyGILState_Ensure();
  } catch (...) {
    sleep_until_exit();
  }
}

WithGil::~WithGil() {
  set_working(was_working_);
  PyGILState_Release(state_);
}

void bind_interrupts() {
  interrupt_check = poll;
  Py_AtExit(stop_daemon_threads);
  pthread_atfork(nullptr, nullptr, [] { working_threads = 0; });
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
