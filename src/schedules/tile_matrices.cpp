// A tile in the registers of a matrix instruction, which takes several rows at once. They are
// copied first unless they are all there, and evenly spaced.

#include "schedules/tile_registers.h"

namespace fuseline::backend {
namespace {

Strip moved(Strip strip, const IntExpr& offset) {
  strip.start += offset;
  return strip;
}

/// The first registers hold the sums, the next a step of the right matrix, and the last two take
/// turns at the left one.
class MatrixRegisters : public TileRegisters {
 public:
  MatrixRegisters(KernelBuilder& builder, const Tile& tile, const BlockGemm& block, TileRows rows)
      : builder_(builder),
        tile_(tile),
        dot_(tile.dot),
        block_(block),
        rows_(std::move(rows)),
        down_(rows_.count / dot_.block.rows),
        across_(tile.width() / dot_.block.columns) {
    for (int sums = 0; sums < down_ * across_; ++sums) builder_.zero_block(dot_, sums);
  }

  void add_run(const Shape& outer, const IntExpr& start,
               const KernelBuilder::LoopBody& fetch) override {
    const Strip left = left_rows(outer);
    const int right = down_ * across_;
    const int right_count = dot_.block.columns * dot_.interleave();
    builder_.loop(floor_div(block_.k.back(), dot_.k_step), [&](const IntExpr& index) {
      const IntExpr k = index * dot_.k_step;
      fetch(k);
      Strip words = moved(block_.right, (start + k) * block_.right.stride);
      words.stride *= dot_.interleave();
      for (int column = 0; column < across_; ++column) {
        builder_.load_block(dot_, right + column, moved(words, column * right_count),
                            dot_.operand_vectors(), right_count);
      }
      for (int row = 0; row < down_; ++row) {
        const int own = right + across_ + row % 2;
        builder_.load_block(dot_, own, moved(left, row * dot_.block.rows * left.stride + k),
                            dot_.block.rows, dot_.k_step);
        for (int column = 0; column < across_; ++column)
          builder_.dot_blocks(dot_, row * across_ + column, own, right + column);
      }
    });
  }

  // Blocks can be neither added to nor stored in part, so they may have to pass through scratch.
  void store() override {
    const bool is_direct = !block_.adds && rows_.used == rows_.count;
    const int64_t width = tile_.width();
    const Strip to = is_direct ? moved(block_.sums, rows_.first_sum * block_.sums.stride)
                               : Strip{builder_.scratch(dot_.sums, rows_.count * width), 0, width};
    for (int sums = 0; sums < down_ * across_; ++sums) {
      const IntExpr corner =
          sums / across_ * dot_.block.rows * to.stride + sums % across_ * dot_.block.columns;
      builder_.store_block(dot_, sums, moved(to, corner));
    }
    if (is_direct) return;
    builder_.loop(rows_.used, [&](const IntExpr& row) {
      for (int column = 0; column < width; column += tile_.lanes) {
        store_sums(builder_, block_, rows_.first_sum + row, column,
                   load_vector(builder_, to, row * width + column, tile_.lanes));
      }
    });
  }

 private:
  /// The result's stride is from row to row. In a copy, rows that are not used are left unset,
  /// since they reach only their own sums.
  Strip left_rows(const Shape& outer) {
    if (block_.left_stride && rows_.used == rows_.count) {
      Strip rows = block_.left(rows_.first, outer);
      rows.stride = *block_.left_stride;
      return rows;
    }
    // Rows lie a little more than their length apart, so that they fall in other sets of the cache.
    const IntExpr& length = block_.k.back();
    const int64_t stride = length.range().high + dot_.k_step;
    const Strip copy{builder_.scratch(dot_.left, rows_.count * stride), 0, stride};
    const Lanes lanes = Lanes::of(dot_.k_step, dot_.k_step);
    builder_.loop(rows_.used, [&](const IntExpr& row) {
      const Strip source = block_.left(rows_.first + row, outer);
      builder_.loop(floor_div(length, dot_.k_step), [&](const IntExpr& index) {
        const IntExpr k = index * dot_.k_step + lanes.variable;
        builder_.store(copy, row * stride + k, builder_.load(source, k, lanes), lanes);
      });
    });
    return copy;
  }

  KernelBuilder& builder_;
  const Tile& tile_;
  const DotProduct& dot_;
  const BlockGemm& block_;
  TileRows rows_;
  int down_;    ///< How many blocks of sums lie above each other.
  int across_;  ///< How many lie side by side.
};

}  // namespace

std::unique_ptr<TileRegisters> matrix_registers(KernelBuilder& builder, const Tile& tile,
                                                const BlockGemm& block, const TileRows& rows) {
  return std::make_unique<MatrixRegisters>(builder, tile, block, rows);
}

}  // namespace fuseline::backend
