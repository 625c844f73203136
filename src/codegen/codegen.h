#pragma once

// The way from a plan to machine code. This header, unlike the others here, needs no LLVM.

#include <memory>
#include <string>

#include "loops/plan.h"
#include "runtime/runtime.h"

namespace fuseline::codegen {

/// The processor that code is generated for.
struct Machine {
  std::string cpu;
  std::string features;
  loops::Target target;
  bool has_avx512;

  /// This one, held to the instruction set that `FUSELINE_ISA` names if that is set. Throws
  /// `Unsupported` on an x86 processor without AVX2, FMA and F16C.
  static Machine host();
};

enum class Format : uint8_t { kObject, kAssembly, kLlvm };

/// The plan's kernels and entry point, whose array of sizes holds the values of `symbols`.
std::string generate(const loops::Plan& plan, const Shape& symbols, const Machine& machine,
                     Format format);

/// An object file from `generate`, loaded into this process for as long as the object lives.
class LoadedCode {
 public:
  explicit LoadedCode(const std::string& object);
  ~LoadedCode();

  runtime::Entry entry() const { return entry_; }

 private:
  struct Memory;
  std::unique_ptr<Memory> memory_;
  runtime::Entry entry_;
};

}  // namespace fuseline::codegen
