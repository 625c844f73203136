// Nests with a matrix product, or a convolution taken as one:
//
//   for each block of rows and panel of columns, in parallel:
//     multiply them, into the sums
//     for each row: for each vector of the sums: compute what follows the product, and store

#include "loops/panel_product.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::loops {
namespace {

constexpr int64_t kMaxBlockRows = 208;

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
  const int64_t block =
      tile.block_rows(estimate(row.extent()), panels, kMaxBlockRows, emitter.target.threads);
  const Strip sums{emitter.builder.scratch(tile.dtype, block * tile.width()), 0, tile.width()};

  std::vector<Emitter::Tiling> tilings(batch.begin(), batch.end());
  append(tilings, std::vector<Emitter::Tiling>{{row, block}, {column, tile.width()}});
  emitter.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
    product.multiply(scope, spans.end()[-2], spans.back(), sums);
    emitter.finish_block(scope, sums, spans.end()[-2], spans.back(), tile.lanes);
  });

  const int64_t vectors = estimate(count_points(nest.axes)) / tile.lanes;
  emitter.set_total_cycles(vectors * (estimate(contraction.depth.extent()) + emitter.cost()));
}

}  // namespace fuseline::loops
