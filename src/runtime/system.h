#pragma once

// What the thread pool needs of the processor and of Linux.

#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
static inline void relax(void) { __builtin_ia32_pause(); }
static inline uint64_t floating_point_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_floating_point_mode(uint64_t mode) {
  __builtin_ia32_ldmxcsr((unsigned)mode);
}
#else
static inline void relax(void) { __asm__ volatile("yield"); }
static inline uint64_t floating_point_mode(void) {
  uint64_t mode = 0;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_floating_point_mode(uint64_t mode) {
  __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#endif

/// Reads a clock in nanoseconds.
static inline int64_t read_clock(clockid_t clock) {
  struct timespec now = {0};
  clock_gettime(clock, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t microseconds(void) { return read_clock(CLOCK_MONOTONIC) / 1000; }

// The private operations of a futex. A C library may come without the kernel's headers.
enum { kFutexWait = 128, kFutexWake = 129 };

/// Sleeps if `word` is `value`, until it is woken or for a time of under a second. A time of 0 sets
/// no limit. It may also return for no reason.
static inline void futex_wait(_Atomic uint32_t* word, uint32_t value, int64_t microseconds) {
  const struct timespec limit = {.tv_nsec = microseconds * 1000};
  syscall(SYS_futex, word, kFutexWait, value, microseconds > 0 ? &limit : NULL, NULL, 0);
}

static inline void futex_wake(_Atomic uint32_t* word) {
  syscall(SYS_futex, word, kFutexWake, 1, NULL, NULL, 0);
}
