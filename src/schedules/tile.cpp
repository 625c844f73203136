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

Strip moved(Strip strip, const IntExpr& offset) {
  strip.start += offset;
  return strip;
}

class TileEmitter {
 public:
  /// The registers hold `count` rows. Only with a matrix instruction may fewer be `used`.
  TileEmitter(Emitter& emitter, const Tile& tile, const BlockGemm& block, const IntExpr& start,
              const IntExpr& offset, int count, IntExpr used)
      : builder_(emitter.builder),
        target_(emitter.target),
        tile_(tile),
        dot_(tile.dot),
        block_(block),
        first_(start + offset),
        first_sum_(block.around ? offset : first_),
        count_(count),
        used_(std::move(used)),
        across_(dot_.is_matrix() ? tile.width() / dot_.block.columns : tile.vectors),
        registers_(count / std::max(dot_.block.rows, 1) * across_) {
    // A small tile, as for one row, takes several steps along K side by side.
    while (!dot_.is_matrix() && strands_ * registers_ < dot_.busy_accumulators() &&
           product(block.k).range().high > kShortK &&
           floor_mod(block.k.back(), int64_t{2} * strands_ * tile.k_step()) == 0)
      strands_ *= 2;
  }

  void emit() {
    for (int index = 0; index < strands_ * registers_; ++index)
      totals_.push_back(builder_.variable(Scalar(0).to(tile_.dtype()), lanes_of(index).count));
    walk({});
    dot_.is_matrix() ? store_blocks() : store_vectors();
  }

 private:
  Lanes lanes_of(int index) const {
    const int count = dot_.is_matrix()             ? dot_.block.rows * dot_.block.columns
                      : (index + 1) % across_ == 0 ? tile_.last_lanes
                                                   : tile_.lanes;
    return Lanes::of(count, count);
  }

  void store_sum(const IntExpr& row, int column, Register sum, const Lanes& lanes) {
    const IntExpr offset = (first_sum_ + row) * block_.sums.stride + column + lanes.variable;
    if (block_.adds) sum = builder_.apply(kAdd, {sum, builder_.load(block_.sums, offset, lanes)});
    builder_.store(block_.sums, offset, sum, lanes);
  }

  void store_vectors() {
    for (int index = 0; index < registers_; ++index) {
      Register sum = builder_.get(totals_[index]);
      for (int strand = 1; strand < strands_; ++strand)
        sum = builder_.apply(kAdd, {sum, builder_.get(totals_[strand * registers_ + index])});
      store_sum(index / across_, index % across_ * tile_.lanes, sum, lanes_of(index));
    }
  }

  /// Blocks can be neither added to nor stored in part, so they may have to pass through scratch.
  void store_blocks() {
    const bool is_direct = !block_.adds && used_ == count_;
    const int width = tile_.width();
    const Strip to = is_direct ? moved(block_.sums, first_sum_ * block_.sums.stride)
                               : Strip{builder_.scratch(tile_.dtype(), count_ * width), 0, width};
    for (int index = 0; index < registers_; ++index) {
      const IntExpr corner =
          index / across_ * dot_.block.rows * to.stride + index % across_ * dot_.block.columns;
      builder_.store_block(dot_, moved(to, corner), builder_.get(totals_[index]));
    }
    if (is_direct) return;
    const Lanes lanes = Lanes::of(tile_.lanes, tile_.lanes);
    builder_.loop(used_, [&](const IntExpr& row) {
      for (int column = 0; column < width; column += tile_.lanes)
        store_sum(row, column, builder_.load(to, row * width + column + lanes.variable, lanes), lanes);
    });
  }

