#pragma once

// What generated code sees of its host. This folder needs only libc and pthreads.

#include <cstdint>

namespace fuseline::runtime {

/// Runs the items `[begin, end)` of a kernel.
using Task = void (*)(void* const* arguments, int64_t begin, int64_t end);

constexpr int kMaxThreads = 256;

/// Runs `task` over `[0, count)` on at most `threads` threads, the caller among them, in pieces of
/// at least `grain` items. Work of one piece, and work that finds the pool busy with another call,
/// stays on the caller. Workers take the caller's floating-point mode.
void parallel_for(Task task, void* const* arguments, int64_t count, int64_t grain, int32_t threads);

/// The processors that this process may use, by its affinity mask and its cgroup's quota.
int default_thread_count();

/// The state of one call. Generated code reads and writes these fields by their offsets.
struct Context {
  void* arena = nullptr;
  void* const* constants = nullptr;
  decltype(&parallel_for) launch = &parallel_for;
  int32_t threads = 1;

  /// Set to 1 by the first check that fails, which alone then fills in the fields after it.
  int32_t failed = 0;
  int64_t failed_check = 0;
  int64_t failed_value = 0;
  int64_t failed_bound = 0;
};

/// A plan's entry point. `arguments` points to the data of the inputs and then the outputs, and
/// `sizes` to the values of the size symbols. The result is 0, or 1 plus the index of the step
/// in which a check failed.
using Entry = int32_t (*)(Context* context, void* const* arguments, const int64_t* sizes);

}  // namespace fuseline::runtime
