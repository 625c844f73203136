#pragma once

// The way from a plan to machine code. This header, unlike most others here, needs no LLVM.

#include <string>
#include <string_view>
#include <vector>

#include "codegen/machine.h"
#include "plan/plan.h"

namespace fuseline::codegen {

inline constexpr std::string_view kEntryName = "fuseline_entry";

enum class Format : uint8_t {
  /// For `LoadedCode`: an object file for each kernel, and then one for the entry point. They come
  /// from the cache, or are compiled side by side on the target's cores.
  kObjectPerKernel,

  kObject,  ///< One file for a linker. Its only global symbol, which is hidden, is the entry point.
  kAssembly,
  kLlvm,
};

struct Output {
  Format format;
  Shape symbols;  ///< The array of sizes that the entry point takes holds their values.
  std::string entry_name{kEntryName};
};

struct Code {
  std::vector<std::string> files;
  int64_t stack_bytes = 0;  ///< For `kObject`, the most that its functions take at once.

  /// A line with the size of each file.
  std::string str() const;
};

Code generate(const backend::Plan& plan, const Machine& machine, const Output& output);

/// An object file for an entry point that reports its steps.
std::string generate_reporting_entry(const backend::Plan& plan, const Shape& symbols,
                                     const Machine& machine);

}  // namespace fuseline::codegen
