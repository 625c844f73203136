// Running sums and products, and their inverse.

#include "ops/table.h"

namespace fuseline::ops {
namespace {

/// Like eager, it accumulates floats in float64.
template <ScalarOp op>
Sym running(const Sym& x, int64_t dim, std::optional<DType> requested) {
  const DType dtype = requested.value_or(is_floating(x.dtype()) ? x.dtype() : DType::kInt64);
  require(dtype != DType::kBool, "it is not defined for bool");
  const Layout layout = Layout::row_major(x.sizes());
  if (x.size(dim) == 1) return x.copy(dtype, layout);
  const Sym wide = x.to(dtype).to(is_floating(dtype) ? DType::kFloat64 : dtype);
  return x.tracer()
      .emit({Primitive::Kind::kScan, op, {x.wrap(dim)}}, {wide}, wide.dtype(), layout)
      .to(dtype);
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
  table.add(
      "aten::diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> "
      "Tensor",
      diff);
}

}  // namespace fuseline::ops
