// The gradients of the distances between rows, with respect to the first of each pair.

#include <cmath>

#include "ops/compose.h"
#include "ops/families/gradients/gradients.h"

namespace fuseline::ops {
namespace {

/// The derivative of a norm, whose value is `length`, by one of its elements.
Sym norm_slope(const Sym& element, const Sym& length, double order) {
  const Sym sign = aten("sign", element);
  if (order == 0 || order == 1) return sign * order;
  if (order == INFINITY) return where(equal(abs(element), length), sign, 0);
  const Sym slope = order == 2 ? element / length : sign * pow(abs(element) / length, order - 1);
  return where(equal(length, 0) | equal(element, 0), 0, slope);
}

Sym cdist_gradient(const Sym& grad, const Sym& a, const Sym& b, double order,
                   const Sym& distances) {
  require(a.rank() >= 2 && b.rank() >= 2 && b.dtype() == a.dtype() && grad.dtype() == a.dtype(),
          "it needs matrices of one dtype");
  const Sym difference = a.widened().unsqueeze(-2) - b.widened().unsqueeze(-3);
  const Sym terms = incoming(grad, distances.sizes()).unsqueeze(-1) *
                    norm_slope(difference, distances.widened().unsqueeze(-1), order);
  return summed(terms, {terms.rank() - 2}).to(a.dtype()).contiguous();
}

/// Each pair adds to the gradients of both its rows. A row's difference from itself is 0, and adds
/// nothing.
Sym pdist_gradient(const Sym& grad, const Sym& x, double order, const Sym& distances) {
  require(x.rank() == 2 && distances.rank() == 1, "it needs a matrix and its distances");
  if (distances.layout().is_empty()) return x.like(0).copy(x.dtype(), Layout::row_major(x.sizes()));
  const Sym rows = x.tracer().iota(x.size(0));
  const Sym first = smaller(rows.unsqueeze(1), rows);
  const Sym second = larger(rows.unsqueeze(1), rows);
  const Sym earlier = first * (2 * x.tracer().size(x.size(0)) - first - 1) / 2;
  const Sym pair = where(equal(first, second), 0, earlier + second - first - 1);
  return cdist_gradient(where(equal(first, second), 0, pick(grad, 0, pair)), x, x, order,
                        pick(distances, 0, pair));
}

}  // namespace

void add_distance_gradients(Table& table) {
  table.add(
      "aten::_cdist_backward(Tensor grad, Tensor x1, Tensor x2, float p, Tensor cdist) -> Tensor",
      cdist_gradient);
  table.add("aten::_pdist_backward(Tensor grad, Tensor self, float p, Tensor pdist) -> Tensor",
            pdist_gradient);
}

}  // namespace fuseline::ops
