#include "support/fork.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>
#include <utility>

#include "fuseline/support/error.h"
#include "support/interrupt.h"

namespace fuseline {
namespace {

constinit std::mutex gate;
constinit std::atomic<int> guarded_threads = 0;
constinit thread_local int depth = 0;

// Threads are numbered as they first lock a `LongMutex`, and a child goes on with the count.
constinit std::atomic<uint32_t> next_thread = 1;
constinit uint32_t first_living_thread = 1;
constinit thread_local uint32_t own_number = 0;

void enter() {
  const std::lock_guard lock(gate);
  ++guarded_threads;
}

void close_gate() {
  gate.lock();
  while (guarded_threads > (depth > 0 ? 1 : 0))
    std::this_thread::sleep_for(std::chrono::microseconds(200));
}

void open_gate() { gate.unlock(); }

void start_child() {
  first_living_thread = next_thread;
  own_number = 0;
  open_gate();
}

[[maybe_unused]] const int registered = pthread_atfork(close_gate, open_gate, start_child);

}  // namespace

ForkGuard::ForkGuard() {
  if (depth++ == 0) enter();
}

ForkGuard::~ForkGuard() {
  if (--depth == 0) --guarded_threads;
}

ForkGuard::Pause::Pause() : depth_(std::exchange(depth, 0)) {
  if (depth_ > 0) --guarded_threads;
}

ForkGuard::Pause::~Pause() {
  depth = depth_;
  if (depth > 0) enter();
}

void LongMutex::lock() {
  if (own_number == 0) own_number = next_thread++;
  while (true) {
    uint32_t holder = holder_;
    if (holder < first_living_thread) {
      if (holder_.compare_exchange_weak(holder, own_number)) return;
      continue;
    }
    require<ExecutionError>(holder != own_number,
                            "the program was called again from within one of its own calls");
    constexpr timespec kBetweenPolls{0, 20'000'000};
    ++waiters_;
    syscall(SYS_futex, &holder_, FUTEX_WAIT_PRIVATE, holder, &kBetweenPolls, nullptr, 0);
    --waiters_;
    throw_if_interrupted();
  }
}

void LongMutex::unlock() {
  holder_ = 0;
  if (waiters_ > 0) syscall(SYS_futex, &holder_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
}

}  // namespace fuseline
