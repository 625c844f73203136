// Nests with a product whose left matrix is a softmax, which is never stored whole:
//
//   for each head and block of queries, in parallel:
//     find the last key that a mask lets any of them see
//     for each block of keys up to that:
//       multiply the queries by the keys, in tiles
//       for each query: compute the scores, and their exponentials below the greatest so far;
//                       if that has grown, scale the earlier sums down
//       multiply the exponentials by the values, in tiles, and add that to the sums
//     for each query: divide by the total, compute what follows, and store

#include <cmath>
#include <numeric>

#include "loops/needed_keys.h"
#include "loops/panel_product.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::loops {
namespace {

using enum ScalarOp;

constexpr int64_t kMaxBlockKeys = 256;
constexpr int64_t kMaxBlockQueries = 104;

/// The blocks decide what is skipped, and so the order of the sums. They are sized for this many
/// threads, so that results do not depend on the real number.
constexpr int kTypicalThreads = 4;

class AttentionSchedule {
 public:
  explicit AttentionSchedule(Emitter& emitter)
      : emitter_(emitter),
        builder_(emitter.builder),
        nest_(emitter.nest),
        attention_(nest_.attention.value()),
        query_(nest_.axes.end()[-2]),
        key_(nest_.contraction.value().depth),
        column_(nest_.axes.back()),
        dtype_(nest_.exprs[attention_.scores].dtype),
        lanes_(std::max(2, lanes_for(key_.extent(), emitter.target.lanes(dtype_)))),
        values_(emitter, nest_.contraction.value(), query_, column_, dtype_) {
    if (attention_.product) keys_.emplace(emitter, *attention_.product, query_, key_, dtype_);

    // Blocks of queries must be whole tiles of both products.
    Tile both = values_.tile();
    if (keys_) both.rows = std::lcm(both.rows, keys_->tile().rows);
    const Shape heads(nest_.axes.begin(), nest_.axes.end() - 2);
    block_queries_ = both.block_rows(estimate(query_.extent()), estimate(count_points(heads)),
                                     kMaxBlockQueries, kTypicalThreads, true);

    const int64_t unit = keys_ ? keys_->tile().width() : lanes_;
    block_keys_ = key_.extent().is_constant() ? block_size(pin(key_.extent()), kMaxBlockKeys, unit)
                                              : kMaxBlockKeys / unit * unit;
    has_blocks_ = key_.extent().range().high > block_keys_;

    // Rows lie a little more than their length apart, so that they fall in other sets of the cache.
    const int64_t width = values_.tile().width();
    scores_ = matrix(block_keys_ + lanes_);
    sums_ = matrix((column_.extent().range().high + width - 1) / width * width);
    largest_ = matrix(1);
    totals_ = matrix(lanes_);
  }

  void emit() {
    std::vector<Emitter::Tiling> tilings(nest_.axes.begin(), nest_.axes.end() - 1);
    tilings.back().block = block_queries_;
    emitter_.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
      const Span& queries = spans.back();
      if (has_blocks_) clear(queries);
      const bool may_skip = query_.extent().range().high > block_queries_ &&
                            key_.extent().range().high > kMaxBlockKeys / 2;
      const IntExpr count =
          may_skip ? count_needed_keys(emitter_, scope, queries, lanes_) : key_.extent();
      builder_.loop(has_blocks_ ? ceil_div(count, block_keys_) : 1, [&](const IntExpr& block) {
        const IntExpr start = block * block_keys_;
        attend(scope, queries, {key_, 0, start, min(block_keys_, count - start)});
      });
      normalize(queries);
      emitter_.finish_block(scope, sums_, queries, {column_, 0, 0, column_.extent()},
                            values_.tile().lanes);
    });

