// Nests with a matrix product:
//
//   for each block of rows and panel of columns, in parallel:
//     for each block of the depth:
//       pack the right matrix's block, unless it was packed at compile time or can be read in place
//       for each tile of rows: accumulate the tile in registers, and add it to the sums
//     for each row: for each vector of the sums: compute what follows the product, and store
//
// The left matrix is read in place, an element at a time, so its strides do not matter.

#include "loops/emitter.h"
#include "loops/packing.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::loops {
namespace {

using enum ScalarOp;

/// With these, a block of the left matrix and a panel of the right one share L2.
constexpr int64_t kMaxBlockDepth = 384;
constexpr int64_t kMaxBlockRows = 144;
constexpr int64_t kEnoughItems = 4;

/// Independent multiply-adds that hide each other's latency.
constexpr int kBusyAccumulators = 8;

/// Packed weights beyond this size are not expected to be in L2.
constexpr int64_t kPrefetchedBytes = 128 << 10;

/// A tile of `rows` by `vectors` registers of `lanes` lanes. It depends on the columns alone, so
/// plans for other numbers of rows can share packed weights.
struct Tile {
  int lanes;
  int vectors;
  int rows;

  int width() const { return lanes * vectors; }
};

Tile choose_tile(const Target& target, DType dtype, const IntExpr& columns) {
  const int lanes =
      std::max(2, lanes_for(columns, target.vector_bytes / std::max(4, size_of(dtype))));
  const int64_t needed = (estimate(columns) + lanes - 1) / lanes;
  Tile best{};
  double least_cost = 0;
  for (int vectors = 1; vectors <= target.vector_registers / 8; ++vectors) {
    // The other registers hold a row of the right matrix and an element of the left one.
    const int rows = std::min(8, (target.vector_registers - vectors - 1) / vectors);
    const int64_t padded = (needed + vectors - 1) / vectors * vectors;
    const double loads_per_product = (rows + 2.0 * vectors) / (rows * vectors);
    const double cost = static_cast<double>(padded) * (2 + loads_per_product);
    if (vectors == 1 || cost <= least_cost) {
      best = {lanes, vectors, rows};
      least_cost = cost;
    }
  }
  return best;
}

/// The size of the fewest equal blocks, each a multiple of `unit` and at most about `most`, that
/// cover `extent`.
int64_t block_size(int64_t extent, int64_t most, int64_t unit) {
  const int64_t blocks = (extent + most - 1) / most;
  return (extent + blocks * unit - 1) / (blocks * unit) * unit;
}

class MatmulSchedule {
 public:
  explicit MatmulSchedule(Emitter& emitter)
      : emitter_(emitter),
        builder_(emitter.builder),
        product_(emitter.nest.contraction.value()),
        row_(emitter.nest.axes.end()[-2]),
        column_(emitter.nest.axes.back()),
        depth_(product_.depth),
        dtype_(emitter.buffers[product_.left.buffer].dtype),
        tile_(choose_tile(emitter.target, dtype_, column_.extent())) {
    const Shape& axes = emitter.nest.axes;
    batch_.assign(axes.begin(), axes.end() - 2);
    const int64_t panels =
        estimate(count_points(batch_) * ceil_div(column_.extent(), tile_.width()));
    const int64_t rows = estimate(row_.extent());
    const int64_t share = std::max<int64_t>(rows * panels / kEnoughItems, tile_.rows);
    block_rows_ = block_size(rows, std::min(kMaxBlockRows, share), tile_.rows);
    block_depth_ = depth_.extent().is_constant()
                       ? block_size(estimate(depth_.extent()), kMaxBlockDepth, tile_.lanes)
                       : kMaxBlockDepth;
    sums_ = builder_.scratch(dtype_, block_rows_ * tile_.width());
    pack_constant();
  }

  void emit() {
    std::vector<Emitter::Tiling> tilings(batch_.begin(), batch_.end());
    append(tilings, std::vector<Emitter::Tiling>{{row_, block_rows_}, {column_, tile_.width()}});
    emitter_.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
      multiply(scope, spans.end()[-2], spans.back());
      finish(scope, spans.end()[-2], spans.back());
    });

