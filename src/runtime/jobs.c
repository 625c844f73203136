// How the threads of a pool share a job. See `thread_pool.h`.

#include <sched.h>

#include "runtime/system.h"
#include "runtime/thread_pool.h"

enum {
  /// A share is taken in pieces of this fraction of what is left of it. So even 2^63 items make
  /// fewer pieces than `kExhausted`.
  kPieceDivisor = 4,
  kExhausted = 255,

  /// A worker stops looking for work after this many shares in a row that have none. The caller
  /// looks at all.
  kMostEmptyShares = 8,

  /// The caller spins this often before it offers its core to other threads.
  kSpinsWhileWaiting = 256,

  /// After this long, and then ever more rarely, it looks for a worker that is not running.
  kPatienceMicroseconds = 100,
};

static int64_t share_start(int64_t count, int threads, int share) {
  return count / threads * share + smaller(share, count % threads);
}

static int64_t piece_end(int64_t begin, int64_t share_end, int64_t grain) {
  const int64_t part = (share_end - begin) / kPieceDivisor;
  return begin + smaller(share_end - begin, part > grain ? part : grain);
}

/// Runs pieces of a share until all are claimed. Returns whether it has run any.
static bool drain(FuselinePool* pool, Ticket ticket, int index, int self, void* scratch) {
  Share* share = &pool->shares[index];
  const uint64_t first_claim = (ticket >> kThreadBits) * (kExhausted + 1);
  uint64_t claims = atomic_load_explicit(&share->claims, memory_order_relaxed);
  if (claims >= first_claim + kExhausted) return false;

  const int64_t count = atomic_load_explicit(&pool->count, memory_order_relaxed);
  const int64_t grain = atomic_load_explicit(&pool->grain, memory_order_relaxed);
  const int64_t share_end = share_start(count, threads_of(ticket), index + 1);
  int64_t begin = share_start(count, threads_of(ticket), index);
  int64_t done = 0;
  for (uint64_t piece = first_claim; claims < first_claim + kExhausted;) {
    for (; piece < claims; ++piece) begin = piece_end(begin, share_end, grain);
    const int64_t end = piece_end(begin, share_end, grain);
    const uint64_t next = end == share_end ? first_claim + kExhausted : piece + 1;
    if (!atomic_compare_exchange_weak_explicit(&share->claims, &claims, next, memory_order_relaxed,
                                               memory_order_relaxed))
      continue;

    if (done == 0 && self > 0) {
      atomic_store_explicit(&pool->shares[self].is_working, true, memory_order_relaxed);
      set_floating_point_mode(pool->mode);
      if (pool->scratch) scratch = pool->scratch + (self - 1) * pool->scratch_bytes;
    }
    pool->task(pool->arguments, begin, end, scratch);
    done += end - begin;
    claims = atomic_load_explicit(&share->claims, memory_order_relaxed);
  }
  if (done == 0) return false;
  if (self > 0) atomic_store_explicit(&pool->shares[self].is_working, false, memory_order_relaxed);
  atomic_fetch_add_explicit(&share->finished, done, memory_order_release);
  return true;
}

void fuseline_work(FuselinePool* pool, Ticket ticket, int self, void* scratch) {
  const int threads = threads_of(ticket);
  int empty = 0;
  for (int turn = 0; turn < threads && (self == 0 || empty < kMostEmptyShares); ++turn) {
    const int index = self + turn < threads ? self + turn : self + turn - threads;
    empty = drain(pool, ticket, index, self, scratch) ? 0 : empty + 1;
  }
}

Ticket fuseline_post_job(FuselinePool* pool, const Job* job, int threads) {
  const int64_t each = job->count / threads;
  const int64_t longer = job->count % threads;
  for (int share = 0; share < threads; ++share) pool->posted[share] += each + (share < longer);

  pool->mode = floating_point_mode();
  pool->task = job->task;
  pool->arguments = job->arguments;
  atomic_store_explicit(&pool->count, job->count, memory_order_relaxed);
  atomic_store_explicit(&pool->grain, job->grain, memory_order_relaxed);
  return ++pool->jobs << kThreadBits | (Ticket)threads;
}

static bool is_finished(FuselinePool* pool, int share) {
  return atomic_load_explicit(&pool->shares[share].finished, memory_order_acquire) ==
         pool->posted[share];
}

void fuseline_await_pieces(FuselinePool* pool, int threads, bool are_own_workers) {
  int64_t start = 0;
  int64_t patience = kPatienceMicroseconds;
  for (int share = 0, spins = 0; share < threads;) {
    if (is_finished(pool, share)) {
      ++share;
    } else if (++spins < kSpinsWhileWaiting) {
      relax();
    } else {
      spins = 0;
      if (start == 0) start = microseconds();
      if (are_own_workers && microseconds() - start > patience) {
        fuseline_rescue_workers(pool, threads);
        patience += patience / 2;
      }
      sched_yield();
    }
  }
}

void fuseline_run_job(FuselinePool* pool, Ticket ticket, void* scratch) {
  pool->ticket = ticket;
  const int core = sched_getcpu();
  if (pool->callers_core != core) pool->callers_core = core;
  fuseline_wake_children(pool, 0, threads_of(ticket));
  fuseline_work(pool, ticket, 0, scratch);
  fuseline_await_pieces(pool, threads_of(ticket), true);
}

void fuseline_share_work(FuselinePool* pool, FuselineTask task, void* const* arguments,
                         int64_t count, int64_t grain, void* scratch) {
  const int threads = pool ? (int)smaller(pool->started + 1, count / grain) : 1;
  if (threads < 2) {
    task(arguments, 0, count, scratch);
  } else {
    const Job job = {task, arguments, count, grain};
    fuseline_run_job(pool, fuseline_post_job(pool, &job, threads), scratch);
  }
}
