#include "schedules/tile.h"

#include "fuseline/support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using enum ScalarOp;

/// How far ahead of the tile a right matrix that is read in place is fetched.
constexpr int64_t kStepsAhead = 12;

/// A transposed left matrix, as in a weight's gradient, meets a new page every few steps.
constexpr int64_t kFarStride = 128;
constexpr int64_t kLeftStepsAhead = 16;

/// Up to this length, a row's sums have one order wherever in the matrix the row lies.
constexpr int64_t kShortK = 32;

/// Each row needs a register for its address.
constexpr int kMaxRows = 8;

/// A wider tile has fewer rows than this, and loads too much for each multiply-add.
constexpr int kLeastRows = 5;

class TileEmitter {
 public:
  TileEmitter(Emitter& emitter, const Tile& tile, const BlockGemm& block, const IntExpr& start,
              const IntExpr& offset, int count)
      : builder_(emitter.builder),
        target_(emitter.target),
        tile_(tile),
        block_(block),
        first_(start + offset),
        first_sum_(block.around ? offset : first_),
        count_(count),
        registers_(count * tile.vectors) {
    // A small tile, as for one row, takes several steps along K side by side.
    while (strands_ * registers_ < tile.dot.busy_accumulators() &&
           product(block.k).range().high > kShortK &&
           floor_mod(block.k.back(), int64_t{2} * strands_ * tile.dot.k_step) == 0)
      strands_ *= 2;
  }

  void emit() {
    for (int index = 0; index < strands_ * registers_; ++index)
      totals_.push_back(builder_.variable(Scalar(0).to(tile_.dtype()), lanes_of(index).count));
    walk({});

    for (int index = 0; index < registers_; ++index) {
      const Lanes lanes = lanes_of(index);
      Register sum = builder_.get(totals_[index]);
      for (int strand = 1; strand < strands_; ++strand)
        sum = builder_.apply(kAdd, {sum, builder_.get(totals_[strand * registers_ + index])});
      const IntExpr offset = (first_sum_ + index / tile_.vectors) * block_.sums.stride +
                             index % tile_.vectors * tile_.lanes + lanes.variable;
      if (block_.adds) sum = builder_.apply(kAdd, {sum, builder_.load(block_.sums, offset, lanes)});
      builder_.store(block_.sums, offset, sum, lanes);
    }
  }

 private:
  Lanes lanes_of(int index) const {
    const int count = (index + 1) % tile_.vectors == 0 ? tile_.last_lanes : tile_.lanes;
    return Lanes::of(count, count);
  }

  void walk(const Shape& outer) {
    if (outer.size() + 1 < block_.k.size()) {
      return builder_.loop(block_.k[outer.size()], [&](const IntExpr& index) {
        Shape inner = outer;
        inner.push_back(index);
        walk(inner);
      });
    }
    std::vector<Strip> rows;
    rows.reserve(count_);
    for (int row = 0; row < count_; ++row) rows.push_back(block_.left(first_ + row, outer));

    Shape position = outer;
    position.emplace_back(0);
    const IntExpr start = Layout::row_major(block_.k).address(position);
    builder_.loop(floor_div(block_.k.back(), strands_ * tile_.dot.k_step),
                  [&](const IntExpr& index) {
                    for (int strand = 0; strand < strands_; ++strand)
                      step(rows, start, (index * strands_ + strand) * tile_.dot.k_step,
                           &totals_[size_t{1} * strand * registers_]);
                  });
  }

  void step(const std::vector<Strip>& rows, const IntExpr& start, const IntExpr& k,
            const Register* totals) {
    // Fewer rows than a tile's are done faster than memory delivers, and fetching only adds to
    // that.
    if (block_.prefetches && count_ == tile_.rows) prefetch(start + k);
    if (block_.right.stride != tile_.width()) look_ahead(start + k);
    if (const Strip& last = rows.back(); estimate(last.stride) >= kFarStride)
      builder_.prefetch(last.memory, last.start + (k + kLeftStepsAhead) * last.stride);
    const DotProduct& dot = tile_.dot;
    std::vector<std::vector<Register>> right;
    for (int vector = 0; vector < tile_.vectors; ++vector) {
      const IntExpr offset =
          (start + k) * block_.right.stride + vector * tile_.lanes * dot.interleave();
      right.push_back(load_operand(block_.right, offset, lanes_of(vector).count, dot.right));
    }
    for (const Strip& row : rows) {
      const std::vector<Register> left = load_operand(row, k * row.stride, 1, dot.left);
      for (const std::vector<Register>& vector : right) {
        builder_.set(*totals, builder_.dot(dot, builder_.get(*totals), left, vector));
        ++totals;
      }
    }
  }

  /// One step of either matrix, for `count` lanes of the sums. The strip's stride is along K.
  std::vector<Register> load_operand(const Strip& strip, const IntExpr& offset, int count,
                                     DType dtype) {
    const int interleave = tile_.dot.interleave();
    const Lanes lanes = Lanes::of(count * interleave, count * interleave);
    std::vector<Register> parts;
    for (int k = 0; k < tile_.dot.k_step; k += interleave) {
      const Register elements =
          builder_.load(strip, offset + k * strip.stride + lanes.variable, lanes);
      parts.push_back(builder_.cast(elements, dtype));
    }
    return parts;
  }

