#pragma once

// Code for a linker. This header needs no LLVM.

#include <string>
#include <vector>

#include "codegen/codegen.h"

namespace fuseline::codegen {

struct PlanObject {
  std::string bytes;
  int64_t stack_bytes;  ///< The most that its own functions take at once.
};

/// The plan as an object file. Its one global symbol, which is hidden, is the entry point.
PlanObject generate_object(const loops::Plan& plan, const Shape& symbols, const Machine& machine,
                           const std::string& entry_name);

/// A static library, with an index, of the object files at `paths`.
std::string make_archive(const std::vector<std::string>& paths);

}  // namespace fuseline::codegen
