#pragma once

// The rows of `target/dot_products.cpp`: as instructions, and by their meaning.

#include "codegen/vec.h"

namespace fuseline::codegen {

/// Adds to a whole register of `sums` by a row for vectors. The operands come in pairs: a few
/// elements of the left matrix, and a vector of the right one.
Vec dot_product(const backend::DotProduct& dot, const Vec& sums, const std::vector<Vec>& operands);

/// Rows in memory that a matrix instruction takes or gives. In a register they follow each other.
struct Block {
  llvm::Value* pointer;
  llvm::Value* stride_bytes;
  int rows;
  llvm::Type* row_type;
};

llvm::Value* load_block(Builder& builder, const backend::DotProduct& dot, const Block& block);
void store_block(const backend::DotProduct& dot, const Block& block, const Vec& sums);

/// Adds to a block of `sums` by a row for matrices. `right` is interleaved, as in a packed panel.
Vec matrix_product(const backend::DotProduct& dot, const Vec& sums, const Vec& left,
                   const Vec& right);

}  // namespace fuseline::codegen