  /// The processor does not foresee the long strides of a matrix that is read in place.
  void look_ahead(const IntExpr& k) {
    const Strip& right = block_.right;
    for (int64_t column = 0; column < tile_.width(); column += line_elements())
      builder_.prefetch(right.memory, right.start + (k + kStepsAhead) * right.stride + column);
  }

  int64_t line_elements() const {
    return target_.caches.line_bytes / size_of(builder_.kernel.memories[block_.right.memory].dtype);
  }

  /// Each step of each tile fetches its share of the next block.
  void prefetch(const IntExpr& k) {
    const int64_t rows = std::min(block_.rows.range().high, estimate(block_.all_rows));
    const int64_t tiles = std::max<int64_t>(rows / tile_.rows, 1);
    const int64_t share = (tile_.width() + tiles - 1) / tiles;
    const IntExpr length = product(block_.k);
    const IntExpr done = floor_div(first_, tile_.rows) * length + k;
    for (int64_t offset = 0; offset < share * tile_.dot.k_step; offset += line_elements()) {
      builder_.prefetch(block_.right.memory,
                        block_.right.start + length * tile_.width() + done * share + offset);
    }
  }

  KernelBuilder& builder_;
  const Target& target_;
  const Tile& tile_;
  const BlockGemm& block_;
  IntExpr first_;
  IntExpr first_sum_;
  int count_;
  int registers_;
  int strands_ = 1;
  std::vector<Register> totals_;
};

}  // namespace

Tile Tile::choose(const Target& target, const DotProduct& dot, const IntExpr& columns) {
  // Only plain arithmetic works on a part of a register.
  const bool is_plain = dot.kind == DotProduct::Kind::kMultiplyAdd;
  const int most = target.vector_bytes / std::max(4, size_of(dot.sums));
  const int lanes = is_plain ? std::max(2, lanes_for(columns, most)) : most;
  const int64_t needed = (estimate(columns) + lanes - 1) / lanes;
  Tile best{};
  double least_cost = 0;
  for (int vectors = 1; vectors <= target.vector_registers / (kLeastRows + 1); ++vectors) {
    // The other registers hold a step of the right matrix, and what is taken of the left one.
    const int spare = target.vector_registers - vectors * dot.operand_vectors() - dot.temporaries;
    const int rows = std::min(kMaxRows, spare / vectors);
    const int64_t padded = (needed + vectors - 1) / vectors * vectors;

    // A multiply-add and the load of a vector each count twice as much as the load of an element.
    const double loads_per_multiply = (rows + 2.0 * vectors) / (rows * vectors);
    const double cost = static_cast<double>(padded) * (2 + loads_per_multiply);
    if (vectors == 1 || cost <= least_cost) {
      best = {dot, lanes, vectors, rows, lanes};
      least_cost = cost;
    }
  }
  // Some processors take half the time for half a vector.
  if (is_plain && lanes >= 8 && columns.range().high <= best.width() - lanes / 2)
    best.last_lanes /= 2;
  return best;
}

void multiply(Emitter& emitter, const Tile& tile, const BlockGemm& block) {
  KernelBuilder& builder = emitter.builder;
  const IntExpr known = floor_mod(block.all_rows, tile.rows);
  builder.loop(ceil_div(block.rows, tile.rows), [&](const IntExpr& index) {
    const IntExpr first = index * tile.rows;
    const IntExpr count = known == 0 ? tile.rows : min(tile.rows, block.rows - first);
    const auto tile_at = [&](const IntExpr& offset, int rows) {
      TileEmitter(emitter, tile, block, first, offset, rows).emit();
    };
    const auto compute = [&] {
      builder.when(count - tile.rows + 1, [&] { tile_at(0, tile.rows); });
      builder.when(tile.rows - count, [&] {
        if (known.is_constant()) return tile_at(0, static_cast<int>(known.constant_term()));

        // The bits of the number of rows say which of the smaller tiles run.
        const IntExpr rest = builder.let(count, tile.rows);
        for (int part = 1; part < tile.rows; part *= 2) {
          builder.when(floor_mod(floor_div(rest, part), 2),
                       [&] { tile_at(floor_mod(rest, part), part); });
        }
      });
    };
    block.around ? block.around(first, count, compute) : compute();
  });
}

void fill(KernelBuilder& builder, const Tile& tile, const Strip& strip, const IntExpr& rows,
          const std::function<Register(const IntExpr&, int)>& source) {
  const Lanes lanes = Lanes::of(tile.lanes, tile.lanes);
  builder.loop(rows, [&](const IntExpr& row) {
    for (int column = 0; column < tile.width(); column += tile.lanes) {
      builder.store(strip.memory, strip.start + row * strip.stride + column + lanes.variable,
                    source(row, column), lanes);
    }
  });
}

void fill_with_zeros(KernelBuilder& builder, const Tile& tile, const Strip& strip,
                     const IntExpr& rows) {
  const Register zero = builder.literal(Scalar(0).to(builder.kernel.memories[strip.memory].dtype));
  fill(builder, tile, strip, rows, [&](const IntExpr&, int) { return zero; });
}

}  // namespace fuseline::backend
