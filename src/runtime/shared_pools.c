// The pools of a process. Each call that shares work borrows one until it ends, and calls that run
// at once divide the processors among them. A built model has a pool of its own instead.

#include "runtime/system.h"
#include "runtime/thread_pool.h"

enum {
  /// Calls beyond this many at once stay on their callers.
  kMostPools = 64,

  /// These workers also run LLVM.
  kSharedStackBytes = 8 << 20,
};

static FuselinePool* pools[kMostPools];
static _Atomic uint64_t borrowed;  ///< It has a bit for each pool.
static _Atomic int processors;
static const FuselineTeam* _Atomic offered_team;

void fuseline_offer_team(const FuselineTeam* team) { offered_team = team; }

/// The child of a fork has none of the workers, and other threads may have been changing the pools.
static void forget_pools(void) {
  for (int index = 0; index < kMostPools; ++index) pools[index] = NULL;
  borrowed = 0;
  processors = 0;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_pools); }

/// Takes the first free pool, so that a lone caller always has the same workers.
static void borrow_pool(FuselineContext* context) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);

  uint64_t taken = borrowed;
  int index = 0;
  do {
    if (taken == UINT64_MAX) return;
    index = __builtin_ctzll(~taken);
  } while (!atomic_compare_exchange_weak(&borrowed, &taken, taken | UINT64_C(1) << index));

  if (!pools[index]) pools[index] = fuseline_open_pool(1, 0, 0);
  if (!pools[index]) borrowed &= ~(UINT64_C(1) << index);
  context->pool = pools[index];
  context->pool_number = index;
}

static void return_pool(const FuselineContext* context) {
  if (context->pool && context->pool == pools[context->pool_number])
    borrowed &= ~(UINT64_C(1) << context->pool_number);
}

/// How many of its `threads` a call may use beside the other calls that are running.
static int fair_share(int threads) {
  const int calls = __builtin_popcountll(atomic_load_explicit(&borrowed, memory_order_relaxed));
  if (calls < 2) return threads;
  if (processors == 0) processors = fuseline_count_processors();
  return (int)smaller(threads, processors / calls);
}

typedef struct TeamJob {
  FuselinePool* pool;
  Ticket ticket;
  void* scratch;
} TeamJob;

static void work_as_member(void* data, int self) {
  const TeamJob* job = data;
  if (self >= threads_of(job->ticket)) return;
  const uint64_t own_mode = floating_point_mode();
  fuseline_work(job->pool, job->ticket, self, self == 0 ? job->scratch : NULL);
  set_floating_point_mode(own_mode);
}

static void run_in_call(FuselineContext* context, const Job* job) {
  if (!context->pool && context->threads > 1 && job->count >= 2 * job->grain) borrow_pool(context);
  FuselinePool* pool = context->pool;
  const int allowed = pool ? (int)smaller(fair_share(context->threads), kFuselineMaxThreads) : 1;
  int threads = (int)smaller(allowed, job->count / job->grain);
  if (threads < 2 || !fuseline_reserve_scratch(pool, threads - 1, context->scratch_bytes)) {
    job->task(job->arguments, 0, job->count, context->scratch);
    return;
  }

  const FuselineTeam* team = offered_team;
  if (team && team->is_available()) {
    // A team is always asked for all its threads, since OpenMP ends those that a job leaves out.
    TeamJob posted = {pool, fuseline_post_job(pool, job, threads), context->scratch};
    team->run(work_as_member, &posted, context->threads);
    return;
  }
  if (pool->started + 1 < threads) fuseline_start_workers(pool, threads, kSharedStackBytes);
  threads = (int)smaller(threads, pool->started + 1);
  fuseline_run_job(pool, fuseline_post_job(pool, job, threads), context->scratch);
}

void fuseline_launch(FuselineTask task, void* const* arguments, int64_t count, int64_t grain) {
  run_in_call(arguments[0], &(Job){task, arguments, count, grain});
}

int32_t fuseline_call(FuselineEntry entry, FuselineContext* context, void* const* arguments,
                      const int64_t* sizes) {
  const int32_t status = entry(context, arguments, sizes);
  return_pool(context);
  return status;
}

void fuseline_parallel_for(FuselineTask task, void* const* arguments, int64_t count, int64_t grain,
                           int32_t threads) {
  FuselineContext context = {.threads = threads};
  run_in_call(&context, &(Job){task, arguments, count, grain});
  return_pool(&context);
}
