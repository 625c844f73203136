#include "fusion/nest.h"

#include <bit>
#include "fuseline/support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

bool cuts_axis(const Expr& expr, const IntExpr& axis) {
  return expr.kind == Expr::Kind::kChoice && expr.index == axis;
}

std::vector<Shape*> axis_lists(Nest& nest) {
  std::vector<Shape*> lists{&nest.axes};
  if (nest.row_axes) lists.push_back(&*nest.row_axes);
  for (Expr& expr : nest.exprs) {
    if (!expr.axes.empty()) lists.push_back(&expr.axes);
  }
  return lists;
}

/// An axis must stay as it is if the extent of another depends on it, or segments lie on it.
bool must_stay(Nest& nest, const IntExpr& axis) {
  const auto has_segments = [&](const Expr& expr) {
    return expr.kind == Expr::Kind::kSegment && expr.axes[0] == axis;
  };
  return any_of(nest.exprs, has_segments) || any_of(axis_lists(nest), [&](const Shape* list) {
           return any_of(*list,
                         [&](const IntExpr& other) { return other.extent().depends_on(axis); });
         });
}

void replace_axis(Nest& nest, const IntExpr& axis, const Shape& replacements,
                  const IntExpr& value) {
  for (IntExpr* index : nest.indices()) *index = index->substitute(axis, value);
  for (Shape* list : axis_lists(nest)) {
    const auto place = std::find(list->begin(), list->end(), axis);
    if (place != list->end())
      list->insert(list->erase(place), replacements.begin(), replacements.end());
  }
}

/// Turns `axis` into `outer * factor + inner` where an index divides it by `factor`.
bool split_an_axis(Nest& nest) {
  std::vector<AtomPtr> divisions;
  for (const IntExpr* index : nest.indices()) {
    index->for_each_atom([&](const AtomPtr& atom) {
      const bool divides =
          atom->kind == Atom::Kind::kQuotient || atom->kind == Atom::Kind::kRemainder;
      if (divides && atom->right.is_constant()) divisions.push_back(atom);
    });
  }
  for (const AtomPtr& division : divisions) {
    for (const IntExpr& axis : division->left.variables()) {
      const IntExpr stride = division->left.stride_along(axis).value_or(0);
      const int64_t step = stride.is_constant() ? std::abs(stride.constant_term()) : 0;
      if (step == 0 || floor_mod(division->right, step) != 0) continue;
      const IntExpr factor = floor_div(division->right, step);
      if (factor == 1 || factor == axis.extent() || floor_mod(axis.extent(), factor) != 0) continue;
      if (nest.has_cuts(axis) || must_stay(nest, axis)) continue;

      const IntExpr outer = IntExpr::variable("outer", floor_div(axis.extent(), factor));
      const IntExpr inner = IntExpr::variable("inner", factor);
      replace_axis(nest, axis, {outer, inner}, outer * factor + inner);
      return true;
    }
  }
  return false;
}

bool can_merge(Nest& nest, const IntExpr& outer, const IntExpr& inner) {
  const auto keeps_together = [&](const Shape* list) {
    const auto place = std::find(list->begin(), list->end(), outer);
    if (place == list->end()) return !contains(*list, inner);
    return place + 1 != list->end() && place[1] == inner;
  };
  const auto walks_as_one = [&](const IntExpr* index) {
    const std::optional<IntExpr> step = index->stride_along(inner);
    return step && index->stride_along(outer) == *step * inner.extent();
  };
  return !nest.has_cuts(inner) && !must_stay(nest, outer) && !must_stay(nest, inner) &&
         all_of(axis_lists(nest), keeps_together) && all_of(nest.indices(), walks_as_one);
}

