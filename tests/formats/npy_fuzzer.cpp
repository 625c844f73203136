#include "formats/npy.h"
#include "fuzzing.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t count) {
  if (const auto tensor = read_or_refuse(fuseline::read_npy, {bytes, count})) touch(*tensor);
  return 0;
}
