#pragma once

// The matrix rows of `target/dot_products.cpp`: as instructions, and by their meaning.

#include <map>

#include "codegen/vec.h"

namespace fuseline::codegen {

/// The numbered registers of one kernel's matrix instruction. A register holds a block, row after
/// row. That of the right matrix is interleaved, as in a packed panel.
///
/// AMX's registers are not left to LLVM 19, which can allocate one that it has not configured. Any
/// other is a variable.
class MatrixUnit {
 public:
  struct Block {
    llvm::Value* pointer;
    llvm::Value* stride_bytes;
    int rows;
    llvm::Type* row_type;
  };

  /// The builder must be at the start of the kernel, and for `release` at its end.
  MatrixUnit(Builder& builder, const backend::DotProduct& dot);
  void release();

  void zero(int sums);
  void load(int number, const Block& block);
  void multiply(int sums, int left, int right);
  void store(int sums, const Block& block);

 private:
  llvm::Value* variable(int number);
  llvm::Value* row_address(const Block& block, int row);
  llvm::Value* load_rows(const Block& block, int first, int count);
  void multiply_by_meaning(int sums, int left, int right);

  Builder& builder_;
  const backend::DotProduct& dot_;
  bool is_amx_;
  llvm::Type* sums_type_;
  std::map<int, llvm::Value*> variables_;
};

}  // namespace fuseline::codegen