bool merge_two_axes(Nest& nest) {
  for (const Shape* list : axis_lists(nest)) {
    for (size_t place = 1; place < list->size(); ++place) {
      const IntExpr outer = (*list)[place - 1];
      const IntExpr inner = (*list)[place];
      if (!can_merge(nest, outer, inner)) continue;

      const IntExpr merged = IntExpr::variable("merged", outer.extent() * inner.extent());
      for (Expr& expr : nest.exprs) {
        if (!cuts_axis(expr, outer)) continue;
        expr.index = merged;
        for (IntExpr& cut : expr.cuts) cut *= inner.extent();
      }
      replace_axis(nest, outer, {}, 0);
      replace_axis(nest, inner, {merged}, merged);
      return true;
    }
  }
  return false;
}

const Shape& find_varying_axes(const Nest& nest, int index,
                               std::vector<std::optional<Shape>>& known) {
  if (known[index]) return *known[index];
  const Expr& expr = nest.exprs[index];
  // What is read from memory that the nest writes may change at every point.
  const bool is_everywhere = expr.kind == Expr::Kind::kGemm || expr.kind == Expr::Kind::kScan ||
                             expr.kind == Expr::Kind::kScore ||
                             any_of(nest.stores, [&](const Store& store) {
                               return !store.offset.empty() && store.buffer == expr.buffer;
                             });
  Shape axes = is_everywhere ? nest.axes : expr.index.variables();
  if (expr.kind == Expr::Kind::kRotate && !is_everywhere) axes = expr.axes;
  if (expr.kind == Expr::Kind::kScore) axes.back() = nest.gemm.value().k;
  for (const int operand : expr.operands) {
    for (const IntExpr& axis : find_varying_axes(nest, operand, known)) {
      if (!contains(axes, axis) && !contains(expr.axes, axis)) axes.push_back(axis);
    }
  }
  return known[index].emplace(std::move(axes));
}

}  // namespace

Layout Convolution::rows() const {
  Shape sizes{image.extent()};
  for (const SpatialAxis& slide : spatial) sizes.push_back(slide.outputs);
  return Layout::row_major(sizes);
}

int64_t Fourier::operations() const {
  const auto passes = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(length - 1)));
  return 5 * length * passes * input.parts * output.parts / 4;
}

int Nest::add(Expr expr) {
  exprs.push_back(std::move(expr));
  return static_cast<int>(exprs.size()) - 1;
}

Shape Nest::boundaries(const IntExpr& axis) const {
  Shape result{0, axis.extent()};
  for (const Expr& expr : exprs) {
    if (cuts_axis(expr, axis)) append(result, expr.cuts);
  }
  // Symbolic cuts come from one cat, whose parts are not empty, so they are ordered for all sizes.
  std::sort(result.begin(), result.end(),
            [](const IntExpr& a, const IntExpr& b) { return decide_less(a, b); });
  result.erase(std::unique(result.begin(), result.end()), result.end());
  return result;
}

bool Nest::has_cuts(const IntExpr& axis) const {
  return any_of(exprs, [&](const Expr& expr) { return cuts_axis(expr, axis); });
}

bool Nest::has_passes() const {
  return any_of(exprs, [](const Expr& expr) { return !expr.axes.empty(); });
}

std::vector<IntExpr*> Nest::indices() {
  std::vector<IntExpr*> result;
  for (Expr& expr : exprs) {
    if (expr.kind == Expr::Kind::kLoad || expr.kind == Expr::Kind::kIndex)
      result.push_back(&expr.index);
  }
  for (Store& store : stores) result.push_back(&store.address);
  if (sorting) result.insert(result.end(), {&sorting->keys.address, &sorting->positions.address});
  return result;
}

std::vector<Shape> Nest::varying_axes() const {
  std::vector<std::optional<Shape>> known(exprs.size());
  for (int index = 0; index < std::ssize(exprs); ++index) find_varying_axes(*this, index, known);
  return mapped(known, [](const std::optional<Shape>& axes) { return axes.value(); });
}

void simplify_axes(Nest& nest) {
  while (merge_two_axes(nest)) {
  }
  while (split_an_axis(nest)) {
  }
  while (merge_two_axes(nest)) {
  }
}

IntExpr count_points(const Shape& axes) {
  return product(mapped(axes, [](const IntExpr& axis) { return axis.extent(); }));
}

}  // namespace fuseline::backend
