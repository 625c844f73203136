#pragma once

// A contraction for a block of rows and a panel of columns:
//
//   for each block of the depth:
//     pack the right matrix's block, unless it was packed at compile time or can be read in place
//     multiply the tiles, and add them to the sums

#include "loops/tile.h"

namespace fuseline::loops {

class PanelProduct {
 public:
  /// With a `convolution`, the left matrix is gathered from its input as the tiles go.
  PanelProduct(Emitter& emitter, const Contraction& product, IntExpr row, IntExpr column,
               DType dtype, const Convolution* convolution = nullptr);

  const Tile& tile() const { return tile_; }

  /// Whether the depth is one block, so that each tile is done in one go and may have an `around`.
  bool is_shallow() const;

  void multiply(const Scope& scope, const Span& rows, const Span& columns, const Strip& sums,
                const BlockProduct::Around& around = {});

  /// The block of the right matrix at `layers` and `columns`, as rows of the tile's width.
  Strip right_block(const Scope& scope, const Span& layers, const Span& columns);

  /// The most layers that a block may have.
  static constexpr int64_t kMaxLayers = 640;

 private:
  void gather_left(const Convolution& convolution);
  Strip left_row(const Scope& scope, const Shape& depth);
  IntExpr right_stride(const IntExpr& axis) const;

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Contraction& product_;
  IntExpr row_;
  IntExpr column_;
  Tile tile_;

  /// The left matrix: its address in terms of the row and these axes, which make up the depth.
  IntExpr address_;
  Shape depth_;
  std::vector<Bound> bounds_;
  int zeros_ = -1;

  std::optional<Tensor> packed_;
  int packed_memory_ = -1;
};

/// Whether weights are too large to be expected in L2.
bool is_worth_prefetching(const Tensor& weights);

}  // namespace fuseline::loops
