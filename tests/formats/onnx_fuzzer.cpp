#include "formats/onnx.h"
#include "fuzzing.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t count) {
  if (fuseline::is_onnx({bytes, count})) fuseline::check_model({bytes, count});
  return 0;
}