    const int64_t scores = estimate(count_points(with_keys())) / lanes_;
    emitter_.set_total_cycles(scores * (2 * estimate(column_.extent()) + emitter_.cost()));
  }

 private:
  Strip matrix(int64_t width) {
    return {builder_.scratch(dtype_, block_queries_ * width), 0, width};
  }

  Shape with_keys() const {
    Shape axes = nest_.axes;
    axes.back() = key_;
    return axes;
  }

  Register number(double value) { return builder_.literal(Scalar(value).to(dtype_)); }

  /// Calls `body` for each stretch of `span` that is as wide as the tile.
  void for_each_panel(const Span& span, int width, const std::function<void(const Span&)>& body) {
    builder_.loop(ceil_div(span.length, width), [&](const IntExpr& index) {
      body({span.axis, 0, span.start + index * width,
            block_length(span.length, width, index * width)});
    });
  }

  /// Replaces each vector of `length` elements in a row of `strip`, which has room for whole ones.
  void update(const Strip& strip, const IntExpr& row, const IntExpr& length, int count,
              const std::function<Register(const Register&)>& change) {
    const Lanes lanes = Lanes::of(count, count);
    builder_.loop(ceil_div(length, count), [&](const IntExpr& index) {
      const IntExpr address = row * strip.stride + index * count + lanes.variable;
      builder_.store(strip.memory, address, change(builder_.load(strip, address, lanes)), lanes);
    });
  }

  void scale_sums(const IntExpr& row, const Register& factor) {
    update(sums_, row, column_.extent(), values_.tile().lanes,
           [&](const Register& sum) { return builder_.apply(kMul, {sum, factor}); });
  }

  void clear(const Span& queries) {
    builder_.loop(queries.length, [&](const IntExpr& row) {
      builder_.store(largest_.memory, row, number(-INFINITY), {});
      update(totals_, row, lanes_, lanes_, [&](const Register&) { return number(0); });
      update(sums_, row, sums_.stride, values_.tile().lanes,
             [&](const Register&) { return number(0); });
    });
  }

  void attend(Scope scope, const Span& queries, const Span& keys) {
    if (keys_) {
      for_each_panel(keys, keys_->tile().width(), [&](const Span& panel) {
        keys_->multiply(scope, queries, panel,
                        {scores_.memory, panel.start - keys.start, scores_.stride});
      });
    }
    Scope scored = scope;
    emitter_.keep(scored, Expr::Kind::kScore, scores_, queries, keys);
    builder_.loop(queries.length, [&](const IntExpr& row) {
      Scope query = scored.at(queries, row);
      exponentiate(row, keys, score(query, row, keys));
    });

    const auto left = [&](const IntExpr& row, const Shape&) {
      return Strip{scores_.memory, row * scores_.stride, 1};
    };
    for_each_panel({column_, 0, 0, column_.extent()}, values_.tile().width(),
                   [&](const Span& panel) {
                     multiply(builder_, values_.tile(),
                              {.rows = queries.length,
                               .all_rows = query_.extent(),
                               .depth = {keys.length},
                               .left = left,
                               .right = values_.right_block(scope, keys, panel),
                               .sums = {sums_.memory, panel.start, sums_.stride},
                               .adds = has_blocks_});
                   });
  }

  /// Leaves a query's scores in its row, with -inf up to a whole vector. Returns the greatest.
  Register score(Scope& query, const IntExpr& row, const Span& keys) {
    const Register largest = builder_.variable(Scalar::lowest(dtype_), lanes_);
    const Lanes all = Lanes::of(lanes_, lanes_);
    emitter_.hoist(query, {attention_.scores}, {key_});
    emitter_.vectorized(query, keys, lanes_, lanes_, [&](Scope& step) {
      Register value = emitter_.value(step, attention_.scores);
      if (!step.lanes.is_full())
        value = builder_.apply(kWhere, {builder_.active(step.lanes), value, number(-INFINITY)});
      const IntExpr first = step.resolve(key_).substitute(step.lanes.variable, 0) - keys.start;
      builder_.store(scores_.memory, row * scores_.stride + first + all.variable, value, all);
      builder_.set(largest, builder_.apply(kLarger, {value, builder_.get(largest)}));
    });
    return builder_.fold(kLarger, builder_.get(largest), 1);
  }

  /// A mask such as -100 gives denormal weights, on which some processors multiply 50 times slower.
  Register unless_negligible(const Register& exponent) {
    if (emitter_.target.exact) return exponent;
    const Register least = number(dtype_ == DType::kFloat64 ? -700 : -80);
    return builder_.apply(kWhere,
                          {builder_.apply(kLess, {exponent, least}), number(-INFINITY), exponent});
  }

  void exponentiate(const IntExpr& row, const Span& keys, Register largest) {
    Register before;
    if (has_blocks_) {
      before = builder_.load(largest_, row);
      largest = builder_.apply(kLarger, {largest, before});
      builder_.store(largest_.memory, row, largest, {});
    }
    const Register shift = builder_.apply(
        kWhere, {builder_.apply(kEqual, {largest, number(-INFINITY)}), number(0), largest});
    const auto below = [&](const Register& x) {
      return builder_.apply(kExp, {unless_negligible(builder_.apply(kSub, {x, shift}))});
    };

    const Register total = builder_.variable(Scalar(0).to(dtype_), lanes_);
    const Lanes all = Lanes::of(lanes_, lanes_);
    if (has_blocks_) {
      const Register factor = below(before);
      scale_sums(row, factor);
      const Register earlier = builder_.load(totals_, row * lanes_ + all.variable, all);
      builder_.set(total, builder_.apply(kMul, {earlier, factor}));
    }
    update(scores_, row, keys.length, lanes_, [&](const Register& score) {
      const Register weight = below(score);
      builder_.set(total, builder_.apply(kAdd, {weight, builder_.get(total)}));
      return weight;
    });
    builder_.store(totals_.memory, row * lanes_ + all.variable, builder_.get(total), all);
  }

  void normalize(const Span& queries) {
    const Lanes all = Lanes::of(lanes_, lanes_);
    builder_.loop(queries.length, [&](const IntExpr& row) {
      const Register total =
          builder_.fold(kAdd, builder_.load(totals_, row * lanes_ + all.variable, all), 1);
      Register factor = builder_.apply(kDiv, {number(1), total});
      if (attention_.is_safe) {
        factor =
            builder_.apply(kWhere, {builder_.apply(kEqual, {total, number(0)}), number(0), factor});
      }
      scale_sums(row, factor);
    });
  }

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Nest& nest_;
  const Attention& attention_;
  const IntExpr& query_;
  const IntExpr& key_;
  const IntExpr& column_;
  DType dtype_;
  int lanes_;
  PanelProduct values_;
  std::optional<PanelProduct> keys_;

  int64_t block_queries_;
  int64_t block_keys_;
  bool has_blocks_;
  Strip scores_;
  Strip sums_;
  Strip largest_;
  Strip totals_;
};

}  // namespace

void schedule_attention(Emitter& emitter) { AttentionSchedule(emitter).emit(); }

}  // namespace fuseline::loops
