#pragma once

// The sums of one tile while they are in registers, which hold either vectors or blocks.

#include <memory>

#include "schedules/tile.h"

namespace fuseline::backend {

/// The rows of a `BlockGemm` that a tile has.
struct TileRows {
  IntExpr first;
  IntExpr first_sum;  ///< Where that one lies among the sums.
  int count;          ///< How many the registers hold.

  /// How many of those exist. Only a matrix instruction may have fewer than `count`.
  IntExpr used;
};

/// The sums start as zeros.
class TileRegisters {
 public:
  virtual ~TileRegisters() = default;

  /// Emits the innermost loop over K, which starts at the step `start` of the right matrix. `fetch`
  /// is told of each place in it.
  virtual void add_run(const Shape& outer, const IntExpr& start,
                       const KernelBuilder::LoopBody& fetch) = 0;

  /// Stores the sums, or adds them to those in memory.
  virtual void store() = 0;
};

std::unique_ptr<TileRegisters> vector_registers(KernelBuilder& builder, const Tile& tile,
                                                const BlockGemm& block, const TileRows& rows);
std::unique_ptr<TileRegisters> matrix_registers(KernelBuilder& builder, const Tile& tile,
                                                const BlockGemm& block, const TileRows& rows);

/// Puts a vector of sums at this row and column of the block's, or adds it there.
inline void store_sums(KernelBuilder& builder, const BlockGemm& block, const IntExpr& row,
                       int column, Register sums) {
  const Lanes lanes = Lanes::of(sums.lanes, sums.lanes);
  const IntExpr offset = row * block.sums.stride + column + lanes.variable;
  if (block.adds)
    sums = builder.apply(ScalarOp::kAdd, {sums, builder.load(block.sums, offset, lanes)});
  builder.store(block.sums, offset, sums, lanes);
}

inline Register load_vector(KernelBuilder& builder, const Strip& strip, const IntExpr& offset,
                            int count) {
  const Lanes lanes = Lanes::of(count, count);
  return builder.load(strip, offset + lanes.variable, lanes);
}

}  // namespace fuseline::backend
