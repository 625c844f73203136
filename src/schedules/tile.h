#pragma once

// The register tile that GEMMs, convolutions and attention share:
//
//   for each tile of rows:
//     for each step along K:
//       load a row of the right matrix, and multiply it by an element of each row of the left one
//       (a dot product of narrow operands takes several steps at once)
//     store the tile, or add it to the sums

#include "schedules/emitter.h"

namespace fuseline::backend {

/// A tile of `rows` by `vectors` registers of `lanes` lanes. It depends on the columns alone, so
/// plans for other numbers of rows can share packed weights.
struct Tile {
  DotProduct dot;
  int lanes;
  int vectors;
  int rows;
  int last_lanes;  ///< Half of `lanes` if that covers all columns; the rest of the sums is not set.

  /// Each place in the right matrix holds two steps along K, in its low and its high half.
  bool has_halves = false;

  static Tile choose(const Target& target, const DotProduct& dot, const IntExpr& columns,
                     bool has_halves = false);

  DType dtype() const { return dot.sums; }
  int width() const { return lanes * vectors; }

  /// How many neighbours along K lie together in a packed panel, and how many a step takes.
  int interleave() const { return dot.interleave() * (has_halves ? 2 : 1); }
  int k_step() const { return std::max(dot.k_step, interleave()); }

  /// The halves of integers are of 4 bits, so each element of a panel is two steps.
  bool has_nibbles() const { return has_halves && !is_floating(dot.sums); }
  int steps_per_element() const { return has_nibbles() ? 2 : 1; }
};

/// How packed weights are brought in. Each block of them follows the last in memory.
enum class PanelFetch : uint8_t {
  kNone,       ///< They can be expected in L2.
  kNextBlock,  ///< The tiles of one block fetch the next.
  kStream,     ///< One tile reads them once, so they pass by the caches and leave those to others.
};

/// A block of rows, times a block of K, for the width of one tile.
struct BlockGemm {
  IntExpr rows;
  IntExpr all_rows;  ///< The number of rows in the whole matrix.

  /// The rows that were cut into blocks, if those are not all. Only their last block may end in a
  /// part of a tile.
  std::optional<IntExpr> cut_rows;

  /// The extents of the loops over K, outermost first.
  Shape k;

  /// A row of the left matrix along the innermost of those loops, given the values of the others.
  std::function<Strip(const IntExpr& row, const Shape& outer)> left;

  std::optional<IntExpr> left_stride;  ///< From each row to the next, if that is known.

  Strip right;
  std::optional<Strip> scales;  ///< For weights of 4 bits, a row for each group of steps.
  Strip sums;
  bool adds = false;  ///< To what the sums hold.

  PanelFetch fetch = PanelFetch::kNone;

  /// If it is set, `sums` holds one tile at a time. This gets the tile's first row and their
  /// number, and a function that computes it.
  using Around = std::function<void(const IntExpr&, const IntExpr&, const std::function<void()>&)>;
  Around around;
};

void multiply(Emitter& emitter, const Tile& tile, const BlockGemm& block);

/// Sets `rows` rows of `strip`, for the tile's width, to what `source` gives for a row and a
/// column.
void fill(KernelBuilder& builder, const Tile& tile, const Strip& strip, const IntExpr& rows,
          const std::function<Register(const IntExpr&, int)>& source);
void fill_with_zeros(KernelBuilder& builder, const Tile& tile, const Strip& strip,
                     const IntExpr& rows);

}  // namespace fuseline::backend
