#include "openmp.h"

#include <dlfcn.h>
#include <pthread.h>

#include <utility>

#include "runtime/runtime.h"

namespace fuseline::python {
namespace {

/// GCC's interface to OpenMP, which the runtimes of LLVM and Intel have too.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  int (*thread_number)() = nullptr;
};

constinit OpenMp openmp;
constinit thread_local bool is_sharing = false;

// In the child of a fork, GCC's runtime waits for threads that are no longer there.
constinit bool is_child = false;
const int fork_watch = pthread_atfork(nullptr, nullptr, [] { is_child = true; });

int is_team_available() { return is_sharing && !is_child; }

void run_team(void (*member)(void*, int), void* data, int threads) {
  auto body = [&] { member(data, openmp.thread_number()); };
  openmp.parallel([](void* given) { (*static_cast<decltype(body)*>(given))(); }, &body, threads, 0);
}

constexpr FuselineTeam kTeam{is_team_available, run_team};

/// A process may hold several runtimes, so the names are looked up from PyTorch's library.
bool find_openmp() {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library || fork_watch != 0) return false;
  openmp = {reinterpret_cast<decltype(openmp.parallel)>(dlsym(library, "GOMP_parallel")),
            reinterpret_cast<int (*)()>(dlsym(library, "omp_get_thread_num"))};
  if (!openmp.parallel || !openmp.thread_number) return false;
  fuseline_offer_team(&kTeam);
  return true;
}

bool has_openmp() {
  static const bool is_found = find_openmp();
  return is_found;
}

}  // namespace

OnPyTorchThreads::OnPyTorchThreads(bool applies)
    : before_(std::exchange(is_sharing, applies && has_openmp())) {}

OnPyTorchThreads::~OnPyTorchThreads() { is_sharing = before_; }

}  // namespace fuseline::python
