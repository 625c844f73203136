// The pools of a process. Each call that shares work borrows one until it ends, and calls that run
// at once divide the processors among them. A built model has a pool of its own instead.

#include <sched.h>

#include "runtime/system.h"
#include "runtime/thread_pool.h"

enum {
  /// Calls beyond this many at once stay on their callers.
  kMostPools = 64,

  /// A member of a team spins this often before it offers its core to other threads.
  kSpinsBetweenOffers = 256,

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

/// A time during which the members of the host's team stand in for a pool's workers.
typedef struct FuselineRegion {
  _Alignas(64) _Atomic Ticket ticket;
  _Atomic bool is_over;

  _Alignas(64) FuselineContext* context;
  void (*lead)(void* data);  ///< What the caller does meanwhile.
  void* data;
} FuselineRegion;

static void serve_as_member(void* data, int self) {
  FuselineRegion* region = data;
  if (self == 0) {
    region->lead(region->data);
    region->is_over = true;
    return;
  }
  const uint64_t own_mode = floating_point_mode();
  Ticket seen = 0;
  for (unsigned spins = 1; !atomic_load_explicit(&region->is_over, memory_order_relaxed); ++spins) {
    const Ticket ticket = atomic_load_explicit(&region->ticket, memory_order_acquire);
    if (ticket != seen && self < threads_of(ticket))
      fuseline_work(region->context->pool, ticket, self, NULL);
    seen = ticket;
    spins % kSpinsBetweenOffers == 0 ? (void)sched_yield() : relax();
  }
  set_floating_point_mode(own_mode);
}

/// A team is always asked for all its threads, since OpenMP ends those that a job leaves out.
static void run_region(const FuselineTeam* team, FuselineContext* context, void (*lead)(void*),
                       void* data) {
  FuselineRegion region = {.context = context, .lead = lead, .data = data};
  context->region = &region;
  team->run(serve_as_member, &region, context->threads);
  context->region = NULL;
}

static const FuselineTeam* available_team(void) {
  const FuselineTeam* team = offered_team;
  return team && team->is_available() ? team : NULL;
}

typedef struct PostedJob {
  FuselineContext* context;
  Ticket ticket;
} PostedJob;

static void run_with_members(void* data) {
  const PostedJob* job = data;
  const FuselineContext* context = job->context;
  atomic_store_explicit(&context->region->ticket, job->ticket, memory_order_release);
  fuseline_work(context->pool, job->ticket, 0, context->scratch);
  fuseline_await_pieces(context->pool, threads_of(job->ticket), false);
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

  ++context->shared_jobs;
  const FuselineTeam* team = context->region ? NULL : available_team();
  if (team || context->region) {
    PostedJob posted = {context, fuseline_post_job(pool, job, threads)};
    team ? run_region(team, context, run_with_members, &posted) : run_with_members(&posted);
    return;
  }
  if (pool->started + 1 < threads) fuseline_start_workers(pool, threads, kSharedStackBytes);
  threads = (int)smaller(threads, pool->started + 1);
  fuseline_run_job(pool, fuseline_post_job(pool, job, threads), context->scratch);
}

void fuseline_launch(FuselineTask task, void* const* arguments, int64_t count, int64_t grain) {
  run_in_call(arguments[0], &(Job){task, arguments, count, grain});
}

typedef struct EntryCall {
  FuselineEntry entry;
  FuselineContext* context;
  void* const* arguments;
  const int64_t* sizes;
  int32_t status;
} EntryCall;

static void call_entry(void* data) {
  EntryCall* call = data;
  call->status = call->entry(call->context, call->arguments, call->sizes);
}

int32_t fuseline_call(FuselineEntry entry, FuselineContext* context, void* const* arguments,
                      const int64_t* sizes, int expects_many_jobs) {
  EntryCall call = {entry, context, arguments, sizes, 0};
  // Beside other calls, members would spin on cores that are not this call's.
  const FuselineTeam* team = expects_many_jobs && borrowed == 0 ? available_team() : NULL;
  team ? run_region(team, context, call_entry, &call) : call_entry(&call);
  return_pool(context);
  return call.status;
}

void fuseline_parallel_for(FuselineTask task, void* const* arguments, int64_t count, int64_t grain,
                           int32_t threads) {
  FuselineContext context = {.threads = threads};
  run_in_call(&context, &(Job){task, arguments, count, grain});
  return_pool(&context);
}
