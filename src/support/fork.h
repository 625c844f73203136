#pragma once

// The child of a `fork` has only the thread that forked, so a lock that another thread held would
// stay locked for good. Each lock is therefore either taken under a `ForkGuard`, or is a
// `LongMutex`.

#include <atomic>
#include <cstdint>
#include <mutex>

namespace fuseline {

/// While one lives, `fork` waits. This also covers the locks of LLVM and of static initialisers.
/// Guards may nest, but a thread that holds one must not wait for another thread to take one.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

  /// Suspends this thread's guards for a call into the host, which may wait for a thread that is
  /// about to fork. Python's global lock is such a wait.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    int depth_;
  };
};

/// A mutex that is held for a whole call or compilation, which a `fork` cannot wait for. The child
/// finds it unlocked, so what it protects may change only under a `ForkGuard`.
class LongMutex {
 public:
  /// Throws `Interrupted` if the host asks for that during the wait, and `ExecutionError` if this
  /// thread holds the mutex already, as it may when a signal handler calls back.
  void lock();
  void unlock();

 private:
  /// The thread that holds it, or 0. A thread from before the last `fork` counts as 0.
  std::atomic<uint32_t> holder_ = 0;
  std::atomic<int> waiters_ = 0;
};

}  // namespace fuseline
