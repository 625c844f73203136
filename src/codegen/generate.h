#pragma once

#include <string>
#include <vector>

#include "codegen/codegen.h"

namespace fuseline::codegen {

/// An object file for each of the plan's kernels, and then one for its entry point. Every kernel
/// has the name `kKernelName` in its own file; the entry point knows them by `kernel_name`.
std::vector<std::string> generate_separately(const loops::Plan& plan, const Shape& symbols,
                                             const Machine& machine);

/// An object file for an entry point that reports its steps.
std::string generate_reporting_entry(const loops::Plan& plan, const Shape& symbols,
                                     const Machine& machine);

}  // namespace fuseline::codegen
