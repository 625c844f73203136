// Nests with a GEMM whose left matrix is a softmax, which is never stored whole (flash attention):
//
//   for each head and block of queries, in parallel:
//     find the last key that a mask lets any of them see
//     for each block of keys up to that:
//       multiply the queries by the keys, in tiles
//       for each query: compute the scores; if the greatest has grown, scale the earlier sums
//       for each query: take the exponentials of the scores, below the greatest so far
//       multiply the exponentials by the values, in tiles, and add that to the sums
//     for each query: divide by the total, compute the epilogue, and store
//
// Decoding has few queries and many keys. There each block of keys is an item with a softmax of
// its own, and a second kernel merges those. This rounds differently, so the shapes alone choose
// it.

#include <bit>
#include <cmath>
#include <numeric>

#include "fuseline/support/ranges.h"
#include "schedules/blocking.h"
#include "schedules/needed_keys.h"
#include "schedules/online_softmax.h"
#include "schedules/panel_gemm.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using enum ScalarOp;

/// A causal mask lets a taller block of queries skip too few keys.
constexpr int64_t kMaxBlockQueries = 104;

/// With no more keys than this, searching the mask costs more than skipping saves.
constexpr int64_t kMaxUnskippedKeys = 128;

class AttentionSchedule {
 public:
  explicit AttentionSchedule(Emitter& emitter)
      : emitter_(emitter),
        builder_(emitter.builder),
        nest_(emitter.nest),
        attention_(nest_.attention.value()),
        heads_(nest_.axes.begin(), nest_.axes.end() - 2),
        query_(nest_.axes.end()[-2]),
        key_(nest_.gemm.value().k),
        column_(nest_.axes.back()),
        dtype_(nest_.exprs[attention_.scores].dtype),
        lanes_(std::max(2, lanes_for(key_.extent(), emitter.target.lanes(dtype_)))),
        values_(emitter, nest_.gemm.value(), query_, column_),
        softmax_(emitter, lanes_, values_.tile().lanes) {
    if (attention_.gemm) keys_.emplace(emitter, *attention_.gemm, query_, key_);
    const int64_t width = values_.tile().width();
    padded_columns_ = (column_.extent().range().high + width - 1) / width * width;
    choose_key_blocks();
    choose_query_blocks();

    // Rows lie a little more than their length apart, so that they fall in other sets of the cache.
    scores_ = scratch_matrix(block_keys_ + lanes_);
  }

  void emit() {
    const IntExpr rows = count_points(heads_) * query_.extent();
    const bool is_decoding = query_.extent().range().high <= values_.tile().rows &&
                             estimate(count_points(heads_)) < kEnoughItems &&
                             key_.extent().range().high > 2 * block_keys_;
    const int64_t scores = estimate(rows * key_.extent()) / lanes_;
    const int64_t cycles = scores * (2 * estimate(column_.extent()) + emitter_.cost());
    is_decoding ? emit_by_key_block(cycles) : emit_by_query_block(cycles);
  }

 private:
  // A panel of the values takes half of L1.
  void choose_key_blocks() {
    const Target& target = emitter_.target;
    const int64_t unit = keys_ ? keys_->tile().width() : lanes_;
    const int64_t most = std::max(k_block(target) * 2 / 3, unit);
    block_keys_ = key_.extent().is_constant() ? block_size(pin(key_.extent()), most, unit)
                                              : most / unit * unit;
  }

  void choose_query_blocks() {
    // A block must be whole tiles of both GEMMs, and its scores should stay in L2.
    Tile both = values_.tile();
    if (keys_) both.rows = std::lcm(both.rows, keys_->tile().rows);
    const int64_t fitting = resident_bytes(emitter_.target) / (block_keys_ * size_of(dtype_));
    const bool skips = key_.extent().range().high > kMaxUnskippedKeys && has_masks(emitter_);
    const int64_t most =
        std::max<int64_t>(skips ? std::min(kMaxBlockQueries, fitting) : fitting, both.rows);
    const GemmWork work{estimate(query_.extent()), estimate(count_points(heads_)), 1, most, true};
    block_queries_ = choose_row_blocks(emitter_.target, both, work).size;
    if (!skips || query_.extent().range().high <= most) return;

    // Which keys are skipped must not depend on the cores. So it is decided for fixed groups of
    // queries, which the blocks divide.
    const auto whole_tiles = [&](int64_t rows) { return static_cast<uint64_t>(rows / both.rows); };
    group_queries_ = both.rows * static_cast<int64_t>(std::bit_floor(whole_tiles(most)));
    block_queries_ =
        std::min(group_queries_,
                 both.rows * static_cast<int64_t>(std::bit_ceil(whole_tiles(block_queries_))));
  }

  Strip scratch_matrix(int64_t width) {
    return {builder_.scratch(dtype_, block_queries_ * width), 0, width};
  }

  OnlineSoftmax::State scratch_state() {
    return {scratch_matrix(padded_columns_), scratch_matrix(1), scratch_matrix(lanes_)};
  }

  std::vector<Emitter::Tiling> for_each_head(const std::vector<Emitter::Tiling>& inner) const {
    std::vector<Emitter::Tiling> tilings(heads_.begin(), heads_.end());
    append(tilings, inner);
    return tilings;
  }

  IntExpr count_keys(const Scope& scope, const Span& queries) {
    if (group_queries_ == 0) return key_.extent();
    const IntExpr start = floor_div(queries.start, group_queries_) * group_queries_;
    const Span group{query_, 0, start, block_length(query_.extent(), group_queries_, start)};
    return count_needed_keys(emitter_, scope, group, lanes_);
  }

