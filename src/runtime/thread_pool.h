#pragma once

// The inside of a pool, for the runtime's own files.
//
// A job is cut into one share for each thread. Each thread starts on its own share, so that it
// meets the same data in every step, and then helps with those of slower threads. The caller waits
// only for pieces that a worker has claimed, and never for a worker to arrive.
//
// Starting a job writes one cache line, which all workers watch. The shares need no reset, since
// each claim carries the number of its job. So the threads have no counter in common.

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "runtime/interface.h"

typedef struct Job {
  FuselineTask task;
  void* const* arguments;
  int64_t count;
  int64_t grain;
} Job;

/// The number of a job, and in the low `kThreadBits` how many threads it is for.
typedef uint64_t Ticket;
enum { kThreadBits = 9 };

typedef struct Share {
  /// The number of the last job that claimed from it, and in the low byte that job's next piece.
  _Alignas(64) _Atomic uint64_t claims;

  /// How many items have been done, in all jobs together.
  _Atomic uint64_t finished;

  /// Whether the thread of the same number is running a piece, of any share.
  _Atomic bool is_working;
} Share;

typedef enum WorkerState { kAwake, kAsleep, kNapping } WorkerState;

typedef struct Worker {
  _Alignas(64) _Atomic uint32_t state;  ///< It is also the futex that the worker sleeps on.
  FuselinePool* pool;
  pthread_t thread;

  int64_t nap;       ///< The microseconds of its last nap, or 0.
  int64_t regained;  ///< When it last got its core back from another thread.
} Worker;

struct FuselinePool {
  // The present job. A worker that is late may read `count` and `grain` while they change, but it
  // then finds nothing to claim. It reads the others only once it holds a piece.
  _Alignas(64) _Atomic Ticket ticket;
  _Atomic int64_t count;
  _Atomic int64_t grain;
  FuselineTask task;
  void* const* arguments;
  uint64_t mode;
  char* scratch;  ///< It has `scratch_bytes` for each of the first `scratch_workers`.
  size_t scratch_bytes;

  _Alignas(64) _Atomic bool is_closing;
  _Atomic int callers_core;
  int64_t spin_microseconds;

  // Only the caller uses these.
  _Alignas(64) uint64_t jobs;
  int started;  ///< Workers are numbered from 1, as thread 0 is the caller.
  int scratch_workers;
  pid_t process;
  uint64_t posted[kFuselineMaxThreads];  ///< What each share's `finished` has to reach.

  Share shares[kFuselineMaxThreads];
  Worker workers[kFuselineMaxThreads];
};

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int threads_of(Ticket ticket) { return (int)(ticket % (1 << kThreadBits)); }

/// Starts workers until there are `threads` threads, or no more can be had.
FUSELINE_LINKAGE void fuseline_start_workers(FuselinePool* pool, int threads, size_t stack_bytes);

/// No job may be running. Returns false if memory has run out.
FUSELINE_LINKAGE bool fuseline_reserve_scratch(FuselinePool* pool, int workers, size_t bytes);

/// Wakes those of the job's workers that the thread `self` is responsible for.
FUSELINE_LINKAGE void fuseline_wake_children(FuselinePool* pool, int self, int threads);

/// Lets a worker that holds a piece, but has been put aside by the system, use the caller's core.
FUSELINE_LINKAGE void fuseline_rescue_workers(FuselinePool* pool, int threads);

/// Makes `job` the present one, for at most as many threads as it has grains. The pool's workers do
/// not hear of it yet.
FUSELINE_LINKAGE Ticket fuseline_post_job(FuselinePool* pool, const Job* job, int threads);

/// Does the part of thread `self` in a job. Only thread 0 gives `scratch`.
FUSELINE_LINKAGE void fuseline_work(FuselinePool* pool, Ticket ticket, int self, void* scratch);

/// Waits until the pieces that others have claimed are done. Only the pool's own can be rescued.
FUSELINE_LINKAGE void fuseline_await_pieces(FuselinePool* pool, int threads, bool are_own_workers);

/// Runs a job that has been posted, with the pool's workers, to its end.
FUSELINE_LINKAGE void fuseline_run_job(FuselinePool* pool, Ticket ticket, void* scratch);
