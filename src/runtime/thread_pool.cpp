// One pool serves the process. Each thread starts on its own share of a job, so that it meets the
// same data on every call, and then helps with the shares of slower threads.

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>

#include "runtime/runtime.h"

namespace fuseline::runtime {
namespace {

#if defined(__x86_64__)
void relax() { __builtin_ia32_pause(); }
uint64_t floating_point_mode() { return __builtin_ia32_stmxcsr(); }
void set_floating_point_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#else
void relax() { asm volatile("yield"); }
uint64_t floating_point_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_floating_point_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

/// Long enough to bridge the gap between calls from Python; waking a sleeper takes about 50 µs.
constexpr int64_t kDefaultSpinMicroseconds = 500;
constexpr int kSpinsBetweenYields = 256;

/// A share is taken in pieces of this fraction of what is left of it.
constexpr int64_t kPieceDivisor = 4;

/// `Pool::door` holds this bit while workers may join, and below it the number that have.
constexpr uint32_t kOpen = 1U << 31;

struct alignas(64) Share {
  std::atomic<int64_t> next = 0;
  int64_t end = 0;
};

struct alignas(64) Worker {
  /// Raised once for each job that the worker is invited to; also its futex word.
  std::atomic<uint32_t> invitations = 0;
  std::atomic<bool> asleep = false;
};

struct Pool {
  alignas(64) std::atomic<bool> busy = false;
  int started = 1;  // Thread 0 is the caller.
  bool configured = false;
  int64_t spin_microseconds = 0;

  alignas(64) std::atomic<uint32_t> door = 0;
  Task task = nullptr;
  void* const* arguments = nullptr;
  int64_t grain = 0;
  int threads = 0;
  uint64_t mode = 0;

  Share shares[kMaxThreads];
  Worker workers[kMaxThreads];
};

constinit Pool pool;

int64_t microseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000 + now.tv_nsec / 1000;
}

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

void work(int self) {
  for (int turn = 0; turn < pool.threads; ++turn) {
    Share& share = pool.shares[(self + turn) % pool.threads];
    int64_t begin = share.next.load(std::memory_order_relaxed);
    while (begin < share.end) {
      const int64_t piece = std::max(pool.grain, (share.end - begin) / kPieceDivisor);
      const int64_t end = std::min(share.end, begin + piece);
      if (!share.next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
      pool.task(pool.arguments, begin, end);
      begin = share.next.load(std::memory_order_relaxed);
    }
  }
}

void await_invitation(Worker& worker, uint32_t seen) {
  const int64_t deadline = microseconds() + pool.spin_microseconds;
  while (microseconds() < deadline) {
    for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
      if (worker.invitations.load(std::memory_order_acquire) != seen) return;
      relax();
    }
    sched_yield();
  }
  worker.asleep = true;
  while (worker.invitations == seen) futex(worker.invitations, FUTEX_WAIT_PRIVATE, seen);
  worker.asleep = false;
}

bool enter() {
  uint32_t door = pool.door.load(std::memory_order_relaxed);
  while (door & kOpen) {
    if (pool.door.compare_exchange_weak(door, door + 1, std::memory_order_acquire)) return true;
  }
  return false;
}

void* serve(void* argument) {
  Worker& worker = *static_cast<Worker*>(argument);
  const int self = static_cast<int>(&worker - pool.workers);
  for (uint32_t seen = 0;;) {
    await_invitation(worker, seen);
    seen = worker.invitations;
    if (!enter()) continue;
    if (self < pool.threads) {
      set_floating_point_mode(pool.mode);
      work(self);
    }
    pool.door.fetch_sub(1, std::memory_order_release);
  }
}

/// The child of a fork has none of the workers.
void forget_workers() {
  for (Worker& worker : pool.workers) worker.asleep = false;
  pool.started = 1;
  pool.door = 0;
  pool.busy = false;
}

/// Returns how many of `threads` threads there are, having started those that were missing.
int start_workers(int threads) {
  if (pool.started >= threads) return threads;
  if (!pool.configured) {
    const char* spin = std::getenv("FUSELINE_SPIN_US");
    pool.spin_microseconds = spin ? std::strtol(spin, nullptr, 10) : kDefaultSpinMicroseconds;
    pthread_atfork(nullptr, nullptr, forget_workers);
    pool.configured = true;
  }

  // Signals are for the host's threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread{}; pool.started < threads; ++pool.started) {
    if (pthread_create(&thread, nullptr, serve, &pool.workers[pool.started]) != 0) break;
    pthread_setname_np(thread, "fuseline");
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return pool.started;
}

}  // namespace

void parallel_for(Task task, void* const* arguments, int64_t count, int64_t grain,
                  int32_t threads) {
  const auto wanted = static_cast<int>(std::min<int64_t>({threads, count / grain, kMaxThreads}));
  if (wanted < 2 || pool.busy.exchange(true, std::memory_order_acquire)) {
    task(arguments, 0, count);
    return;
  }

  pool.threads = start_workers(wanted);
  pool.task = task;
  pool.arguments = arguments;
  pool.grain = grain;
  pool.mode = floating_point_mode();
  for (int thread = 0; thread < pool.threads; ++thread) {
    pool.shares[thread].next.store(count * thread / pool.threads, std::memory_order_relaxed);
    pool.shares[thread].end = count * (thread + 1) / pool.threads;
  }

  pool.door.store(kOpen, std::memory_order_release);
  for (int thread = 1; thread < pool.threads; ++thread) {
    Worker& worker = pool.workers[thread];
    ++worker.invitations;
    if (worker.asleep) futex(worker.invitations, FUTEX_WAKE_PRIVATE, 1);
  }
  work(0);

  // Every piece is taken by now, so only workers that have entered are waited for.
  pool.door.fetch_and(~kOpen, std::memory_order_relaxed);
  for (unsigned spin = 1; pool.door.load(std::memory_order_acquire) != 0; ++spin) {
    relax();
    if (spin % kSpinsBetweenYields == 0) sched_yield();
  }
  pool.busy.store(false, std::memory_order_release);
}

}  // namespace fuseline::runtime
