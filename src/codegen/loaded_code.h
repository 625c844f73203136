#pragma once

#include <memory>

#include "codegen/generate.h"
#include "runtime/runtime.h"

namespace fuseline::codegen {

/// A plan's code, in this process for as long as the object lives.
class LoadedCode {
 public:
  /// `code` must have the format `kObjectPerKernel`.
  explicit LoadedCode(const Code& code);

  /// Another entry point to the kernels of `original`, which must outlive it. It calls `listener`
  /// after each step. The plan's kernels need no bodies.
  LoadedCode(const LoadedCode& original, const backend::Plan& plan, const Shape& symbols,
             const Machine& machine, void (*listener)(runtime::Context*, int32_t step));
  ~LoadedCode();

  runtime::Entry entry() const { return entry_; }

 private:
  struct Memory;
  std::unique_ptr<Memory> memory_;
  runtime::Entry entry_;
};

}  // namespace fuseline::codegen
