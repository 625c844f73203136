#pragma once

#include "loops/kernel_builder.h"

namespace fuseline::backend {

/// Transposes a square of vectors in place.
void transpose_lines(KernelBuilder& builder, std::vector<Register>& lines);

/// Copies `rows` runs of `columns` elements, at most `tile`, from `from` to `to`, where they become
/// columns. Whole tiles are written, so `to` must have room for them.
void copy_transposed(KernelBuilder& builder, const Strip& from, const Strip& to,
                     const IntExpr& rows, const IntExpr& columns, int tile);

/// Stores `parts` lane by lane in turn, as whole vectors from `start` on.
void store_interleaved(KernelBuilder& builder, int memory, const IntExpr& start,
                       const std::vector<Register>& parts, const Lanes& lanes);

}  // namespace fuseline::backend
