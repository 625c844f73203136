// Integrals of samples, by the trapezoidal rule.

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

void require_spacing(const Arg& spacing) {
  require(spacing.is<Sym>() ? spacing.tensor().dtype() != DType::kBool : !spacing.is<bool>(),
          "the spacing cannot be of bools");
}

/// Twice the area under each interval between neighbouring samples, but for a factor that is a
/// number.
Sym doubled_areas(const Sym& y, const Arg& spacing, int64_t dim) {
  require(y.rank() > 0 && y.dtype() != DType::kBool, "it needs a dimension, and numbers");
  const auto ends = [&](const Sym& x, int64_t along, std::string_view op) {
    return aten(op, aten("slice", x, along, 1), aten("slice", x, along, 0, -1));
  };
  dim = y.wrap(dim);
  if (!spacing.is<Sym>()) return ends(y, dim, "add");

  Sym x = spacing.tensor();
  if (x.rank() == 1) {
    require(decide_equal(x.size(0), y.size(dim)), "it needs one position for each sample");
    x = extended(x, y.rank() - dim);
  }
  while (x.rank() < y.rank()) x = x.unsqueeze(0);
  return aten("mul", ends(y, dim, "add"), ends(x, dim, "sub"));
}

Sym trapezoid(const Sym& y, const Arg& spacing, int64_t dim) {
  require_spacing(spacing);
  const bool is_empty = y.rank() > 0 && decide_equal(y.size(dim), 0);
  if (is_empty) return aten("sum", y, Dims{dim}, false, y.dtype());
  if (spacing.is<Sym>())
    return aten("div", aten("sum", doubled_areas(y, spacing, dim), Dims{y.wrap(dim)}), 2.0);

  // The ends count half.
  require(y.dtype() != DType::kBool, "it is not defined for bool");
  const Sym ends = aten("add", aten("select", y, dim, 0), aten("select", y, dim, -1));
  return aten("mul", aten("sub", aten("sum", y, Dims{dim}), aten("mul", ends, 0.5)), spacing);
}

Sym running_trapezoid(const Sym& y, const Arg& spacing, int64_t dim) {
  require_spacing(spacing);
  const Sym areas = doubled_areas(y, spacing, dim);
  if (spacing.is<Sym>()) return aten("div", aten("cumsum", areas, y.wrap(dim)), 2.0);
  return aten("cumsum", aten("mul", areas, spacing.number().real() / 2), dim);
}

}  // namespace

void add_integrals(Table& table) {
  constexpr std::string_view kIntegrals =
      "aten::{0}.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor "
      "aten::{0}.dx(Tensor y, *, Scalar dx=1, int dim=-1) -> Tensor";
  table.add(for_each_name("trapezoid", kIntegrals) +
                "aten::trapz.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor "
                "aten::trapz.dx(Tensor y, *, float dx=1., int dim=-1) -> Tensor",
            trapezoid);
  table.add(for_each_name("cumulative_trapezoid", kIntegrals), running_trapezoid);
}

}  // namespace fuseline::ops
