// Holds the C interface to its promises, with the models `sum` and `wide` of test_build_files.py.
// The linker sends the libraries' calls of `aligned_alloc` and `pthread_create` here first.

#include <assert.h>
#include <dirent.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "sum.h"
#include "wide.h"

static int allocations_left = 1000;
static int threads_left = 1000;

void* __real_aligned_alloc(size_t, size_t);
void* __wrap_aligned_alloc(size_t alignment, size_t bytes) {
  return allocations_left-- > 0 ? __real_aligned_alloc(alignment, bytes) : NULL;
}

int __real_pthread_create(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*);
int __wrap_pthread_create(pthread_t* id, const pthread_attr_t* how, void* (*body)(void*),
                          void* on) {
  return threads_left-- > 0 ? __real_pthread_create(id, how, body, on) : 1;
}

/// A thread that has been joined may be listed for a moment longer.
static int has_threads(int wanted) {
  for (int tries = 0; tries < 5000; ++tries, usleep(1000)) {
    DIR* folder = opendir("/proc/self/task");
    int count = -2;
    while (readdir(folder)) ++count;
    closedir(folder);
    if (count == wanted) return 1;
  }
  return 0;
}

/// `sum` adds its input to its state, which starts as 1, 2, and returns that.
static void* accumulate(void* step) {
  sum_context* context;
  assert(sum_create(&context, 1) == SUM_SUCCESS);
  const float x[2] = {*(float*)step, 0};
  float y[2];
  for (int round = 1; round <= 1000; ++round)
    assert(sum_run(context, x, y) == SUM_SUCCESS && y[0] == 1 + round * x[0] && y[1] == 2);
  sum_destroy(context);
  return NULL;
}

/// `wide` doubles its input.
static void run_wide(wide_context* context) {
  static float x[WIDE_IN_X_ELEMENTS];
  static float y[WIDE_OUT_0_ELEMENTS];
  for (int index = 0; index < WIDE_DIM_N_MAX; ++index) x[index] = index, y[index] = -1;
  assert(wide_run(context, WIDE_DIM_N_MAX, x, y) == WIDE_SUCCESS);
  for (int index = 0; index < WIDE_DIM_N_MAX; ++index) assert(y[index] == 2 * index);
}

static void contexts_are_independent(void) {
  pthread_t threads[3];
  float steps[3] = {1, 2, 3};
  for (int index = 0; index < 3; ++index)
    pthread_create(&threads[index], 0, accumulate, &steps[index]);
  for (int index = 0; index < 3; ++index) pthread_join(threads[index], NULL);
}

static void threads_belong_to_their_context(void) {
  wide_context* context;
  assert(wide_create(&context, 4) == WIDE_SUCCESS && has_threads(4));
  run_wide(context);
  int ending;
  if (fork() == 0) run_wide(context), wide_destroy(context), _exit(0);
  assert(wait(&ending) > 0 && ending == 0);
  wide_destroy(context);
  assert(has_threads(1));

  threads_left = 2;
  assert(wide_create(&context, 4) == WIDE_ERROR_THREADS && !context && has_threads(1));
}

static void mistakes_are_errors(void) {
  static char memory[WIDE_CONTEXT_BYTES];
  wide_context* context;
  float x[8] = {0};
  wide_tensor tensor;
  assert(wide_create(NULL, 1) == WIDE_ERROR_ARGUMENT);
  assert(wide_create(&context, -1) == WIDE_ERROR_ARGUMENT);
  assert(wide_create_in(&context, 1, memory, sizeof memory - 1) == WIDE_ERROR_MEMORY);
  assert(wide_run(NULL, 4, x, x + 4) == WIDE_ERROR_ARGUMENT);
  assert(wide_describe_input(0, NULL, &tensor) == WIDE_ERROR_ARGUMENT);
  assert(wide_describe_output(1, (int64_t[]){4}, &tensor) == WIDE_ERROR_ARGUMENT);
  assert(wide_describe_output(0, (int64_t[]){-1}, &tensor) == WIDE_ERROR_SIZES);
  wide_destroy(NULL);

  assert(wide_create_in(&context, 1, memory, sizeof memory) == WIDE_SUCCESS);
  assert(wide_run(context, 4, x, x + 3) == WIDE_ERROR_ARGUMENT);
  assert(!strcmp(wide_message(context), "output0 overlaps x"));
  assert(wide_run(context, 4, NULL, x) == WIDE_ERROR_ARGUMENT);
  assert(!strcmp(wide_message(context), "x is null"));
  assert(wide_run(context, 0, NULL, NULL) == WIDE_SUCCESS);
  assert(wide_run(context, 4, x, x + 4) == WIDE_SUCCESS && !*wide_message(context));
}

/// From here on nothing can be allocated, and nearly any system call ends the process.
static void one_thread_needs_nothing(void) {
  static char memory[1 + WIDE_CONTEXT_BYTES];
  wide_context* context;
  allocations_left = 0;
  assert(wide_create(&context, 1) == WIDE_ERROR_MEMORY);
  prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT);
  assert(wide_create_in(&context, 1, memory + 1, WIDE_CONTEXT_BYTES) == WIDE_SUCCESS);
  run_wide(context);
  assert(wide_run(context, -1, NULL, NULL) == WIDE_ERROR_SIZES);
  wide_reset(context);
  wide_destroy(context);
  syscall(SYS_exit, 0);
}

int main(void) {
  contexts_are_independent();
  threads_belong_to_their_context();
  mistakes_are_errors();
  one_thread_needs_nothing();
}