    const int64_t vectors = estimate(count_points(emitter_.nest.axes)) / tile_.lanes;
    emitter_.set_total_cycles(vectors * (estimate(depth_.extent()) + emitter_.cost()));
  }

 private:
  IntExpr right_stride(const IntExpr& axis) const {
    return product_.right.address.stride_along(axis).value();
  }

  void pack_constant() {
    const Buffer right = emitter_.buffers[product_.right.buffer];
    if (!right.is_fixed()) return;
    for (const IntExpr& axis : batch_) {
      if (right_stride(axis) != 0) packed_axes_.push_back(axis);
    }
    Shape axes = packed_axes_;
    append(axes, Shape{depth_, column_});
    IntExpr start = product_.right.address;
    for (const IntExpr& axis : axes) start = start.substitute(axis, 0);

    const Tensor matrices = right.constant.view(
        mapped(axes, [](const IntExpr& axis) { return pin(axis.extent()); }),
        mapped(axes, [&](const IntExpr& axis) { return pin(right_stride(axis)); }), pin(start));
    packed_ = static_cast<int>(emitter_.buffers.size());
    emitter_.buffers.push_back({.kind = Buffer::Kind::kConstant,
                                .dtype = right.dtype,
                                .constant = pack_panels(matrices, tile_.width())});
  }

  /// Fills `rows` rows of the tile's width with the vectors that `source` gives for a row and a
  /// column.
  void fill(int memory, const IntExpr& rows,
            const std::function<Register(const IntExpr&, int)>& source) {
    const Lanes lanes = Lanes::of(tile_.lanes, tile_.lanes);
    builder_.loop(rows, [&](const IntExpr& row) {
      for (int column = 0; column < tile_.width(); column += tile_.lanes) {
        builder_.store(memory, row * tile_.width() + column + lanes.variable, source(row, column),
                       lanes);
      }
    });
  }

  void fill_with_zeros(int memory, const IntExpr& rows) {
    const Register zero = builder_.literal(Scalar(0).to(builder_.kernel.memories[memory].dtype));
    fill(memory, rows, [&](const IntExpr&, int) { return zero; });
  }

  /// The block of the right matrix at `layers` and `columns`, as rows of the tile's width.
  Strip right_block(const Scope& scope, const Span& layers, const Span& columns) {
    const int width = tile_.width();
    if (packed_ >= 0) {
      Shape position = packed_axes_;
      append(position, Shape{floor_div(columns.start, width), layers.start, 0});
      const IntExpr start = Layout::of(emitter_.buffers[packed_].constant).address(position);
      return {emitter_.memory_of(packed_), scope.resolve(start), width};
    }

    const int source = emitter_.memory_of(product_.right.buffer);
    const IntExpr corner = scope.at(layers, 0).at(columns, 0).resolve(product_.right.address);
    const bool is_used_little = row_.extent().range().high <= 4 * tile_.rows;
    if (right_stride(column_) == 1 && columns.length == width &&
        (is_used_little || right_stride(depth_) == width)) {
      return {source, corner, right_stride(depth_)};
    }

    const int panel =
        builder_.scratch(emitter_.buffers[product_.right.buffer].dtype, block_depth_ * width);
    if (right_stride(depth_) == 1 && right_stride(column_) != 1) {
      if (columns.length != width) fill_with_zeros(panel, layers.length);
      builder_.loop(ceil_div(layers.length, tile_.lanes), [&](const IntExpr& index) {
        const IntExpr k = index * tile_.lanes;
        copy_transposed(builder_, {source, corner + k, right_stride(column_)},
                        {panel, k * width, width}, columns.length,
                        min(tile_.lanes, layers.length - k), tile_.lanes);
      });
    } else {
      fill(panel, layers.length, [&](const IntExpr& k, int first) {
        // Lanes past the last column load zero. A vector that lies wholly past it repeats that one.
        const IntExpr begin = min(first, columns.length - 1);
        const Lanes lanes = Lanes::of(tile_.lanes, min(tile_.lanes, columns.length - begin));
        return builder_.load(
            source,
            corner + k * right_stride(depth_) + (begin + lanes.variable) * right_stride(column_),
            lanes);
      });
    }
    return {panel, 0, width};
  }

  void multiply(const Scope& scope, const Span& rows, const Span& columns) {
    const IntExpr& depth = depth_.extent();
    if (depth.range().high > block_depth_) fill_with_zeros(sums_, rows.length);
    builder_.loop(ceil_div(depth, block_depth_), [&](const IntExpr& block) {
      const IntExpr start = block * block_depth_;
      const Span layers{depth_, 0, start, min(block_depth_, depth - start)};
      const Strip right = right_block(scope, layers, columns);
      const auto tile_at = [&](const IntExpr& first, int count) {
        multiply_tile(scope, rows, first, count, layers, right);
      };

      const IntExpr tiles = floor_div(rows.length, tile_.rows);
      builder_.loop(tiles, [&](const IntExpr& index) { tile_at(index * tile_.rows, tile_.rows); });

      // Only the last block has rows left over. If their number is not known, its bits say which of
      // the smaller tiles run.
      const IntExpr rest = floor_mod(rows.length, tile_.rows);
      if (const IntExpr known = floor_mod(row_.extent(), tile_.rows); known.is_constant()) {
        const auto count = static_cast<int>(known.constant_term());
        if (count > 0)
          builder_.loop(min(rest, 1), [&](const IntExpr&) { tile_at(tiles * tile_.rows, count); });
        return;
      }
      for (int count = 1; count < tile_.rows; count *= 2) {
        builder_.loop(floor_mod(floor_div(rest, count), 2), [&](const IntExpr&) {
          tile_at(tiles * tile_.rows + floor_mod(rest, count), count);
        });
      }
    });
  }

  /// The block after this one is fetched bit by bit, while the tiles of this one are computed.
  void prefetch_next_block(const Strip& right, const Span& layers, const IntExpr& first_row,
                           const IntExpr& k) {
    if (packed_ < 0) return;
    const Tensor& weights = emitter_.buffers[packed_].constant;
    if (weights.numel() * size_of(weights.dtype()) < kPrefetchedBytes) return;

    const int64_t tiles =
        (std::min(block_rows_, estimate(row_.extent())) + tile_.rows - 1) / tile_.rows;
    const int64_t step = (tile_.width() + tiles - 1) / tiles;
    const IntExpr next = right.start + layers.length * tile_.width();
    const IntExpr done = floor_div(first_row, tile_.rows) * layers.length + k;
    for (int64_t offset = 0; offset < step; offset += kCacheLine / size_of(weights.dtype())) {
      builder_.prefetch(right.memory, next + done * step + offset);
    }
  }

  void multiply_tile(const Scope& scope, const Span& rows, const IntExpr& first, int count,
                     const Span& layers, const Strip& right) {
    const int registers = count * tile_.vectors;
    const Lanes lanes = Lanes::of(tile_.lanes, tile_.lanes);
    const int left = emitter_.memory_of(product_.left.buffer);

    // A small tile, as for one row, takes several steps of the depth side by side.
    int strands = 1;
    while (strands * registers < kBusyAccumulators && floor_mod(layers.length, 2 * strands) == 0)
      strands *= 2;
    std::vector<Register> totals;
    for (int index = 0; index < strands * registers; ++index) {
      totals.push_back(builder_.variable(Scalar(0).to(dtype_), tile_.lanes));
    }

    builder_.loop(floor_div(layers.length, strands), [&](const IntExpr& step) {
      for (int strand = 0; strand < strands; ++strand) {
        const IntExpr k = step * strands + strand;
        prefetch_next_block(right, layers, first, k);
        std::vector<Register> line;
        for (int vector = 0; vector < tile_.vectors; ++vector) {
          const IntExpr address =
              right.start + k * right.stride + vector * tile_.lanes + lanes.variable;
          line.push_back(builder_.cast(builder_.load(right.memory, address, lanes), dtype_));
        }
        for (int row = 0; row < count; ++row) {
          const Register factor = builder_.load(
              left, scope.at(rows, first + row).at(layers, k).resolve(product_.left.address));
          for (int vector = 0; vector < tile_.vectors; ++vector) {
            const Register& total = totals[strand * registers + row * tile_.vectors + vector];
            builder_.set(total, builder_.apply(kFma, {factor, line[vector], builder_.get(total)}));
          }
        }
      }
    });

    for (int index = 0; index < registers; ++index) {
      Register sum = builder_.get(totals[index]);
      for (int strand = 1; strand < strands; ++strand) {
        sum = builder_.apply(kAdd, {sum, builder_.get(totals[strand * registers + index])});
      }
      const IntExpr address = first * tile_.width() + index * tile_.lanes + lanes.variable;
      if (depth_.extent().range().high > block_depth_)
        sum = builder_.apply(kAdd, {sum, builder_.load(sums_, address, lanes)});
      builder_.store(sums_, address, sum, lanes);
    }
  }

  void finish(Scope& scope, const Span& rows, const Span& columns) {
    for (int index = 0; index < std::ssize(emitter_.nest.exprs); ++index) {
      if (emitter_.nest.exprs[index].kind != Expr::Kind::kProduct) continue;
      scope.kept[index] = {sums_, (row_ - rows.start) * tile_.width() + column_ - columns.start};
    }
    emitter_.serial(scope, rows, [&](Scope& row) {
      emitter_.hoist(row, emitter_.stored_values(), {column_});
      emitter_.vectorized(row, columns, tile_.lanes,
                          lanes_for(tile_.width(), emitter_.wide_lanes()),
                          [&](Scope& step) { emitter_.store_results(step); });
    });
  }

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Contraction& product_;
  const IntExpr& row_;
  const IntExpr& column_;
  const IntExpr& depth_;
  DType dtype_;
  Tile tile_;
  Shape batch_;
  int64_t block_rows_;
  int64_t block_depth_;
  int sums_;
  int packed_ = -1;
  Shape packed_axes_;
};

}  // namespace

void schedule_matmul(Emitter& emitter) { MatmulSchedule(emitter).emit(); }

}  // namespace fuseline::loops
