// Lists the objects in a picture, by the detector that `detect_objects.py` builds. The picture's
// bytes come from the standard input, row by row: `detect_objects WIDTH HEIGHT < picture.rgb`.

#include <stdio.h>
#include <stdlib.h>

#include "detector.h"

static const char* const kLabels[] = {
#include "labels.h"
};

// Each buffer has room for the most that the library may put there.
static uint8_t pixels[DETECTOR_IN_PIXELS_ELEMENTS];
static float boxes[DETECTOR_OUT_BOXES_ELEMENTS];
static float scores[DETECTOR_OUT_SCORES_ELEMENTS];
static int64_t labels[DETECTOR_OUT_LABELS_ELEMENTS];

int main(int count, char** words) {
  const int64_t width = count == 3 ? atoi(words[1]) : 0;
  const int64_t height = count == 3 ? atoi(words[2]) : 0;
  const int64_t bytes = (int64_t)fread(pixels, 1, sizeof pixels, stdin);
  if (bytes % 3 != 0 || bytes / 3 != width * height) {
    fprintf(stderr, "it takes a width, a height, and three bytes for each pixel\n");
    return 2;
  }

  detector_context* context;
  const detector_status status = detector_create(&context, 0);
  if (status != DETECTOR_SUCCESS) {
    fprintf(stderr, "%s\n", detector_status_text(status));
    return 1;
  }
  if (detector_run(context, height, width, pixels, boxes, scores, labels) != DETECTOR_SUCCESS) {
    fprintf(stderr, "%s\n", detector_message(context));
    return 1;
  }

  // The first dimension of each output is the number of objects, which only the run could tell.
  const int64_t found = detector_output_size(context, 0, 0);
  for (int64_t index = 0; index < found; ++index) {
    const float* box = &boxes[4 * index];
    printf("%s (%.2f) from %.0f, %.0f to %.0f, %.0f\n", kLabels[labels[index]], scores[index],
           box[0], box[1], box[2], box[3]);
  }
  detector_destroy(context);
  return 0;
}
