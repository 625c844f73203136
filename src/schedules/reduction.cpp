// Nests with rows: those with reductions, rotations, a scan or an indexed store.
//
//   for each row, in parallel:
//     for each reduction, in order: for each element of the row: accumulate
//     (a rotation puts the row in scratch memory instead, and rotates it there)
//     store what the row has only one of
//     for each element of the row: compute and store
//
// Vectors run along the row if it is contiguous, and else across neighbouring rows.

#include <set>

#include "fuseline/support/ranges.h"
#include "schedules/emitter.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using enum ScalarOp;
using Kind = Expr::Kind;

constexpr int64_t kShortRow = 4;

/// A sum of more steps than this carries its rounding errors along.
constexpr int64_t kMaxPlainSteps = 32;

/// A running reduction in each lane.
class Accumulator {
 public:
  Accumulator(KernelBuilder& builder, const Expr& reduction, int lanes, bool is_long)
      : builder_(builder),
        op_(reduction.op),
        identity_(identity_of(op_, reduction.dtype)),
        total_(builder.variable(identity_, lanes)) {
    if (is_long && op_ == kAdd && is_floating(reduction.dtype))
      error_ = builder.variable(identity_, lanes);
  }

  /// Takes in every active lane of `value`.
  void add_all(Register value, const Lanes& lanes) {
    if (value.lanes < lanes.count || !lanes.is_full()) {
      value = builder_.apply(kWhere, {builder_.active(lanes), value, builder_.literal(identity_)});
    }
    add(builder_.fold(op_, value, total_.lanes));
  }

  void add(const Register& value) {
    const Register before = builder_.get(total_);
    const Register after = builder_.apply(op_, {value, before});
    builder_.set(total_, after);
    if (!error_) return;

    // Knuth's two-sum: what the addition lost, exactly.
    const auto minus = [&](const Register& a, const Register& b) {
      return builder_.apply(kSub, {a, b});
    };
    const Register taken = minus(after, before);
    const Register lost =
        builder_.apply(kAdd, {minus(before, minus(after, taken)), minus(value, taken)});
    builder_.set(*error_, builder_.apply(kAdd, {builder_.get(*error_), lost}));
  }

  Register result(int lanes) {
    Register total = builder_.get(total_);
    if (error_) {
      // An infinite sum leaves a NaN as its error.
      const Register error = builder_.get(*error_);
      total = builder_.apply(kWhere, {builder_.apply(kEqual, {error, error}),
                                      builder_.apply(kAdd, {total, error}), total});
    }
    return builder_.fold(op_, total, lanes);
  }

 private:
  KernelBuilder& builder_;
  ScalarOp op_;
  Scalar identity_;
  Register total_;
  std::optional<Register> error_;
};

class ReductionSchedule {
 public:
  explicit ReductionSchedule(Emitter& emitter)
      : emitter_(emitter), nest_(emitter.nest), rows_(nest_.row_axes.value()) {
    std::set<int> seen;
    for (const int value : emitter.stored_values()) find_reductions(value, seen);
    Shape rest = nest_.axes;
    std::erase_if(rest, [&](const IntExpr& axis) { return contains(rows_, axis); });
    passes_.push_back({-1, rest, emitter.stored_values()});
    for (const Store& store : nest_.stores) {
      const bool is_per_row =
          store.offset.empty() && !rest.empty() &&
          !any_of(rest, [&](const IntExpr& axis) { return store.address.depends_on(axis); }) &&
          !emitter.varies(store.value, rest);
      (is_per_row ? row_stores_ : element_stores_).push_back(store);
    }
  }

