// Each thread starts on its own share of a job, so that it meets the same data on every call, and
// then helps with the shares of slower threads. A job never waits for a worker to wake.

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "runtime/interface.h"

#if defined(__x86_64__)
static void relax(void) { __builtin_ia32_pause(); }
static uint64_t floating_point_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_floating_point_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#else
static void relax(void) { __asm__ volatile("yield"); }
static uint64_t floating_point_mode(void) {
  uint64_t mode = 0;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_floating_point_mode(uint64_t mode) {
  __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#endif

enum {
  /// Long enough to bridge the gap between calls from Python; waking a sleeper takes about 50 µs.
  kDefaultSpinMicroseconds = 500,
  kSpinsBetweenYields = 256,

  /// A share is taken in pieces of this fraction of what is left of it.
  kPieceDivisor = 4,

  /// A pool's `door` holds this bit while workers may join, and below it the number that have.
  kOpen = 1 << 30,

  /// The private operations of a futex. A C library may come without the kernel's headers.
  kFutexWait = 128,
  kFutexWake = 129,

  /// For the process's workers, which also run LLVM.
  kSharedStackBytes = 8 << 20,

  kScratchAlignment = 4096,
};

typedef struct Share {
  _Alignas(64) _Atomic int64_t next;
  int64_t end;
} Share;

typedef struct Worker {
  /// Raised once for each job that the worker is invited to; also its futex word.
  _Alignas(64) _Atomic uint32_t invitations;
  _Atomic bool asleep;
  FuselinePool* pool;
  pthread_t thread;
} Worker;

typedef struct Job {
  FuselineTask task;
  void* const* arguments;
  int64_t count;
  int64_t grain;
  void* scratch;  ///< The caller's.
} Job;

struct FuselinePool {
  _Alignas(64) _Atomic bool busy;
  _Atomic bool is_closing;
  int started;  ///< Workers are numbered from 1, as thread 0 is the caller.
  pid_t process;
  int64_t spin_microseconds;

  _Alignas(64) _Atomic uint32_t door;
  int threads;
  Job job;
  uint64_t mode;

  /// It has `scratch_bytes` for each of the first `scratch_workers`.
  char* scratch;
  size_t scratch_bytes;
  int scratch_workers;

  Share shares[kFuselineMaxThreads];
  Worker workers[kFuselineMaxThreads];
};

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void futex(_Atomic uint32_t* word, int operation, uint32_t value) {
  syscall(SYS_futex, word, operation, value, NULL, NULL, 0);
}

static void work(FuselinePool* pool, int self) {
  const Job* job = &pool->job;
  void* scratch =
      self == 0 || !pool->scratch ? job->scratch : pool->scratch + (self - 1) * pool->scratch_bytes;
  for (int turn = 0; turn < pool->threads; ++turn) {
    Share* share = &pool->shares[(self + turn) % pool->threads];
    int64_t begin = atomic_load_explicit(&share->next, memory_order_relaxed);
    while (begin < share->end) {
      const int64_t part = (share->end - begin) / kPieceDivisor;
      const int64_t end = smaller(share->end, begin + (part > job->grain ? part : job->grain));
      if (!atomic_compare_exchange_weak_explicit(&share->next, &begin, end, memory_order_relaxed,
                                                 memory_order_relaxed))
        continue;
      job->task(job->arguments, begin, end, scratch);
      begin = atomic_load_explicit(&share->next, memory_order_relaxed);
    }
  }
}

static void invite(Worker* worker) {
  ++worker->invitations;
  if (worker->asleep) futex(&worker->invitations, kFutexWake, 1);
}

static void await_invitation(Worker* worker, uint32_t seen) {
  const int64_t deadline = microseconds() + worker->pool->spin_microseconds;
  while (microseconds() < deadline) {
    for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
      if (atomic_load_explicit(&worker->invitations, memory_order_acquire) != seen) return;
      relax();
    }
    sched_yield();
  }
  worker->asleep = true;
  while (worker->invitations == seen) futex(&worker->invitations, kFutexWait, seen);
  worker->asleep = false;
}

static bool enter(FuselinePool* pool) {
  uint32_t door = atomic_load_explicit(&pool->door, memory_order_relaxed);
  while (door & kOpen) {
    if (atomic_compare_exchange_weak_explicit(&pool->door, &door, door + 1, memory_order_acquire,
                                              memory_order_relaxed))
      return true;
  }
  return false;
}

static void* serve(void* argument) {
  Worker* worker = argument;
  FuselinePool* pool = worker->pool;
  const int self = (int)(worker - pool->workers);
  for (uint32_t seen = 0;;) {
    await_invitation(worker, seen);
    seen = worker->invitations;
    if (pool->is_closing) return NULL;
    if (!enter(pool)) continue;
    if (self < pool->threads) {
      set_floating_point_mode(pool->mode);
      work(pool, self);
    }
    atomic_fetch_sub_explicit(&pool->door, 1, memory_order_release);
  }
}

/// Starts workers until there are `threads` threads, or no more can be had.
static void start_workers(FuselinePool* pool, int threads, size_t stack_bytes) {
  if (pool->started == 0) {
    const char* spin = getenv("FUSELINE_SPIN_US");
    pool->spin_microseconds = spin ? strtol(spin, NULL, 10) : kDefaultSpinMicroseconds;
    pool->process = getpid();
  }
  pthread_attr_t attributes;
  size_t usual_bytes = 0;
  pthread_attr_init(&attributes);
  pthread_attr_getstacksize(&attributes, &usual_bytes);
  if (usual_bytes < stack_bytes) pthread_attr_setstacksize(&attributes, stack_bytes);
  FuselineProcessors allowed;
  const bool has_mask = fuseline_find_processors(&allowed) > 0;

  // Signals are for the host's threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (; pool->started + 1 < threads; ++pool->started) {
    Worker* worker = &pool->workers[pool->started + 1];
    worker->pool = pool;
    if (pthread_create(&worker->thread, &attributes, serve, worker) != 0) break;
    pthread_setname_np(worker->thread, "fuseline");
    if (has_mask) pthread_setaffinity_np(worker->thread, sizeof allowed, (cpu_set_t*)&allowed);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
}

/// No job may be running. Returns false if memory has run out.
static bool reserve_scratch(FuselinePool* pool, int workers, size_t bytes) {
  if (bytes == 0 || (bytes <= pool->scratch_bytes && workers <= pool->scratch_workers)) return true;
  if (bytes < pool->scratch_bytes) bytes = pool->scratch_bytes;
  if (workers < pool->scratch_workers) workers = pool->scratch_workers;
  bytes += -bytes % kScratchAlignment;
  char* scratch = aligned_alloc(kScratchAlignment, workers * bytes);
  if (!scratch) return false;
  free(pool->scratch);
  pool->scratch = scratch;
  pool->scratch_bytes = bytes;
  pool->scratch_workers = workers;
  return true;
}

static void run_alone(const Job* job) { job->task(job->arguments, 0, job->count, job->scratch); }

static void post_job(FuselinePool* pool, const Job* job, int threads) {
  pool->threads = threads;
  pool->job = *job;
  pool->mode = floating_point_mode();
  for (int thread = 0; thread < threads; ++thread) {
    Share* share = &pool->shares[thread];
    atomic_store_explicit(&share->next, job->count * thread / threads, memory_order_relaxed);
    share->end = job->count * (thread + 1) / threads;
  }
}

static void run_job(FuselinePool* pool, const Job* job, int threads) {
  post_job(pool, job, threads);
  atomic_store_explicit(&pool->door, kOpen, memory_order_release);
  for (int thread = 1; thread < threads; ++thread) invite(&pool->workers[thread]);
  work(pool, 0);

  // Every piece is taken by now, so only workers that have entered are waited for.
  atomic_fetch_and_explicit(&pool->door, ~(uint32_t)kOpen, memory_order_relaxed);
  for (unsigned spin = 1; atomic_load_explicit(&pool->door, memory_order_acquire) != 0; ++spin) {
    relax();
    if (spin % kSpinsBetweenYields == 0) sched_yield();
  }
}

FuselinePool* fuseline_open_pool(int threads, size_t stack_bytes, size_t scratch_bytes) {
  FuselinePool* pool = aligned_alloc(_Alignof(FuselinePool), sizeof *pool);
  if (!pool) return NULL;
  memset(pool, 0, sizeof *pool);
  start_workers(pool, threads, stack_bytes);
  if (pool->started + 1 == threads && reserve_scratch(pool, threads - 1, scratch_bytes))
    return pool;
  fuseline_close_pool(pool);
  return NULL;
}

void fuseline_close_pool(FuselinePool* pool) {
  // The child of a fork has none of the workers.
  const int living = pool->process == getpid() ? pool->started : 0;
  pool->is_closing = true;
  for (int thread = 1; thread <= living; ++thread) invite(&pool->workers[thread]);
  for (int thread = 1; thread <= living; ++thread) pthread_join(pool->workers[thread].thread, NULL);
  free(pool->scratch);
  free(pool);
}

void fuseline_share_work(FuselinePool* pool, FuselineTask task, void* const* arguments,
                         int64_t count, int64_t grain, void* scratch) {
  const Job job = {task, arguments, count, grain, scratch};
  if (pool && count >= 2 * grain) {
    run_job(pool, &job, (int)smaller(pool->started + 1, count / grain));
  } else {
    run_alone(&job);
  }
}

static FuselinePool shared_pool;
static _Atomic FuselineTeam offered_team;

void fuseline_offer_team(FuselineTeam team) { offered_team = team; }

static void work_as_member(int self) {
  if (self >= shared_pool.threads) return;
  const uint64_t own_mode = floating_point_mode();
  set_floating_point_mode(shared_pool.mode);
  work(&shared_pool, self);
  set_floating_point_mode(own_mode);
}

static void forget_workers(void) {
  for (int thread = 0; thread < kFuselineMaxThreads; ++thread)
    shared_pool.workers[thread].asleep = false;
  shared_pool.started = 0;
  shared_pool.door = 0;
  // Another thread may have been replacing it.
  shared_pool.scratch = NULL;
  shared_pool.scratch_bytes = 0;
  shared_pool.scratch_workers = 0;
  shared_pool.busy = false;
}

static void run_on_shared_pool(const Job* job, int threads, size_t scratch_bytes) {
  FuselinePool* pool = &shared_pool;
  const int wanted = (int)smaller(smaller(threads, job->count / job->grain), kFuselineMaxThreads);
  if (wanted < 2 || atomic_exchange_explicit(&pool->busy, true, memory_order_acquire)) {
    run_alone(job);
    return;
  }
  static bool watches_forks;
  if (!watches_forks) watches_forks = pthread_atfork(NULL, NULL, forget_workers) == 0;

  const int helped = reserve_scratch(pool, wanted - 1, scratch_bytes) ? wanted : 1;

  // A team is always asked for all its threads, since OpenMP ends those that a job leaves out.
  const FuselineTeam team = offered_team;
  if (team) post_job(pool, job, helped);
  if (!team || !team(work_as_member, threads)) {
    if (pool->started + 1 < helped) start_workers(pool, helped, kSharedStackBytes);
    run_job(pool, job, (int)smaller(helped, pool->started + 1));
  }
  atomic_store_explicit(&pool->busy, false, memory_order_release);
}

void fuseline_parallel_for(FuselineTask task, void* const* arguments, int64_t count, int64_t grain,
                           int32_t threads) {
  run_on_shared_pool(&(Job){task, arguments, count, grain, NULL}, threads, 0);
}

void fuseline_launch(FuselineTask task, void* const* arguments, int64_t count, int64_t grain) {
  const FuselineContext* context = arguments[0];
  run_on_shared_pool(&(Job){task, arguments, count, grain, context->scratch}, context->threads,
                     context->scratch_bytes);
}
