#include "schedules/tile.h"

#include "fuseline/support/ranges.h"
#include "schedules/tile_registers.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// How far ahead of the tile a right matrix that is read in place is fetched.
constexpr int64_t kStepsAhead = 12;

constexpr int64_t kStreamedLinesAhead = 32;

/// Each row needs a register for its address.
constexpr int kMaxRows = 8;

/// A wider tile has fewer rows than this, and loads too much for each multiply-add.
constexpr int kLeastRows = 5;

class TileEmitter {
 public:
  TileEmitter(Emitter& emitter, const Tile& tile, const BlockGemm& block, const TileRows& rows)
      : builder_(emitter.builder),
        target_(emitter.target),
        tile_(tile),
        block_(block),
        rows_(rows) {}

  void emit() {
    registers_ = tile_.dot.is_matrix() ? matrix_registers(builder_, tile_, block_, rows_)
                                       : vector_registers(builder_, tile_, block_, rows_);
    walk({});
    registers_->store();
  }

 private:
  void walk(const Shape& outer) {
    if (outer.size() + 1 < block_.k.size()) {
      return builder_.loop(block_.k[outer.size()], [&](const IntExpr& index) {
        Shape inner = outer;
        inner.push_back(index);
        walk(inner);
      });
    }
    Shape position = outer;
    position.emplace_back(0);
    const IntExpr start = Layout::row_major(block_.k).address(position);
    registers_->add_run(outer, start, [&](const IntExpr& k) {
      if (block_.fetch == PanelFetch::kNextBlock && rows_.count == tile_.rows) prefetch(start + k);
      if (block_.fetch == PanelFetch::kStream) stream(start + k);
      if (block_.right.stride != tile_.width()) look_ahead(start + k);
    });
  }

  /// The processor does not foresee the long strides of a matrix that is read in place.
  void look_ahead(const IntExpr& k) {
    const Strip& right = block_.right;
    for (int64_t column = 0; column < tile_.width(); column += line_elements())
      builder_.prefetch(right.memory, right.start + (k + kStepsAhead) * right.stride + column);
  }

  void stream(const IntExpr& k) {
    const int steps = tile_.steps_per_element();
    const int64_t ahead = kStreamedLinesAhead * line_elements();
    for (int64_t offset = 0; offset < tile_.width() * tile_.k_step() / steps;
         offset += line_elements()) {
      builder_.prefetch(block_.right.memory,
                        block_.right.start + floor_div(k, steps) * tile_.width() + ahead + offset,
                        MemoryUse::kReadOnce);
    }
  }

  int64_t line_elements() const {
    return target_.caches.line_bytes / size_of(builder_.kernel.memories[block_.right.memory].dtype);
  }

  /// Each step of each tile fetches its share of the next block.
  void prefetch(const IntExpr& k) {
    const int64_t rows = std::min(block_.rows.range().high, estimate(block_.all_rows));
    const int64_t tiles = std::max<int64_t>(rows / tile_.rows, 1);
    const int64_t share = (tile_.width() + tiles - 1) / tiles;
    const int steps = tile_.steps_per_element();
    const IntExpr length = floor_div(product(block_.k), steps);
    const IntExpr done = floor_div(rows_.first, tile_.rows) * length + floor_div(k, steps);
    for (int64_t offset = 0; offset < share * tile_.k_step() / steps; offset += line_elements()) {
      builder_.prefetch(block_.right.memory,
                        block_.right.start + length * tile_.width() + done * share + offset);
    }
  }

  KernelBuilder& builder_;
  const Target& target_;
  const Tile& tile_;
  const BlockGemm& block_;
  TileRows rows_;
  std::unique_ptr<TileRegisters> registers_;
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
  const IntExpr known = floor_mod(block.cut_rows.value_or(block.all_rows), tile.rows);
  builder.loop(ceil_div(block.rows, tile.rows), [&](const IntExpr& index) {
    const IntExpr first = index * tile.rows;
    const IntExpr count = known == 0 ? tile.rows : min(tile.rows, block.rows - first);
    const auto tile_at = [&](const IntExpr& offset, int rows, const IntExpr& used) {
      const IntExpr first_sum = block.around ? offset : first + offset;
      TileEmitter(emitter, tile, block, {first + offset, first_sum, rows, used}).emit();
    };
    const auto block_at = [&](const IntExpr& number) {
      const int rows = tile.dot.block.rows;
      tile_at(number * rows, rows, min(rows, count - number * rows));
    };
    const auto compute = [&] {
      builder.when(count - tile.rows + 1, [&] { tile_at(0, tile.rows, tile.rows); });
      builder.when(tile.rows - count, [&] {
        if (tile.dot.is_matrix())
          return builder.loop(ceil_div(count, tile.dot.block.rows), block_at);
        if (known.is_constant()) return tile_at(0, static_cast<int>(known.constant_term()), known);

        // The bits of the number of rows say which of the smaller tiles run.
        const IntExpr rest = builder.let(count, tile.rows);
        for (int part = 1; part < tile.rows; part *= 2) {
          builder.when(floor_mod(floor_div(rest, part), 2),
                       [&] { tile_at(floor_mod(rest, part), part, part); });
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
