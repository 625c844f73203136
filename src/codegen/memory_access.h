#pragma once

#include "codegen/vec.h"

namespace fuseline::codegen {

/// The elements that the lanes of a load or a store touch. Nothing else is ever read or written.
struct Access {
  DType dtype;
  int lanes;

  /// The first lane's element; or, if `stride` is 0, a vector with every lane's.
  llvm::Value* pointer;
  int64_t stride;

  /// An int64: how many lanes are active.
  llvm::Value* active;
};

/// Idle lanes are zero.
llvm::Value* load(Builder& builder, const Access& access);
void store(Builder& builder, const Access& access, llvm::Value* value);

llvm::Type* stored_type(Builder& builder, DType dtype, int lanes = 1);

/// The vector 0, `step`, 2 `step`, ... of `dtype`.
llvm::Value* ramp(Builder& builder, DType dtype, int lanes, int64_t step = 1);

}  // namespace fuseline::codegen
