#pragma once

#include <string>

#include "aot/model.h"
#include "aot/platform.h"
#include "aot/weights.h"

namespace fuseline::aot {

/// The C that surrounds a model's machine code. It refers to the model's tensors.
struct Sources {
  Sources(const BuiltModel& model, const std::string& name, const Platform& platform);

  std::string header;
  std::string library;  ///< It includes the header as `model.h`, and the runtime.
  std::string example;
  WeightImage weights;
  int64_t context_bytes = 0;
  int64_t stack_bytes = 0;
};

}  // namespace fuseline::aot
