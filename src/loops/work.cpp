#include "loops/work.h"

#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::loops {
namespace {

/// An extent that depends on another axis counts as at that one's start.
IntExpr points(const Shape& axes) {
  return count_points(axes).substitute([](const Atom& atom) {
    return atom.kind == Atom::Kind::kVariable ? std::optional<IntExpr>(0) : std::nullopt;
  });
}

/// The axes that an expression varies along.
const Shape& axes_of(const Nest& nest, int index, std::vector<std::optional<Shape>>& known) {
  if (known[index]) return *known[index];
  const Expr& expr = nest.exprs[index];
  const bool is_product = expr.kind == Expr::Kind::kProduct || expr.kind == Expr::Kind::kScore;
  Shape axes = is_product ? nest.axes : expr.index.variables();
  if (expr.kind == Expr::Kind::kScore) axes.back() = nest.contraction.value().depth;
  for (const int operand : expr.operands) {
    for (const IntExpr& axis : axes_of(nest, operand, known)) {
      const bool is_bound = expr.kind == Expr::Kind::kReduce && contains(expr.axes, axis);
      if (!contains(axes, axis) && !is_bound) axes.push_back(axis);
    }
  }
  return known[index].emplace(std::move(axes));
}

}  // namespace

IntExpr count_operations(const Nest& nest) {
  std::vector<std::optional<Shape>> known(nest.exprs.size());
  IntExpr total;
  for (int index = 0; index < std::ssize(nest.exprs); ++index) {
    const Expr& expr = nest.exprs[index];
    const IntExpr count = points(axes_of(nest, index, known));
    if (expr.kind == Expr::Kind::kApply && expr.op != ScalarOp::kCast)
      total += count * (expr.op == ScalarOp::kFma ? 2 : 1);
    if (expr.kind == Expr::Kind::kScan) total += count;
    if (expr.kind == Expr::Kind::kReduce) total += count * points(expr.axes);
    if (expr.kind == Expr::Kind::kProduct)
      total += 2 * count * nest.contraction.value().depth.extent();
    if (expr.kind == Expr::Kind::kScore)
      total += 2 * count * nest.attention.value().product.value().depth.extent();
  }
  return total;
}

IntExpr count_bytes(const Nest& nest, const std::vector<Buffer>& buffers,
                    const std::vector<int>& used) {
  std::vector<std::optional<Shape>> known(nest.exprs.size());
  IntExpr total;
  for (const int index : used) {
    const Buffer& buffer = buffers[index];
    IntExpr elements =
        buffer.kind == Buffer::Kind::kConstant ? buffer.constant.numel() : buffer.elements;

    // A lookup or a slice touches only a part.
    IntExpr touched;
    for (int expr = 0; expr < std::ssize(nest.exprs); ++expr) {
      if (nest.exprs[expr].buffer == index) touched += points(axes_of(nest, expr, known));
    }
    for (const Store& store : nest.stores) {
      if (store.buffer == index) touched += points(nest.axes);
    }
    total += (touched == 0 ? elements : min(elements, touched)) * size_of(buffer.dtype);
  }
  return total;
}

}  // namespace fuseline::loops
