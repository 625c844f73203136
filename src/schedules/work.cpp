#include "schedules/work.h"

#include <set>

#include "fuseline/support/ranges.h"
#include "passes/origin.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// An extent that depends on another axis counts as at that one's start.
IntExpr points(const Shape& axes) {
  return count_points(axes).substitute([](const Atom& atom) {
    return atom.kind == Atom::Kind::kVariable ? std::optional<IntExpr>(0) : std::nullopt;
  });
}

}  // namespace

IntExpr count_operations(const Emitter& emitter) {
  const Nest& nest = emitter.nest;
  if (nest.fourier) return points(nest.axes) * nest.fourier->operations();
  IntExpr total;
  for (int index = 0; index < std::ssize(nest.exprs); ++index) {
    const Expr& expr = nest.exprs[index];
    const IntExpr count = points(emitter.varying_axes[index]);
    if (expr.kind == Expr::Kind::kApply && expr.op != ScalarOp::kCast)
      total += count * (expr.op == ScalarOp::kFma ? 2 : 1);
    if (expr.kind == Expr::Kind::kScan) total += count;
    if (expr.kind == Expr::Kind::kRotate)
      total += count * std::countr_zero<uint64_t>(expr.index.constant_term());
    if (expr.kind == Expr::Kind::kReduce) total += count * points(expr.axes);
    if (expr.kind == Expr::Kind::kSegment)
      total += floor_div(count, max(expr.index, 1)) * points(expr.axes);
    if (expr.kind == Expr::Kind::kGemm) total += 2 * count * nest.gemm.value().k.extent();
    if (expr.kind == Expr::Kind::kScore)
      total += 2 * count * nest.attention.value().gemm.value().k.extent();
  }
  return total;
}

IntExpr count_bytes(const Emitter& emitter, int buffer) {
  // A lookup or a slice touches only a part.
  const Nest& nest = emitter.nest;
  IntExpr touched;
  for (int expr = 0; expr < std::ssize(nest.exprs); ++expr) {
    if (nest.exprs[expr].buffer == buffer) touched += points(emitter.varying_axes[expr]);
  }
  for (const Store& store : nest.stores) {
    if (store.buffer == buffer) touched += points(nest.axes);
  }
  const IntExpr& elements = emitter.program.buffers[buffer].elements;
  return (touched == 0 || nest.fourier ? elements : min(elements, touched)) *
         size_of(emitter.dtype_of(buffer));
}

std::vector<int> source_nodes(std::span<const Nest> nests) {
  // Equal literals are merged, so one may come from an operator far away.
  const std::string literal = Primitive{Primitive::Kind::kLiteral}.node_kind();
  std::set<int> places;
  for (const Nest& nest : nests) {
    for (const Node* primitive : nest.nodes) {
      if (primitive->kind != literal || nest.nodes.size() == 1)
        places.insert(Origin::parse(primitive->source.scope).place);
    }
  }
  places.erase(-1);
  return {places.begin(), places.end()};
}

}  // namespace fuseline::backend
