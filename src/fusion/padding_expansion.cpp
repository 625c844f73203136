// Padding that is read through windows, as in pooling. See `fuser.h`.
//
// Loops cannot be split at its seams, since a window straddles them. So each read takes the nearest
// element that exists, and then chooses between that and the fill.

#include "fuseline/support/ranges.h"
#include "fusion/fuser.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// The choice is made once for a vector, which must lie along the dimensions further in.
constexpr int64_t kLeastInnerElements = 8;

bool is_fill(const Value* part) {
  return is_kind(*root_of(part)->node(), Primitive::Kind::kLiteral);
}

}  // namespace

bool Fuser::can_clamp(const Node& node, int64_t dim, const ElementUse& use) const {
  const std::vector<Value*>& parts = node.inputs();
  const auto fill = std::ranges::find_if(parts, is_fill);
  const auto differs = [&](const Value* part) { return root_of(part) != root_of(*fill); };
  const Layout layout = layout_of(*node.output());
  if (fill == parts.end() || std::ranges::count_if(parts, differs) != 1 ||
      layout_of(**std::ranges::find_if(parts, differs)).is_surely_empty() ||
      estimate(layout.strides[dim]) < kLeastInnerElements)
    return false;

  const Nest& nest = drafts_[use.nest].nest;
  const IntExpr coordinate = coordinates_of(layout, use)[dim];
  return !nest.gemm && !nest.axes.empty() && coordinate.variables().size() > 1 &&
         use.address.stride_along(nest.axes.back()) == IntExpr(1) &&
         !coordinate.depends_on(nest.axes.back());
}

Expr Fuser::expand_padding(const Node& node, int64_t dim, const ElementUse& use) {
  const Value* fill = *std::ranges::find_if(node.inputs(), is_fill);
  Shape position = coordinates_of(layout_of(*node.output()), use);
  auto part = node.inputs().begin();
  for (; root_of(*part) == root_of(fill); ++part) position[dim] += -layout_of(**part).sizes[dim];

  // Written without `max`, the range stays tight enough for the padding further in to simplify.
  const Layout source = layout_of(**part);
  const IntExpr wanted = position[dim];
  position[dim] = -min(-min(wanted, source.sizes[dim] - 1), 0);

  const auto index = [&](const IntExpr& value) {
    return add(use, {.kind = Expr::Kind::kIndex, .dtype = DType::kInt64, .index = value});
  };
  const int is_inside = add(use, {.kind = Expr::Kind::kApply,
                                  .dtype = DType::kBool,
                                  .op = ScalarOp::kEqual,
                                  .operands = {index(position[dim]), index(wanted)}});
  drafts_[use.nest].operations += 4;
  return {.kind = Expr::Kind::kApply,
          .op = ScalarOp::kWhere,
          .operands = {is_inside, require_element(use, *part, source.address(position)),
                       require_element(use, fill, 0)}};
}

}  // namespace fuseline::backend
