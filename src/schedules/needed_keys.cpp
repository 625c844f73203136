#include "schedules/needed_keys.h"

#include <cmath>

#include "fuseline/support/ranges.h"

namespace fuseline::backend {
namespace {

using enum ScalarOp;

class KeyCounter {
 public:
  KeyCounter(Emitter& emitter, int lanes)
      : emitter_(emitter),
        builder_(emitter.builder),
        nest_(emitter.nest),
        attention_(nest_.attention.value()),
        key_(nest_.gemm.value().k),
        dtype_(nest_.exprs[attention_.scores].dtype),
        lanes_(lanes) {
    const bool has_weights =
        nest_.gemm.value().weights || (attention_.gemm && attention_.gemm->weights);
    if (attention_.gemm && !has_weights) find_masks(attention_.scores, masks_);
  }

  bool has_masks() const { return !masks_.empty(); }

  IntExpr count(const Scope& scope, const Span& queries) {
    const IntExpr& all = key_.extent();
    const Register zero = builder_.literal(Scalar(0).to(DType::kInt32));
    const Register last = builder_.variable(Scalar(0).to(DType::kInt32), lanes_);
    emitter_.serial(scope, queries, [&](Scope& row) {
      emitter_.vectorized(row, {key_, 0, 0, all}, lanes_, lanes_, [&](Scope& step) {
        const IntExpr first = step.resolve(key_).substitute(step.lanes.variable, 0);
        const Register vector = builder_.cast(builder_.index(floor_div(first, lanes_)), zero.dtype);
        const Register seen = builder_.apply(kWhere, {is_visible(step), vector, zero});
        builder_.set(last, builder_.apply(kLarger, {seen, builder_.get(last)}));
      });
    });
    const Register found =
        builder_.cast(builder_.fold(kLarger, builder_.get(last), 1), DType::kInt64);
    const IntExpr count = min((builder_.let(found, all) + 1) * lanes_, all);

    const Register poison = builder_.variable(Scalar(0).to(dtype_), lanes_);
    const Span hidden{key_, 0, count, all - count};
    probe(scope, hidden, attention_.gemm.value(), attention_.gemm.value().k, poison);
    probe(scope, hidden, nest_.gemm.value(), nest_.axes.back(), poison);
    const Register is_clean =
        builder_.apply(kEqual, {builder_.fold(kAdd, builder_.get(poison), 1), number(0)});
    return builder_.let(builder_.apply(
                            kWhere, {is_clean, builder_.index(count - 1), builder_.index(all - 1)}),
                        all) +
           1;
  }

 private:
  Register number(double value) { return builder_.literal(Scalar(value).to(dtype_)); }

  bool follows_gemm(int index) const {
    std::vector<bool> seen(nest_.exprs.size());
    for (std::vector<int> pending{index}; !pending.empty();) {
      const int next = pending.back();
      pending.pop_back();
      if (nest_.exprs[next].kind == Expr::Kind::kScore) return true;
      if (!seen[next]) append(pending, nest_.exprs[next].operands);
      seen[next] = true;
    }
    return false;
  }

  /// A test for scores that are -inf whatever the GEMM gives: `expr` is true, false or itself -inf.
  struct Mask {
    enum class Hides : uint8_t { kIfTrue, kIfFalse, kIfLowest };
    int expr;
    Hides hides;
  };

  void find_masks(int index, std::vector<Mask>& masks) const {
    const Expr& expr = nest_.exprs[index];
    if (expr.kind != Expr::Kind::kApply) return;
    const std::vector<int>& operands = expr.operands;
    if (expr.op == kCast && nest_.exprs[operands[0]].dtype == dtype_)
      find_masks(operands[0], masks);
    for (int side = 0; side < 2; ++side) {
      if (expr.op == kAdd && !follows_gemm(operands[side])) {
        masks.push_back({operands[side], Mask::Hides::kIfLowest});
        return find_masks(operands[1 - side], masks);
      }
      if (expr.op != kWhere || follows_gemm(operands[0])) continue;
      const Expr& other = nest_.exprs[operands[1 + side]];
      if (other.kind == Expr::Kind::kLiteral && other.literal.real() == -INFINITY) {
        masks.push_back({operands[0], side == 0 ? Mask::Hides::kIfTrue : Mask::Hides::kIfFalse});
        return find_masks(operands[2 - side], masks);
      }
    }
  }

  Register is_visible(Scope& step) {
    Register visible = builder_.active(step.lanes);
    for (const auto& [expr, hides] : masks_) {
      const Register hiding = hides == Mask::Hides::kIfLowest
                                  ? number(-INFINITY)
                                  : builder_.literal(hides == Mask::Hides::kIfTrue);
      visible = builder_.apply(
          kAnd, {visible, builder_.apply(kNotEqual, {emitter_.value(step, expr), hiding})});
    }
    return visible;
  }

  /// Adds 0 times the keys or the values in `keys` to `poison`, which so notices what is not
  /// finite.
  void probe(const Scope& scope, const Span& keys, const Gemm& gemm, const IntExpr& along,
             const Register& poison) {
    emitter_.serial(scope, keys, [&](Scope& key) {
      emitter_.vectorized(key, {along, 0, 0, along.extent()}, lanes_, lanes_, [&](Scope& step) {
        const Register value = builder_.load(emitter_.memory_of(gemm.right.buffer),
                                             step.resolve(gemm.right.address), step.lanes);
        builder_.set(poison, builder_.apply(kFma, {builder_.cast(value, dtype_), number(0),
                                                   builder_.get(poison)}));
      });
    });
  }

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Nest& nest_;
  const Attention& attention_;
  const IntExpr& key_;
  DType dtype_;
  int lanes_;
  std::vector<Mask> masks_;
};

}  // namespace

bool has_masks(Emitter& emitter) { return KeyCounter(emitter, 1).has_masks(); }

IntExpr count_needed_keys(Emitter& emitter, const Scope& scope, const Span& queries, int lanes) {
  return KeyCounter(emitter, lanes).count(scope, queries);
}

}  // namespace fuseline::backend
