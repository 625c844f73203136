// Serves a built library over its standard streams: `host LIBRARY NAME THREADS`. Each buffer ends
// at a page that cannot be touched, and runs get no more stack than the library asks for.
//
// It first writes the status of creating a context, and the sizes, each as a length and a name.
// A request is a word: 0 resets, 1 seeds with the next word, and 2 runs with the sizes and the
// inputs that follow, each with its length in front. The answer to a run is the status, the
// message, and unless it failed, each input and output as its dtype, rank, shape and data.

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { kMost = 512 };

typedef struct Size {
  const char* name;
  int64_t min;
  int64_t max;
} Size;

typedef struct Tensor {
  const char* name;
  int dtype;
  int is_written;
  size_t bytes;
  size_t max_bytes;
  int rank;
  int64_t shape[64];
} Tensor;

typedef int Describe(int, const int64_t*, Tensor*);
typedef int Run(void*, const int64_t*, void* const*, void* const*);

static void* library;
static const char* model;
static void* context;
static int64_t sizes[kMost];
static void* inputs[kMost];
static void* outputs[kMost];
static Run* run_arrays;
static int status;

static void* find(const char* function) {
  char name[256];
  snprintf(name, sizeof name, "%s_%s", model, function);
  void* found = dlsym(library, name);
  if (!found) abort();
  return found;
}

static int64_t get(void) {
  int64_t word;
  if (fread(&word, sizeof word, 1, stdin) != 1) exit(0);
  return word;
}

static void put(int64_t word) { fwrite(&word, sizeof word, 1, stdout); }

static void put_bytes(const void* data, size_t bytes) {
  put((int64_t)bytes);
  fwrite(data, 1, bytes, stdout);
}

/// Memory full of NaN, that starts or ends at a page that cannot be touched.
static char* fenced(size_t bytes, int at_start) {
  const size_t page = getpagesize();
  const size_t whole = (bytes + page - 1) / page * page;
  char* start = mmap(NULL, whole + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) abort();
  if (whole > 0 && mprotect(start + page, whole, PROT_READ | PROT_WRITE) != 0) abort();
  memset(start + page, 0xFF, whole);
  return start + page + (at_start ? 0 : whole - bytes);
}

static void run(void) { status = run_arrays(context, sizes, inputs, outputs); }

/// Gives the output number `index` the sizes that the last run has left it with.
static void shrink(int index, Tensor* tensor) {
  int64_t (*output_size)(const void*, int, int) = find("output_size");
  for (int dim = 0; dim < tensor->rank; ++dim) {
    const int64_t size = output_size(context, index, dim);
    if (size < 0 || size > tensor->shape[dim]) abort();
    if (size < tensor->shape[dim]) tensor->bytes = tensor->bytes / tensor->shape[dim] * size;
    tensor->shape[dim] = size;
  }
}

static void put_tensors(Describe* describe, void* const* buffers) {
  Tensor tensor;
  int count = 0;
  while (describe(count, sizes, &tensor) == 0) ++count;
  put(count);
  for (int index = 0; index < count; ++index) {
    describe(index, sizes, &tensor);
    if (tensor.bytes > tensor.max_bytes) abort();
    if (buffers == outputs) shrink(index, &tensor);
    put(tensor.dtype);
    put_bytes(tensor.shape, tensor.rank * sizeof(int64_t));
    put_bytes(buffers[index], tensor.bytes);
  }
}

static void serve_run(int size_count, stack_t stack) {
  for (int index = 0; index < size_count; ++index) sizes[index] = get();
  for (int64_t index = 0, count = get(); index < count; ++index) {
    const size_t bytes = get();
    inputs[index] = fenced(bytes, 0);
    if (fread(inputs[index], 1, bytes, stdin) != bytes) abort();
  }
  Describe* describe_output = find("describe_output");
  Tensor tensor;
  for (int index = 0; describe_output(index, sizes, &tensor) == 0; ++index)
    outputs[index] = fenced(tensor.bytes, 0);

  ucontext_t outside;
  ucontext_t inside;
  getcontext(&inside);
  inside.uc_stack = stack;
  inside.uc_link = &outside;
  makecontext(&inside, run, 0);
  swapcontext(&outside, &inside);

  const char* message = ((const char* (*)(void*))find("message"))(context);
  put(status);
  put_bytes(message, strlen(message));
  if (status != 0) return;
  put_tensors(find("describe_input"), inputs);
  put_tensors(describe_output, outputs);
}

int main(int count, char** words) {
  if (count != 4 || !(library = dlopen(words[1], RTLD_NOW))) return 2;
  model = words[2];
  run_arrays = find("run_arrays");
  const size_t bytes = ((size_t (*)(void))find("context_bytes"))();
  const size_t stack_bytes = ((size_t (*)(void))find("stack_bytes"))();
  const stack_t stack = {.ss_sp = fenced(stack_bytes, 1), .ss_size = stack_bytes};
  put(((int (*)(void**, int, void*, size_t))find("create_in"))(&context, atoi(words[3]),
                                                               fenced(bytes, 0), bytes));

  int size_count = 0;
  for (Size size; ((int (*)(int, Size*))find("describe_size"))(size_count, &size) == 0;) {
    put_bytes(size.name, strlen(size.name));
    ++size_count;
  }
  put(0);

  while (fflush(stdout) == 0) {
    const int64_t request = get();
    if (request == 0) ((void (*)(void*))find("reset"))(context);
    if (request == 1) ((void (*)(void*, uint64_t))find("seed"))(context, get());
    if (request == 2) serve_run(size_count, stack);
  }
  return 1;
}
