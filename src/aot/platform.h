#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "codegen/machine.h"
#include "fuseline/aot/build.h"

namespace fuseline::aot {

/// What a model is built for, and the C compiler that builds for it.
class Platform {
 public:
  explicit Platform(const BuildOptions& options);

  /// Runs the C compiler. Throws `ExecutionError`, with what it said, if it fails.
  void run_compiler(const std::vector<std::string>& arguments) const;

  std::string_view target;

  /// The library has code for each, and uses the first that the processor can run.
  std::vector<codegen::Machine> machines;
  std::string requirement;  ///< What the last asks of a processor, in words.

 private:
  std::vector<std::string> compiler_;
};

}  // namespace fuseline::aot
