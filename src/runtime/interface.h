#pragma once

// What generated code sees of its host. This folder's C files need only libc and pthreads: they are
// part of Fuseline, and their text is compiled into each model that it builds.

#include <stddef.h>
#include <stdint.h>

// A built model makes the functions static, so that each has its own.
#ifndef FUSELINE_LINKAGE
#define FUSELINE_LINKAGE
#endif

#ifdef __cplusplus
#define FUSELINE_INITIALLY(value) = (value)
extern "C" {
#else
#define FUSELINE_INITIALLY(value)
#endif

enum { kFuselineMaxThreads = 256 };

/// Runs the items `[begin, end)` of a job. A kernel's first argument is the call's context, and
/// `scratch` is memory that no other thread is using.
typedef void (*FuselineTask)(void* const* arguments, int64_t begin, int64_t end, void* scratch);

/// Runs all items of a kernel.
typedef void (*FuselineLaunch)(FuselineTask task, void* const* arguments, int64_t count,
                               int64_t grain);

/// Workers that belong to one caller at a time, and end when it says so.
typedef struct FuselinePool FuselinePool;

/// Starts `threads - 1` workers, each with this much stack and scratch memory. Null if it cannot.
FUSELINE_LINKAGE FuselinePool* fuseline_open_pool(int threads, size_t stack_bytes,
                                                  size_t scratch_bytes);
FUSELINE_LINKAGE void fuseline_close_pool(FuselinePool* pool);

/// Runs `task` over `[0, count)` on the caller and the workers of `pool`, if there is one. Each
/// thread gets at least `grain` items to start with. Workers take the caller's floating-point mode,
/// and the caller gets `scratch`.
FUSELINE_LINKAGE void fuseline_share_work(FuselinePool* pool, FuselineTask task,
                                          void* const* arguments, int64_t count, int64_t grain,
                                          void* scratch);

/// The processors that this process may use, by its affinity mask and its cgroup's quota.
FUSELINE_LINKAGE int fuseline_count_processors(void);

/// An affinity mask with room for as many processors as Linux supports.
typedef struct FuselineProcessors {
  uint64_t words[8192 / 64];
} FuselineProcessors;

/// Finds the processors that this thread may use, and returns their number or else 0. If OpenMP has
/// bound the thread to one of its places, it finds those of all its places.
FUSELINE_LINKAGE int fuseline_find_processors(FuselineProcessors* allowed);

/// Which positions a sort gives: those of the least keys...
typedef enum FuselineSortMethod {
  kFuselineStable,        ///< in order, and of equal keys from the front;
  kFuselineUnstable,      ///< in order, after sorting all;
  kFuselineTop,           ///< in order;
  kFuselineUnorderedTop,  ///< in any order;
  kFuselineSelect,        ///< with the greatest of them last.
} FuselineSortMethod;

/// A top of at most one in this many keys is found in one pass, with a heap.
enum { kFuselineHeapRatio = 64 };

/// Writes the positions of the `count` least of `length` integers of 4 or 8 `key_bytes` each, where
/// `count <= length`. Strides count elements. `scratch` has room for `4 * length` numbers, or
/// for `2 * count` if a top is found with a heap.
typedef void FuselineSort(const void* keys, int64_t key_bytes, int64_t key_stride, int64_t length,
                          int64_t* positions, int64_t position_stride, int64_t count,
                          int64_t* scratch, int64_t method);
FUSELINE_LINKAGE FuselineSort fuseline_sort;

/// Runs a kernel on one of the process's pools, with the threads of its context. The caller gets
/// the context's scratch memory, and each worker as much of its own. Only `fuseline_call` may lead
/// here.
void fuseline_launch(FuselineTask task, void* const* arguments, int64_t count, int64_t grain);

/// The state of one call. Generated code reads and writes these fields by their offsets.
typedef struct FuselineContext {
  void* arena FUSELINE_INITIALLY(nullptr);
  void* scratch FUSELINE_INITIALLY(nullptr);
  int64_t scratch_bytes FUSELINE_INITIALLY(0);
  void* const* constants FUSELINE_INITIALLY(nullptr);
  FuselineLaunch launch FUSELINE_INITIALLY(&fuseline_launch);
  int32_t threads FUSELINE_INITIALLY(1);

  /// The pool that the call uses, and if it has borrowed that, its number.
  FuselinePool* pool FUSELINE_INITIALLY(nullptr);
  int32_t pool_number FUSELINE_INITIALLY(0);

  /// The host's threads, while they wait for this call's jobs, and how many jobs it has shared.
  struct FuselineRegion* region FUSELINE_INITIALLY(nullptr);
  int64_t shared_jobs FUSELINE_INITIALLY(0);

  /// Set to 1 by the first check that fails, which alone then fills in the fields after it.
  int32_t failed FUSELINE_INITIALLY(0);
  int64_t failed_check FUSELINE_INITIALLY(0);
  int64_t failed_value FUSELINE_INITIALLY(0);
  int64_t failed_bound FUSELINE_INITIALLY(0);

  FuselineSort* sort FUSELINE_INITIALLY(&fuseline_sort);

  /// If there is one, it is asked after each large kernel and each iteration of a loop, and ends
  /// the call unless it returns 0.
  int (*is_interrupted)(void) FUSELINE_INITIALLY(nullptr);
} FuselineContext;

/// A plan's entry point. `arguments` points to the data of the inputs and then the outputs, and
/// `sizes` to the values of the size symbols. The result is 0, or 1 plus the index of the step
/// in which a check failed. The plan's `raises` are numbered on from there.
enum { kFuselineInterrupted = -1 };
typedef int32_t (*FuselineEntry)(FuselineContext* context, void* const* arguments,
                                 const int64_t* sizes);

// What follows uses the pools of the process, and is not part of a built model. Their workers start
// when they are first needed.

/// Calls `entry` with a fresh context, and gives back the pool that it has borrowed. If it
/// `expects_many_jobs`, the host's team is started once for all of them.
int32_t fuseline_call(FuselineEntry entry, FuselineContext* context, void* const* arguments,
                      const int64_t* sizes, int expects_many_jobs);

/// As `fuseline_share_work`, on at most `threads` threads and without scratch memory.
void fuseline_parallel_for(FuselineTask task, void* const* arguments, int64_t count, int64_t grain,
                           int32_t threads);

/// The host's own threads.
typedef struct FuselineTeam {
  int (*is_available)(void);

  /// Calls `member` on up to `threads` threads, each with its number and the caller as 0, and waits
  /// for them.
  void (*run)(void (*member)(void* data, int number), void* data, int threads);
} FuselineTeam;

/// Makes jobs run on `team` whenever that is available, in place of a pool's workers.
void fuseline_offer_team(const FuselineTeam* team);

#ifdef __cplusplus
}
#endif
