#include "formats/safetensors.h"
#include "fuzzing.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t count) {
  const auto tensors = read_or_refuse(fuseline::read_safetensors, {bytes, count});
  for (const auto& [name, tensor] : tensors.value_or(fuseline::NamedTensors())) touch(tensor);
  return 0;
}
