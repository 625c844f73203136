// Running sums, products and extremes, and differences.

#include "ops/table.h"

namespace fuseline::ops {
namespace {

/// `op` on each element and those before it along `dim`.
Sym scan(ScalarOp op, const Sym& x, int64_t dim) {
  const Layout layout = Layout::row_major(x.sizes());
  if (x.size(dim) == 1) return x.copy(x.dtype(), layout);
  return x.tracer().emit({Primitive::Kind::kScan, op, {x.wrap(dim)}}, {x}, x.dtype(), layout);
}

/// Like eager, it accumulates floats in float64.
template <ScalarOp op>
Sym running(const Sym& x, int64_t dim, std::optional<DType> requested) {
  const DType dtype = requested.value_or(is_inexact(x.dtype()) ? x.dtype() : DType::kInt64);
  require(dtype != DType::kBool, "it is not defined for bool");
  return scan(op, x.to(dtype).to(is_inexact(dtype) ? promote_types(dtype, DType::kFloat64) : dtype),
              dim)
      .to(dtype);
}

/// The extreme so far, and its last position. A NaN stays.
template <ScalarOp op>
Arg running_extreme(const Sym& x, int64_t dim) {
  const Sym wide = x.widened();
  const Sym extreme = scan(op, wide, dim);
  const Sym places = where(equal(wide, extreme) | isnan(wide), positions(x, dim), 0);
  return Arg::tuple({extreme.to(x.dtype()), scan(ScalarOp::kLarger, places, dim)});
}

Sym logcumsumexp(const Sym& x, int64_t dim) {
  require(is_floating(x.dtype()), "it needs a floating-point dtype, not {}", name_of(x.dtype()));
  return scan(ScalarOp::kLogAddExp, x.to(DType::kFloat64), dim).to(x.dtype());
}

template <ScalarOp op>
Sym running_in_place(const Sym& x, int64_t dim, std::optional<DType> requested) {
  require(requested.value_or(x.dtype()) == x.dtype(), "the dtype must be that of the tensor");
  return write(x, running<op>(x, dim, x.dtype()));
}

Sym diff(const Sym& x, int64_t order, int64_t dim, const std::optional<Sym>& before,
         const std::optional<Sym>& after) {
  require(x.rank() > 0 && order >= 0, "it needs a dimension, and an order that is not negative");
  std::vector<Sym> parts{x};
  if (before) parts.insert(parts.begin(), *before);
  if (after) parts.push_back(*after);
  require(all_of(parts, [&](const Sym& part) { return part.rank() == x.rank(); }),
          "what goes before or after the tensor must have its number of dimensions");

  Sym result = parts.size() > 1 ? cat(parts, dim) : x;
  dim = x.wrap(dim);
  if (order == 0) return x.copy(x.dtype(), preserved_layout(x.layout()));
  if (decide_equal(result.size(dim), 0))
    return result.copy(result.dtype(), Layout::row_major(result.sizes()));
  for (; order > 0 && !decide_equal(result.size(dim), 0); --order) {
    const IntExpr length = result.size(dim) - 1;
    const Sym later = result.narrow(dim, 1, length).widened();
    const Sym earlier = result.narrow(dim, 0, length).widened();
    result =
        (result.dtype() == DType::kBool ? later ^ earlier : later - earlier).to(result.dtype());
  }
  return result;
}

}  // namespace

void add_scans(Table& table) {
  table.add("aten::cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
            running<ScalarOp::kAdd>);
  table.add("aten::cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
            running<ScalarOp::kMul>);
  table.add("aten::cumsum_(Tensor(a!) self, int dim, *, ScalarType? dtype=None) -> Tensor(a!)",
            running_in_place<ScalarOp::kAdd>);
  table.add("aten::cumprod_(Tensor(a!) self, int dim, *, ScalarType? dtype=None) -> Tensor(a!)",
            running_in_place<ScalarOp::kMul>);
  table.add("aten::cummax(Tensor self, int dim) -> (Tensor values, Tensor indices)",
            running_extreme<ScalarOp::kMaximum>);
  table.add("aten::cummin(Tensor self, int dim) -> (Tensor values, Tensor indices)",
            running_extreme<ScalarOp::kMinimum>);
  table.add(
      for_each_name("logcumsumexp _logcumsumexp", "aten::{0}(Tensor self, int dim) -> Tensor"),
      logcumsumexp);
  table.add(
      "aten::diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> "
      "Tensor",
      diff);
}

}  // namespace fuseline::ops