  void emit_by_query_block(int64_t cycles) {
    const bool has_blocks = key_.extent().range().high > block_keys_;
    const OnlineSoftmax::State state = scratch_state();
    const auto attend_to_all = [&](Scope& scope, const std::vector<Span>& spans) {
      const Span& queries = spans.back();
      if (has_blocks) softmax_.clear(state, queries.length);
      const IntExpr count = count_keys(scope, queries);
      builder_.loop(has_blocks ? ceil_div(count, block_keys_) : 1, [&](const IntExpr& block) {
        const IntExpr start = block * block_keys_;
        attend(scope, queries, {key_, 0, start, min(block_keys_, count - start)}, state,
               has_blocks);
      });
      finish(scope, queries, state);
    };
    emitter_.parallel(for_each_head({{query_, block_queries_}}), attend_to_all);
    emitter_.finish_kernel("attention", cycles);
  }

  void emit_by_key_block(int64_t cycles) {
    // For each head, block and query, a row holds the sums, the totals and the largest score.
    const IntExpr blocks = ceil_div(key_.extent(), block_keys_);
    const int64_t stride = padded_columns_ + 2 * lanes_;
    Shape sizes = mapped(heads_, [](const IntExpr& axis) { return axis.extent(); });
    append(sizes, Shape{blocks, query_.extent(), stride});
    const Layout layout = Layout::row_major(sizes);
    const int buffer = emitter_.add_temporary(dtype_, layout.numel());
    const auto stored_state = [&](const Scope& scope, const IntExpr& block) {
      Shape place = heads_;
      append(place, Shape{block, 0, 0});
      const int memory = emitter_.memory_of(buffer);
      const IntExpr start = scope.resolve(layout.address(place));
      return OnlineSoftmax::State{.sums = {memory, start, stride},
                                  .largest = {memory, start + padded_columns_ + lanes_, stride},
                                  .totals = {memory, start + padded_columns_, stride}};
    };
    const Span queries{query_, 0, 0, query_.extent()};

    emitter_.parallel(for_each_head({{key_, block_keys_}}),
                      [&](Scope& scope, const std::vector<Span>& spans) {
                        const IntExpr block = floor_div(spans.back().start, block_keys_);
                        attend(scope, queries, spans.back(), stored_state(scope, block), false);
                      });
    emitter_.finish_kernel("attention", cycles);

    const OnlineSoftmax::State merged = scratch_state();
    emitter_.parallel(for_each_head({}), [&](Scope& scope, const std::vector<Span>&) {
      softmax_.clear(merged, queries.length);
      builder_.loop(blocks, [&](const IntExpr& block) {
        builder_.loop(queries.length, [&](const IntExpr& row) {
          softmax_.merge(merged, stored_state(scope, block), row);
        });
      });
      finish(scope, queries, merged);
    });
    emitter_.finish_kernel("attention output", estimate(layout.numel()));
  }

  Register number(double value) { return builder_.literal(Scalar(value).to(dtype_)); }

  /// Calls `body` for each part of `span` that is as wide as the tile.
  void for_each_panel(const Span& span, int width, const std::function<void(const Span&)>& body) {
    builder_.loop(ceil_div(span.length, width), [&](const IntExpr& index) {
      body({span.axis, 0, span.start + index * width,
            block_length(span.length, width, index * width)});
    });
  }

  /// Takes a block of keys into `state`, which is replaced unless it `continues`.
  void attend(Scope scope, const Span& queries, const Span& keys, const OnlineSoftmax::State& state,
              bool continues) {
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
      softmax_.raise_largest(state, row, score(query, row, keys), continues);
    });
    builder_.loop(queries.length, [&](const IntExpr& row) {
      softmax_.exponentiate(state, row, scores_, keys.length, continues);
    });

    const auto left = [&](const IntExpr& row, const Shape&) {
      return Strip{scores_.memory, row * scores_.stride, 1};
    };
    for_each_panel(
        {column_, 0, 0, column_.extent()}, values_.tile().width(), [&](const Span& panel) {
          multiply(emitter_, values_.tile(),
                   {.rows = queries.length,
                    .all_rows = query_.extent(),
                    .k = {keys.length},
                    .left = left,
                    .right = values_.right_block(scope, keys, panel),
                    .sums = {state.sums.memory, state.sums.start + panel.start, state.sums.stride},
                    .adds = continues});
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

  void finish(const Scope& scope, const Span& queries, const OnlineSoftmax::State& state) {
    builder_.loop(queries.length, [&](const IntExpr& row) { softmax_.normalize(state, row); });
    emitter_.emit_epilogue(scope, state.sums, queries, {column_, 0, 0, column_.extent()},
                           values_.tile().lanes);
  }

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Nest& nest_;
  const Attention& attention_;
  Shape heads_;
  const IntExpr& query_;
  const IntExpr& key_;
  const IntExpr& column_;
  DType dtype_;
  int lanes_;
  PanelGemm values_;
  OnlineSoftmax softmax_;
  std::optional<PanelGemm> keys_;

  int64_t padded_columns_;
  int64_t block_keys_;
  int64_t block_queries_;
  int64_t group_queries_ = 0;  ///< It is 0 if no keys are skipped.
  Strip scores_;
};

}  // namespace

void schedule_attention(Emitter& emitter) { AttentionSchedule(emitter).emit(); }

}  // namespace fuseline::backend
