// Nests with a matrix product, or a convolution taken as one:
//
//   for each block of rows and panel of columns, in parallel:
//     multiply them, into the sums
//     for each row: for each vector of the sums: compute what follows the product, and store
//
// With little depth, the memory that follows the product takes as long as the product. Then each
// tile is finished at once, while that memory is fetched for the next.

#include "loops/panel_product.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::loops {
namespace {

/// A block of the left matrix should stay in L2 from panel to panel. If each block must pack the
/// panels anew, it is better that there are few.
constexpr int64_t kMaxBlockRows = 208;
constexpr int64_t kMaxPackingRows = 528;

}  // namespace

void schedule_matmul(Emitter& emitter) {
  const Nest& nest = emitter.nest;
  const Contraction& contraction = nest.contraction.value();
  const IntExpr& row = nest.axes.end()[-2];
  const IntExpr& column = nest.axes.back();
  const Shape batch(nest.axes.begin(), nest.axes.end() - 2);
  PanelProduct product(emitter, contraction, row, column,
                       emitter.buffers[contraction.left.buffer].dtype,
                       nest.convolution ? &*nest.convolution : nullptr);

  const Tile& tile = product.tile();
  const int64_t panels = estimate(count_points(batch) * ceil_div(column.extent(), tile.width()));
  const bool packs = !contraction.weights;
  const int64_t block =
      tile.block_rows(estimate(row.extent()), panels, packs ? kMaxPackingRows : kMaxBlockRows,
                      emitter.target.threads, packs);
  const int64_t kept = product.is_shallow() ? tile.rows : block;
  const Strip sums{emitter.builder.scratch(tile.dtype, kept * tile.width()), 0, tile.width()};

  std::vector<Emitter::Tiling> tilings(batch.begin(), batch.end());
  append(tilings, std::vector<Emitter::Tiling>{{row, block}, {column, tile.width()}});
  emitter.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
    const Span& rows = spans.end()[-2];
    const Span& columns = spans.back();
    if (!product.is_shallow()) {
      product.multiply(scope, rows, columns, sums);
      return emitter.finish_block(scope, sums, rows, columns, tile.lanes);
    }
    product.multiply(scope, rows, columns, sums,
                     [&](const IntExpr& first, const IntExpr& count, const auto& compute) {
                       emitter.prefetch_block(
                           scope, {row, 0, rows.start + first + tile.rows, tile.rows}, columns);
                       compute();
                       emitter.finish_block(scope, sums, {row, 0, rows.start + first, count},
                                            columns, tile.lanes);
                     });
  });

  const int64_t vectors = estimate(count_points(nest.axes)) / tile.lanes;
  emitter.set_total_cycles(vectors * (estimate(contraction.depth.extent()) + emitter.cost()));
}

}  // namespace fuseline::loops
