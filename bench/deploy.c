// Runs a built `model` for deploy.py: `deploy THREADS SECONDS [SIZE]`, with the bytes of the inputs
// on the standard input. It writes those of the first output, or else the median seconds of a run.

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

enum { kMostRuns = 1000000 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int compare(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static void* buffer(const model_tensor* tensor) {
  return aligned_alloc(64, (tensor->bytes + 63) / 64 * 64);
}

int main(int count, char** words) {
  const double seconds = atof(words[2]);
  const int64_t size = count > 3 ? atoll(words[3]) : 0;
  const void* inputs[MODEL_INPUT_COUNT];
  model_tensor tensor;
  for (int index = 0; model_describe_input(index, &size, &tensor) == MODEL_SUCCESS; ++index) {
    void* data = buffer(&tensor);
    if (fread(data, 1, tensor.bytes, stdin) != tensor.bytes) return 1;
    inputs[index] = data;
  }

  model_context* context;
  if (model_describe_output(0, &size, &tensor) || model_create(&context, atoi(words[1]))) return 1;
  void* output = buffer(&tensor);
  if (model_run_arrays(context, &size, inputs, &output)) return 1;
  if (seconds == 0) return fwrite(output, 1, tensor.bytes, stdout) != tensor.bytes;

  static double times[kMostRuns];
  int runs = 0;
  for (double total = 0; (total < seconds || runs < 5) && runs < kMostRuns;
       total += times[runs++]) {
    const double start = now();
    model_run_arrays(context, &size, inputs, &output);
    times[runs] = now() - start;
  }
  qsort(times, runs, sizeof *times, compare);
  printf("%g\n", times[runs / 2]);
  return 0;
}
