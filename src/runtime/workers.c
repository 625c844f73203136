// The workers of a pool: how they start, wait for jobs, and end. See `thread_pool.h`.

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/system.h"
#include "runtime/thread_pool.h"

enum {
  /// Long enough to bridge the gap between calls from Python; waking a sleeper takes about 50 µs.
  kDefaultSpinMicroseconds = 500,
  kSpinsBetweenYields = 256,

  /// A yield that lasts longer has let another thread work on this core.
  kCrowdedMicroseconds = 200,

  /// A core is crowded if the worker has had it for less than this many times what it then loses.
  kKeptPerLost = 4,

  /// The naps of a worker whose core stays crowded grow from the first length to the second.
  kShortestNapMicroseconds = 1000,
  kLongestNapMicroseconds = 32000,

  /// The thread `n` wakes the workers from `n * kChildren + 1` on, so that no one has to wake all.
  kChildren = 4,

  kScratchAlignment = 4096,
};

static void wake(Worker* worker) {
  if (atomic_exchange(&worker->state, kAwake) != kAwake) futex_wake(&worker->state);
}

void fuseline_wake_children(FuselinePool* pool, int self, int threads) {
  const int64_t end = smaller(threads, (self + 1) * kChildren + 1);
  for (int child = self * kChildren + 1; child < end; ++child) {
    const uint32_t state = pool->workers[child].state;
    if (state == kAsleep) wake(&pool->workers[child]);
    if (state == kNapping) fuseline_wake_children(pool, child, threads);
  }
}

/// Sleeps until the worker is woken, unless there is a later job than `seen`.
static void sleep_after(Worker* worker, Ticket seen) {
  worker->state = kAsleep;
  if (worker->pool->ticket == seen && !worker->pool->is_closing)
    futex_wait(&worker->state, kAsleep, 0);
  worker->state = kAwake;
}

/// Moves a thread onto `core`, or else off it, if its affinity allows. A narrow mask moves it at
/// once, and it stays there when its own mask is restored.
static bool move_thread(pthread_t thread, int core, bool onto) {
  FuselineProcessors allowed;
  if (core < 0 || pthread_getaffinity_np(thread, sizeof allowed, (cpu_set_t*)&allowed) != 0 ||
      !CPU_ISSET_S(core, sizeof allowed, (cpu_set_t*)&allowed))
    return false;
  FuselineProcessors narrow = onto ? (FuselineProcessors){{0}} : allowed;
  narrow.words[core / 64] ^= UINT64_C(1) << core % 64;
  if (pthread_setaffinity_np(thread, sizeof narrow, (cpu_set_t*)&narrow) != 0) return false;
  pthread_setaffinity_np(thread, sizeof allowed, (cpu_set_t*)&allowed);
  return true;
}

/// Offers the core to other threads. A worker that has to share its core would be put aside in the
/// middle of a piece, and hold up all the others. So it naps for a while, deaf to jobs.
static void yield_core(Worker* worker) {
  // The system tends to wake a worker on its caller's core, where it is of no use.
  const int core = sched_getcpu();
  if (core == worker->pool->callers_core && move_thread(pthread_self(), core, false)) return;

  const int64_t before = microseconds();
  sched_yield();
  const int64_t lost = microseconds() - before;
  if (lost < kCrowdedMicroseconds) return;

  // A thread that takes the core only now and then, as one of low priority does, is no reason.
  const bool is_crowded = before - worker->regained < kKeptPerLost * lost;
  if (is_crowded) {
    worker->nap = smaller(2 * worker->nap + kShortestNapMicroseconds, kLongestNapMicroseconds);
    worker->state = kNapping;
    if (!worker->pool->is_closing) futex_wait(&worker->state, kNapping, worker->nap);
    worker->state = kAwake;
  } else {
    worker->nap = 0;
  }
  worker->regained = microseconds();
}

/// Returns the next job after `seen` that is for this worker, or 0 if the pool is closing.
static Ticket await_job(Worker* worker, int self, Ticket seen) {
  FuselinePool* pool = worker->pool;
  for (int64_t start = 0; !pool->is_closing;) {
    for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
      const Ticket ticket = atomic_load_explicit(&pool->ticket, memory_order_acquire);
      if (ticket != seen && self < threads_of(ticket)) return ticket;
      seen = ticket;
      relax();
    }
    if (start == 0) start = microseconds();
    microseconds() - start < pool->spin_microseconds ? yield_core(worker)
                                                     : sleep_after(worker, seen);
  }
  return 0;
}

static void* serve(void* argument) {
  Worker* worker = argument;
  FuselinePool* pool = worker->pool;
  const int self = (int)(worker - pool->workers);
  for (Ticket ticket = 0; (ticket = await_job(worker, self, ticket)) != 0;) {
    fuseline_wake_children(pool, self, threads_of(ticket));
    fuseline_work(pool, ticket, self, NULL);
  }
  return NULL;
}

/// Whether the thread's own clock stands still.
static bool is_put_aside(pthread_t thread) {
  clockid_t clock;
  if (pthread_getcpuclockid(thread, &clock) != 0) return false;
  const int64_t before = read_clock(clock);
  return read_clock(clock) == before;
}

void fuseline_rescue_workers(FuselinePool* pool, int threads) {
  for (int index = 1; index < threads; ++index) {
    const pthread_t thread = pool->workers[index].thread;
    if (atomic_load_explicit(&pool->shares[index].is_working, memory_order_relaxed) &&
        is_put_aside(thread) && move_thread(thread, sched_getcpu(), true))
      return;
  }
}

void fuseline_start_workers(FuselinePool* pool, int threads, size_t stack_bytes) {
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

bool fuseline_reserve_scratch(FuselinePool* pool, int workers, size_t bytes) {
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

FuselinePool* fuseline_open_pool(int threads, size_t stack_bytes, size_t scratch_bytes) {
  FuselinePool* pool = aligned_alloc(_Alignof(FuselinePool), sizeof *pool);
  if (!pool) return NULL;
  memset(pool, 0, sizeof *pool);
  fuseline_start_workers(pool, threads, stack_bytes);
  if (pool->started + 1 == threads && fuseline_reserve_scratch(pool, threads - 1, scratch_bytes))
    return pool;
  fuseline_close_pool(pool);
  return NULL;
}

void fuseline_close_pool(FuselinePool* pool) {
  // The child of a fork has none of the workers.
  const int living = pool->process == getpid() ? pool->started : 0;
  pool->is_closing = true;
  for (int thread = 1; thread <= living; ++thread) wake(&pool->workers[thread]);
  for (int thread = 1; thread <= living; ++thread) pthread_join(pool->workers[thread].thread, NULL);
  free(pool->scratch);
  free(pool);
}
