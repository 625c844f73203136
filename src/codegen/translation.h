#pragma once

#include <llvm/IR/LLVMContext.h>

#include <string>

#include "codegen/generate.h"
#include "codegen/vec.h"

namespace fuseline::codegen {

/// A module that shares nothing with any other, so that each can have a thread of its own.
class TranslationUnit {
 public:
  explicit TranslationUnit(const Machine& machine);

  Builder& builder() { return builder_; }

  /// All that the module holds, as bytes.
  std::string bitcode() const;

  /// Optimises the module, and writes it out.
  std::string translate(Format format);

 private:
  const Machine& machine_;
  llvm::LLVMContext context_;
  llvm::Module module_;
  Builder builder_;
};

}  // namespace fuseline::codegen
