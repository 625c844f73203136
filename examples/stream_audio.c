// Sends mono float32 samples from the standard input through the effect that `stream_audio.py`
// builds, a block at a time: `stream_audio FRAMES < in.raw > out.raw`.

#include <stdio.h>
#include <stdlib.h>

#include "effect.h"

// Nothing is allocated: the context and the buffers have their sizes from the header.
static char memory[EFFECT_CONTEXT_BYTES];
static float input[EFFECT_IN_SAMPLES_ELEMENTS];
static float output[EFFECT_OUT_0_ELEMENTS];

int main(int count, char** words) {
  const int block = count > 1 ? atoi(words[1]) : 64;
  if (block < 1 || block > EFFECT_DIM_FRAMES_MAX) {
    fprintf(stderr, "a block has 1 to %d frames\n", EFFECT_DIM_FRAMES_MAX);
    return 2;
  }

  effect_context* context;
  const effect_status status = effect_create_in(&context, 1, memory, sizeof memory);
  if (status != EFFECT_SUCCESS) {
    fprintf(stderr, "%s\n", effect_status_text(status));
    return 1;
  }

  // A run on silence brings the code, the weights and the context into memory, so that the first
  // real block waits for none of them. The reset then forgets it.
  effect_run(context, EFFECT_DIM_FRAMES_MAX, input, output);
  effect_reset(context);

  for (size_t frames; (frames = fread(input, sizeof *input, block, stdin)) > 0;) {
    // This call is all that an audio callback would make.
    if (effect_run(context, frames, input, output) != EFFECT_SUCCESS) {
      fprintf(stderr, "%s\n", effect_message(context));
      return 1;
    }
    fwrite(output, sizeof *output, frames, stdout);
  }
  effect_destroy(context);
  return 0;
}
