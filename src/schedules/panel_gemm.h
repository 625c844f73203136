#pragma once

// A GEMM for a block of rows and a panel of columns:
//
//   for each block of K:
//     pack the right matrix's block, unless it was packed at compile time or can be read in place
//     multiply the tiles, and add them to the sums

#include "schedules/tile.h"

namespace fuseline::backend {

/// It belongs to the kernel that the emitter is building when it is made.
class PanelGemm {
 public:
  /// With a `convolution`, the left matrix is gathered from its input as the tiles go.
  PanelGemm(Emitter& emitter, const Gemm& gemm, IntExpr row, IntExpr column,
            const Convolution* convolution = nullptr);

  const Tile& tile() const { return tile_; }

  /// Each block of K is summed from zero, and then added to the sums of the blocks before it.
  IntExpr count_k_blocks() const { return product(k_blocks_); }

  /// Sets `sums` to the result over all of K. Only with a single block of K may there be an
  /// `around`.
  void multiply(const Scope& scope, const Span& rows, const Span& columns, const Strip& sums,
                const BlockGemm::Around& around = {});

  /// Sets `sums` to what one block of K contributes.
  void multiply_k_block(const Scope& scope, const Span& rows, const Span& columns,
                        const IntExpr& block, const Strip& sums);

  /// The block of the right matrix at `k` and `columns`, as rows of the tile's width.
  Strip right_block(const Scope& scope, const Span& k, const Span& columns);

 private:
  struct Panels {
    Packing packing;
    int memory;
  };

  Panels add_panels(const Packing& packing);
  Strip panel_at(const Panels& panels, const Scope& scope, const IntExpr& row,
                 const Span& columns) const;
  void gather_left(const Convolution& convolution);
  Tile choose_tile() const;
  void choose_k_blocks();
  void run_tiles(const Scope& scope, const Span& rows, const Span& columns, const IntExpr& block,
                 BlockGemm tiles);
  Strip left_row(const Scope& scope, const Shape& k);
  std::optional<IntExpr> left_stride() const;
  IntExpr right_stride(const IntExpr& axis) const;

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Gemm& gemm_;
  IntExpr row_;
  IntExpr column_;
  Tile tile_{};
  int64_t max_k_ = 0;  ///< The longest that a block of K may be.

  /// The left matrix's address is in terms of the row and of the axes that make up K.
  IntExpr address_;
  Shape k_axes_;
  std::vector<Bound> bounds_;
  int zeros_ = -1;

  /// A block of K takes all of the inner axes, or else `run_` steps of the innermost one.
  Shape k_blocks_;       ///< The number of blocks along each axis.
  Shape block_extents_;  ///< The extents of the axes within a block.
  int64_t run_ = 0;

  std::optional<Panels> weights_;
  std::optional<Panels> scales_;
};

/// How a GEMM of `rows` rows should fetch these panels.
PanelFetch choose_fetch(const Emitter& emitter, const Packing& packing, const Tile& tile,
                        const IntExpr& rows);

}  // namespace fuseline::backend