  void walk(const Shape& outer) {
    if (outer.size() + 1 < block_.k.size()) {
      return builder_.loop(block_.k[outer.size()], [&](const IntExpr& index) {
        Shape inner = outer;
        inner.push_back(index);
        walk(inner);
      });
    }
    const std::vector<Strip> left = dot_.is_matrix() ? left_blocks(outer) : left_rows(outer);
    Shape position = outer;
    position.emplace_back(0);
    const IntExpr start = Layout::row_major(block_.k).address(position);
    builder_.loop(floor_div(block_.k.back(), strands_ * tile_.k_step()), [&](const IntExpr& index) {
      for (int strand = 0; strand < strands_; ++strand) {
        const IntExpr k = (index * strands_ + strand) * tile_.k_step();
        fetch_ahead(left.back(), start, k);
        for (int part = 0; part < tile_.k_step(); part += dot_.k_step)
          step(left, start, k, part, &totals_[size_t{1} * strand * registers_]);
      }
    });
  }

  /// The stride of each is along K.
  std::vector<Strip> left_rows(const Shape& outer) {
    std::vector<Strip> rows;
    rows.reserve(count_);
    for (int row = 0; row < count_; ++row) rows.push_back(block_.left(first_ + row, outer));
    return rows;
  }

  /// The stride of each is from row to row.
  std::vector<Strip> left_blocks(const Shape& outer) {
    const bool is_in_place = block_.left_stride && used_ == count_;
    Strip all = is_in_place ? block_.left(first_, outer) : copy_left(outer);
    if (is_in_place) all.stride = *block_.left_stride;
    std::vector<Strip> blocks;
    for (int row = 0; row < count_; row += dot_.block.rows)
      blocks.push_back(moved(all, row * all.stride));
    return blocks;
  }

  /// Rows that are not used are left unset, since they reach only their own sums. All lie a little
  /// more than their length apart, so that they fall in other sets of the cache.
  Strip copy_left(const Shape& outer) {
    const IntExpr& length = block_.k.back();
    const int64_t stride = length.range().high + dot_.k_step;
    const Strip copy{builder_.scratch(dot_.left, count_ * stride), 0, stride};
    const int wide = target_.lanes(dot_.left);
    const int count = floor_mod(length, wide) == 0 ? wide : dot_.k_step;
    const Lanes lanes = Lanes::of(count, count);
    builder_.loop(used_, [&](const IntExpr& row) {
      const Strip source = block_.left(first_ + row, outer);
      builder_.loop(floor_div(length, count), [&](const IntExpr& index) {
        const IntExpr k = index * count + lanes.variable;
        builder_.store(copy, row * stride + k, builder_.load(source, k, lanes), lanes);
      });
    });
    return copy;
  }

  /// One dot product for each register, at `part` after the place `k` of the innermost loop.
  void step(const std::vector<Strip>& left, const IntExpr& start, const IntExpr& k, int part,
            const Register* totals) {
    std::vector<std::vector<Register>> right;
    for (int index = 0; index < across_; ++index)
      right.push_back(right_operand(start + k, part, index));
    for (const Strip& rows : left) {
      const std::vector<Register> operand = left_operand(rows, k + part);
      for (const std::vector<Register>& columns : right) {
        builder_.set(*totals, builder_.dot(dot_, builder_.get(*totals), operand, columns));
        ++totals;
      }
    }
  }

  std::vector<Register> left_operand(const Strip& rows, const IntExpr& k) {
    if (dot_.is_matrix())
      return {builder_.load_block(dot_, moved(rows, k), dot_.block.rows, dot_.k_step)};
    std::vector<Register> words;
    for (int word = 0; word < dot_.k_step; word += dot_.interleave())
      words.push_back(builder_.cast(load(rows, (k + word) * rows.stride, dot_.interleave()), dot_.left));
    return words;
  }

