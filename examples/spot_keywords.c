// Names the word in each second of sound, by the model that `spot_keywords.py` builds. The sound
// comes from the standard input, as 16-bit mono samples at 22,050 Hz.

#include <stdio.h>

#include "spotter.h"

static const char* const kWords[] = {"yes", "no", "stop", "go"};

static int16_t samples[SPOTTER_IN_SAMPLES_ELEMENTS];
static float odds[SPOTTER_OUT_ODDS_ELEMENTS];

int main(void) {
  spotter_context* context;
  const spotter_status status = spotter_create(&context, 1);
  if (status != SPOTTER_SUCCESS) {
    fprintf(stderr, "%s\n", spotter_status_text(status));
    return 1;
  }

  for (int second = 0; fread(samples, sizeof samples, 1, stdin) == 1; ++second) {
    if (spotter_run(context, samples, odds) != SPOTTER_SUCCESS) {
      fprintf(stderr, "%s\n", spotter_message(context));
      return 1;
    }
    for (size_t word = 0; word < sizeof kWords / sizeof *kWords; ++word) {
      if (odds[word] > 0.5f) printf("%d s: %s (%.2f)\n", second, kWords[word], odds[word]);
    }
  }
  spotter_destroy(context);
  return 0;
}
