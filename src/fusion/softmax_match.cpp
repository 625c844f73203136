// Recognises a softmax among the primitives. This must follow the way in which `softmax` in
// `ops/families/layers/softmax.cpp` writes one.

#include "fusion/softmax_match.h"

#include <cmath>

#include "fuseline/support/ranges.h"
#include "ops/primitive.h"

namespace fuseline::backend {
namespace {

using enum ScalarOp;

/// Each step takes a value and returns its operand, or null, which the later steps pass on.
class Matcher {
 public:
  explicit Matcher(const Layout& layout) : layout_(layout) {}

  std::optional<Softmax> match(const Value* value) {
    const Value* result = through_copies(value);
    const bool replaces_nan = is_map(result, kWhere);
    if (replaces_nan) result = through_copies(without_nan(result));
    const bool divides = is_map(result, kDiv);
    const Value* weights = operand(result, divides ? kDiv : kMul, 0);
    const Value* factor = by_row(operand(result, divides ? kDiv : kMul, 1));
    const Value* shifted = operand(weights, kExp, 0);
    const Value* scores = operand(shifted, kSub, 0);
    const Value* largest = by_row(operand(shifted, kSub, 1));

    // The safe form shifts by 0 in place of -inf, and multiplies by 0 in place of 1 / 0.
    const bool is_safe = is_map(factor, kWhere) && !divides;
    const Value* total = is_safe ? operand(factor, kWhere, 2) : factor;
    if (!divides)
      total = is_literal(operand(total, kDiv, 0), 1) ? operand(total, kDiv, 1) : nullptr;
    if (is_safe) {
      if (!is_zero_where(factor, total, 0) ||
          !is_zero_where(largest, operand(largest, kWhere, 2), -INFINITY))
        return std::nullopt;
      largest = operand(largest, kWhere, 2);
    }

    const bool fits = scores && covers(scores) && covers(weights) &&
                      reduces(total, kAdd, weights) &&
                      (reduces(largest, kLarger, scores) || reduces(largest, kMaximum, scores));
    if (!fits || !is_closed(value)) return std::nullopt;
    using enum ZeroRows;
    return Softmax{scores, replaces_nan ? kAllUndefined : (is_safe ? kOnlyNegativeInfinity : kNone),
                   nodes_};
  }

 private:
  void note(const Value* value) {
    if (!contains(nodes_, value->node())) nodes_.push_back(value->node());
  }

  static bool is_map(const Value* value, ScalarOp op) {
    return value && value->node()->kind == Primitive{Primitive::Kind::kMap, op}.node_kind();
  }

  static bool is_literal(const Value* value, double number) {
    return value && is_kind(*value->node(), Primitive::Kind::kLiteral) &&
           Primitive::of(*value->node()).literal.real() == number;
  }

  /// Whether `value` has all the elements, in order, with rows of the right length.
  bool covers(const Value* value) const {
    const Layout layout = layout_of(*value);
    return layout.rank() >= 2 && layout.is_row_major() && layout.numel() == layout_.numel() &&
           layout.numel() == layout_of(*root_of(value)).numel() && layout.offset == 0 &&
           layout.sizes.back() == layout_.sizes.back();
  }

  const Value* through_copies(const Value* value) {
    while (value && covers(value) && dtype_of(*value) == computation_dtype(dtype_of(*value))) {
      if (value->node()->kind != kView && !is_map(value, kCast)) return value;
      note(value);
      const Value* source = value->node()->inputs()[0];
      if (dtype_of(*source) != dtype_of(*value)) break;
      value = source;
    }
    return nullptr;
  }

  const Value* operand(const Value* value, ScalarOp op, size_t index) {
    if (!is_map(value, op)) return nullptr;
    note(value);
    return value->node()->inputs()[index];
  }

  /// What `value` repeats along each row.
  const Value* by_row(const Value* value) {
    if (!value || value->node()->kind != kView) return nullptr;
    const Layout view = layout_of(*value);
    const Layout base = layout_of(*root_of(value));
    if (view.rank() != base.rank() || view.rank() == 0 || view.offset != 0 ||
        view.strides.back() != 0)
      return nullptr;
    for (int64_t dim = 0; dim < view.rank() - 1; ++dim) {
      if (view.sizes[dim] != base.sizes[dim] ||
          (view.sizes[dim] != 1 && view.strides[dim] != base.strides[dim]))
        return nullptr;
    }
    note(value);
    return root_of(value);
  }

  /// What `value` is, but for a 0 in place of each NaN.
  const Value* without_nan(const Value* value) {
    const Value* source = operand(value, kWhere, 2);
    const Value* condition = operand(value, kWhere, 0);
    const bool fits = operand(condition, kNotEqual, 0) == source &&
                      operand(condition, kNotEqual, 1) == source &&
                      is_literal(operand(value, kWhere, 1), 0);
    return fits ? source : nullptr;
  }

  /// Whether `value` is 0 where `tested` is `number`.
  bool is_zero_where(const Value* value, const Value* tested, double number) {
    const Value* condition = operand(value, kWhere, 0);
    return tested && operand(condition, kEqual, 0) == tested &&
           is_literal(operand(condition, kEqual, 1), number) &&
           is_literal(operand(value, kWhere, 1), 0);
  }

  bool reduces(const Value* value, ScalarOp op, const Value* source) {
    if (!value || !is_kind(*value->node(), Primitive::Kind::kReduce)) return false;
    const Primitive primitive = Primitive::of(*value->node());
    note(value);
    return primitive.op == op && value->node()->inputs()[0] == source &&
           primitive.dims == Dims{layout_of(*source).rank() - 1};
  }

  bool is_closed(const Value* result) const {
    return result->uses().size() == 1 && all_of(nodes_, [&](const Node* node) {
             return node == result->node() || all_of(node->output()->uses(), [&](const Use& use) {
                      return contains(nodes_, use.user);
                    });
           });
  }

  const Layout& layout_;
  std::vector<const Node*> nodes_;
};

}  // namespace

std::optional<Softmax> match_softmax(const Value* value) {
  return Matcher(layout_of(*value)).match(value);
}

}  // namespace fuseline::backend