  /// The operand for the register number `index` of a row.
  std::vector<Register> right_operand(const IntExpr& k, int part, int index) {
    const Strip& right = block_.right;
    const int interleave = tile_.interleave();
    if (dot_.is_matrix()) {
      const int count = dot_.block.columns * interleave;
      Strip words = moved(right, k * right.stride + index * count);
      words.stride *= interleave;
      return {builder_.load_block(dot_, words, dot_.operand_vectors(), count)};
    }
    std::vector<Register> vectors;
    for (int word = part; word < part + dot_.k_step; word += dot_.interleave()) {
      const IntExpr offset =
          (k + word / interleave * interleave) * right.stride + index * tile_.lanes * interleave;
      const Register stored = load(right, offset, lanes_of(index).count * interleave);
      vectors.push_back(tile_.has_halves ? half_of(stored, word % interleave != 0)
                                         : builder_.cast(stored, dot_.right));
    }
    return vectors;
  }

  /// A bfloat16 is the high half of the float32 that it stands for.
  Register half_of(const Register& pairs, bool is_high) {
    const auto number = [&](int64_t value) { return builder_.literal(Scalar(value).to(DType::kInt32)); };
    const Register words = builder_.bit_cast(pairs, DType::kInt32);
    return builder_.bit_cast(is_high ? builder_.apply(kAnd, {words, number(-0x10000)})
                                     : builder_.apply(kShiftLeft, {words, number(16)}),
                             DType::kFloat32);
  }

  Register load(const Strip& strip, const IntExpr& offset, int count) {
    const Lanes lanes = Lanes::of(count, count);
    return builder_.load(strip, offset + lanes.variable, lanes);
  }

  void fetch_ahead(const Strip& last, const IntExpr& start, const IntExpr& k) {
    // Fewer rows than a tile's are done faster than memory delivers, and fetching only adds to
    // that.
    if (block_.prefetches && count_ == tile_.rows) prefetch(start + k);
    if (block_.right.stride != tile_.width()) look_ahead(start + k);
    if (!dot_.is_matrix() && estimate(last.stride) >= kFarStride)
      builder_.prefetch(last.memory, last.start + (k + kLeftStepsAhead) * last.stride);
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
    for (int64_t offset = 0; offset < share * tile_.k_step(); offset += line_elements()) {
      builder_.prefetch(block_.right.memory,
                        block_.right.start + length * tile_.width() + done * share + offset);
    }
  }

  KernelBuilder& builder_;
  const Target& target_;
  const Tile& tile_;
  const DotProduct& dot_;
  const BlockGemm& block_;
  IntExpr first_;
  IntExpr first_sum_;
  int count_;
  IntExpr used_;
  int across_;  ///< The registers of sums that lie side by side.
  int registers_;
  int strands_ = 1;
  std::vector<Register> totals_;
};

}  // namespace

Tile Tile::choose(const Target& target, const DotProduct& dot, const IntExpr& columns,
                  bool has_halves) {
  // Only plain arithmetic on plain weights works on a part of a register.
  const bool is_plain = dot.kind == DotProduct::Kind::kMultiplyAdd && !has_halves;
  const int most = target.vector_bytes / std::max(4, size_of(dot.sums));
  const int fixed_width = is_plain ? 0 : target.narrow_columns;
  if (dot.is_matrix()) {
    const int width = fixed_width > 0 ? fixed_width : dot.tile.columns;
    return {dot, most, width / most, dot.tile.rows * dot.tile.columns / width, most};
  }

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
    if (fixed_width > 0 ? vectors * lanes == fixed_width : vectors == 1 || cost <= least_cost) {
      best = {dot, lanes, vectors, rows, lanes, has_halves};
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
      TileEmitter(emitter, tile, block, first, offset, rows, rows).emit();
    };
    const auto block_at = [&](const IntExpr& index) {
      const int rows = tile.dot.block.rows;
      const IntExpr used = min(rows, count - index * rows);
      TileEmitter(emitter, tile, block, first, index * rows, rows, used).emit();
    };
    const auto compute = [&] {
      builder.when(count - tile.rows + 1, [&] { tile_at(0, tile.rows); });
      builder.when(tile.rows - count, [&] {
        if (tile.dot.is_matrix()) return builder.loop(ceil_div(count, tile.dot.block.rows), block_at);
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
