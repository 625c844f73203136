#include "support/stack.h"

#include <pthread.h>
#include <unistd.h>

#include <cstring>
#include <exception>

#include "fuseline/support/error.h"

namespace fuseline {
namespace {

constexpr size_t kEnoughBytes = size_t{2} << 20;
constexpr size_t kLargeBytes = size_t{16} << 20;

bool has_small_stack() {
  // The main thread's stack grows as needed, and asking for its size reads a file.
  pthread_attr_t attributes;
  if (gettid() == getpid() || pthread_getattr_np(pthread_self(), &attributes) != 0) return false;
  size_t bytes = 0;
  pthread_attr_getstacksize(&attributes, &bytes);
  pthread_attr_destroy(&attributes);
  return bytes < kEnoughBytes;
}

struct Job {
  const std::function<void()>& work;
  std::exception_ptr error;
};

void* run_job(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  try {
    job.work();
  } catch (...) {
    job.error = std::current_exception();
  }
  return nullptr;
}

}  // namespace

void with_large_stack(const std::function<void()>& work) {
  if (!has_small_stack()) return work();
  Job job{work};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kLargeBytes);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run_job, &job);
  pthread_attr_destroy(&attributes);
  require<ExecutionError>(error == 0, "cannot start a thread to compile on: {}",
                          std::strerror(error));
  pthread_join(thread, nullptr);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace fuseline
