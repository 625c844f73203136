#include "fuseline/executor/precision.h"

#include "fuseline/support/error.h"

namespace fuseline {

Precision precision_named(std::string_view name) {
  if (name == "bfloat16") return Precision::kBFloat16;
  if (name == "int8") return Precision::kInt8;
  require(name == "int4", "the precision must be 'bfloat16', 'int8' or 'int4', not '{}'", name);
  return Precision::kInt4;
}

}  // namespace fuseline