  void emit() {
    std::vector<Emitter::Tiling> tilings(rows_.begin(), rows_.end());
    if (runs_across_rows()) {
      tilings.back().block = emitter_.wide_lanes();
      emitter_.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
        emitter_.vectorized(scope, spans.back(),
                            lanes_for(spans.back().length, emitter_.narrow_lanes()),
                            emitter_.wide_lanes(), [&](Scope& step) { emit_row(step, false); });
      });
    } else {
      for (const Pass& pass : passes_) {
        if (!pass.axes.empty())
          emitter_.stage_shared_operands(pass.axes.back(), count_points(rows_));
      }
      choose_kept_values();
      emitter_.parallel(tilings,
                        [&](Scope& scope, const std::vector<Span>&) { emit_row(scope, true); });
    }

    const int64_t rows = estimate(count_points(rows_));
    const int64_t segments = segment_ < 0 ? 1 : estimate(max(nest_.exprs[segment_].index, 1));
    const int64_t steps =
        1 + estimate(count_points(longest_pass().axes)) / segments / emitter_.narrow_lanes();
    emitter_.finish_kernel("reduction", rows * steps * emitter_.cost());
  }

 private:
  /// One loop over a row: a reduction, a rotation or, last of all, the stores.
  struct Pass {
    int reduction;
    Shape axes;
    std::vector<int> roots;
    std::set<int> kept;  ///< What it leaves in scratch memory for later passes.
  };

  void find_reductions(int index, std::set<int>& seen) {
    if (!seen.insert(index).second) return;
    const Expr& expr = nest_.exprs[index];
    for (const int operand : expr.operands) find_reductions(operand, seen);
    if (expr.kind == Kind::kScan) scan_ = index;
    if (expr.kind == Kind::kSegment) segment_ = index;
    if (expr.kind == Kind::kReduce || expr.kind == Kind::kRotate || expr.kind == Kind::kSegment)
      passes_.push_back({index, expr.axes, expr.operands});
  }

  /// If several passes are equally long, this is the first.
  const Pass& longest_pass() const {
    return *std::ranges::max_element(passes_, {}, [](const Pass& pass) {
      return pass.axes.empty() ? -1 : estimate(count_points(pass.axes));
    });
  }

  bool is_rotation(int index) const {
    return index >= 0 && nest_.exprs[index].kind == Kind::kRotate;
  }

  bool runs_across_rows() const {
    const auto rotates = [&](const Pass& pass) { return is_rotation(pass.reduction); };
    if (rows_.empty() || any_of(passes_, rotates)) return false;
    // The lanes of a vector must lie in one segment.
    if (segment_ >= 0) {
      const auto moves = [&](int bound) { return emitter_.varies(bound, {rows_.back()}); };
      return !any_of(std::span(nest_.exprs[segment_].operands).subspan(1), moves);
    }
    if (passes_.size() == 1) return rows_.back() == nest_.axes.back();
    // The chunks of a first stage differ in length, so they cannot share a vector.
    if (count_points(passes_[0].axes).depends_on(rows_.back())) return false;
    const IntExpr& along = longest_pass().axes.back();
    const int64_t length = estimate(along.extent());
    if (length <= kShortRow) return estimate(rows_.back().extent()) > length;

    int balance = 0;
    for (const Expr& expr : nest_.exprs) {
      const auto jumps = [&](const IntExpr& axis) {
        return !expr.operands.empty() && emitter_.varies(expr.operands[0], {axis});
      };
      const auto moves = [&](const IntExpr& axis) {
        return expr.index.depends_on(axis) || jumps(axis);
      };
      const auto is_contiguous = [&](const IntExpr& axis) {
        return expr.index.stride_along(axis) == IntExpr(1) && !jumps(axis);
      };
      if (expr.kind == Kind::kLoad && moves(along) && moves(rows_.back()))
        balance += int{is_contiguous(rows_.back())} - int{is_contiguous(along)};
    }
    return balance > 0 && estimate(rows_.back().extent()) > 1;
  }

  /// Whether computing a value again costs no more than fetching it: a load, or one cheap step from
  /// a single value that varies along the row.
  bool is_cheap(int index, const Shape& axes) const {
    const Expr& expr = nest_.exprs[index];
    if (expr.kind == Kind::kLoad) {
      return expr.operands.empty() &&
             std::abs(estimate(expr.index.stride_along(axes.back()).value_or(2))) <= 1;
    }
    const auto varying = std::count_if(expr.operands.begin(), expr.operands.end(),
                                       [&](int operand) { return emitter_.varies(operand, axes); });
    return expr.kind == Kind::kIndex ||
           (expr.kind == Kind::kApply && info(expr.op).cost == 1 && varying == 1);
  }

  /// A pass that meets what an earlier pass over the same axes computed has that one keep it.
  void choose_kept_values() {
    std::map<int, Pass*> computed_by;
    const int64_t max_bytes = emitter_.target.caches.l2_bytes / 2;
    int64_t bytes = 0;
    for (Pass& pass : passes_) {
      const int64_t length = std::min(count_points(pass.axes).range().high, max_bytes);
      const bool is_fixed = count_points(pass.axes).is_constant();
      std::set<int> seen;
      for (std::vector<int> pending = pass.roots; !pending.empty();) {
        const int index = pending.back();
        pending.pop_back();
        if (!emitter_.varies(index, pass.axes) || is_rotation(index) || !seen.insert(index).second)
          continue;

        Pass& first = *computed_by.try_emplace(index, &pass).first->second;
        const int64_t more =
            first.kept.contains(index) ? 0 : length * size_of(nest_.exprs[index].dtype);
        if (&first != &pass && first.axes == pass.axes && is_fixed && !is_cheap(index, pass.axes) &&
            bytes + more < max_bytes) {
          first.kept.insert(index);
          bytes += more;
        } else if (nest_.exprs[index].kind != Kind::kChoice) {
          append(pending, nest_.exprs[index].operands);
        }
      }
    }
  }

  void emit_row(Scope& row, bool along_row) {
    for (const Pass& pass : passes_) {
      const bool is_vectorized = along_row && !pass.axes.empty();
      const int narrow =
          is_vectorized ? lanes_for(pass.axes.back().extent(), emitter_.narrow_lanes()) : 1;
      const int wide = is_vectorized ? emitter_.wide_lanes() : 1;
      std::erase_if(row.kept, [&](const auto& entry) {
        return !is_rotation(entry.first) &&
               !all_of(entry.second.address.variables(),
                       [&](const IntExpr& axis) { return contains(pass.axes, axis); });
      });
      emitter_.hoist(row, pass.roots, pass.axes);
      if (pass.reduction < 0) return emit_stores(row, pass.axes, narrow, wide);

      std::map<int, Scope::Kept> kept;
      for (const int value : pass.kept) kept[value] = scratch_row(value, pass.axes);
      const auto for_each_element = [&](const std::function<void(Scope&, const Register&)>& take) {
        const auto visit = [&](Scope& step) {
          take(step, emitter_.value(step, pass.roots[0]));
          for (const auto& [value, place] : kept) keep(step, place, emitter_.value(step, value));
        };
        if (pass.reduction != segment_) return emitter_.loops(row, pass.axes, narrow, wide, visit);
        for (const Span& span : spans_of_segment(row))
          along_row ? emitter_.vectorized(row, span, narrow, wide, visit)
                    : emitter_.serial(row, span, visit);
      };

      if (is_rotation(pass.reduction)) {
        const Scope::Kept place = scratch_row(pass.reduction, pass.axes);
        for_each_element([&](Scope& step, const Register& element) { keep(step, place, element); });
        rotate_blocks(place.memory, count_points(pass.axes),
                      static_cast<int>(pin(nest_.exprs[pass.reduction].index)));
        row.kept[pass.reduction] = place;
      } else {
        Accumulator total(builder(), nest_.exprs[pass.reduction],
                          along_row ? narrow : row.lanes.count, is_long(pass, wide));
        for_each_element([&](Scope& step, const Register& element) {
          along_row ? total.add_all(element, step.lanes) : total.add(element);
        });
        row.values[pass.reduction] = total.result(row.lanes.count);
      }
      row.kept.merge(kept);
    }
  }

  /// What the row's segment has of each span of its axis.
  std::vector<Span> spans_of_segment(Scope& row) {
    const Expr& segment = nest_.exprs[segment_];
    const Register begin = emitter_.value(row, segment.operands[1]);
    const Register end = emitter_.value(row, segment.operands[2]);
    std::vector<Span> spans = emitter_.spans(row, segment.axes[0]);
    for (Span& span : spans) {
      const IntExpr limit = span.start + span.length;
      const auto clamped = [&](const Register& bound, const Register& least) {
        return builder().apply(kSmaller,
                               {builder().apply(kLarger, {bound, least}), builder().index(limit)});
      };
      const Register first = clamped(begin, builder().index(span.start));
      span.start = builder().let(first, limit + 1);
      span.length = builder().let(builder().apply(kSub, {clamped(end, first), first}), limit + 1);
    }
    return spans;
  }

  bool is_long(const Pass& pass, int wide) const {
    if (pass.reduction == segment_) return false;
    const IntExpr steps = count_points({pass.axes.begin(), pass.axes.end() - 1}) *
                          ceil_div(pass.axes.back().extent(), wide);
    return nest_.exprs[pass.reduction].is_second_stage || steps.range().high > kMaxPlainSteps;
  }

  Scope::Kept scratch_row(int value, const Shape& axes) {
    const Shape extents = mapped(axes, [](const IntExpr& axis) { return axis.extent(); });
    return {builder().scratch(nest_.exprs[value].dtype, product(extents).constant_term()),
            Layout::row_major(extents).address(axes)};
  }

  void keep(const Scope& step, const Scope::Kept& place, const Register& value) {
    builder().store(place.memory, step.resolve(place.address), value, step.lanes);
  }

  /// In each round, a lane adds its own value to its partner's, or subtracts it.
  void rotate_blocks(int memory, const IntExpr& length, int size) {
    const Lanes lanes = Lanes::of(size, size);
    builder().loop(floor_div(length, size), [&](const IntExpr& block) {
      const IntExpr address = block * size + lanes.variable;
      Register values = builder().load(memory, address, lanes);
      for (int distance = 1; distance < size; distance *= 2) {
        std::vector<int> partners;
        std::vector<int> picks;
        for (int lane = 0; lane < size; ++lane) {
          partners.push_back(lane ^ distance);
          picks.push_back((lane & distance) == 0 ? lane : size + lane);
        }
        const Register own = builder().shuffle(values, builder().apply(kNeg, {values}), picks);
        values = builder().apply(kAdd, {builder().shuffle(values, values, partners), own});
      }
      builder().store(memory, address, values, lanes);
    });
  }

  void emit_stores(Scope& row, const Shape& axes, int narrow, int wide) {
    emitter_.store_results(row, row_stores_);
    std::optional<Accumulator> running;
    if (scan_ >= 0) running.emplace(builder(), nest_.exprs[scan_], row.lanes.count, false);
    const bool is_ordered = running || !nest_.stores.front().offset.empty();
    emitter_.loops(row, axes, narrow, is_ordered ? 1 : wide, [&](Scope& step) {
      if (running) {
        running->add(emitter_.value(step, nest_.exprs[scan_].operands[0]));
        step.values[scan_] = running->result(row.lanes.count);
      }
      emitter_.store_results(step, element_stores_);
    });
  }

  KernelBuilder& builder() const { return emitter_.builder; }

  Emitter& emitter_;
  const Nest& nest_;
  const Shape& rows_;
  std::vector<Pass> passes_;
  std::vector<Store> row_stores_;
  std::vector<Store> element_stores_;
  int scan_ = -1;
  int segment_ = -1;
};

}  // namespace

void schedule_reduction(Emitter& emitter) { ReductionSchedule(emitter).emit(); }

}  // namespace fuseline::backend
