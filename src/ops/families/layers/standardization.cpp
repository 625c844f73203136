#include "ops/families/layers/standardization.h"

namespace fuseline::ops {

using OptionalSym = std::optional<Sym>;

Sym widened_float(const Sym& x) {
  require(is_floating(x.dtype()), "it needs a floating-point tensor, not {}", name_of(x.dtype()));
  return x.widened();
}

Sym mean_over(const Sym& x, const Dims& dims) {
  const IntExpr count = product(mapped(dims, [&](int64_t dim) { return x.size(dim); }));
  return reduce(ScalarOp::kAdd, x, dims) / x.tracer().size(count).to(x.dtype());
}

Sym inverse_root(const Sym& square, const Sym& eps) {
  return 1 / sqrt(square + eps.to(square.dtype()));
}

Standardized standardize(const Sym& x, const Dims& dims, const Sym& eps) {
  const Sym mean = mean_over(x, dims);
  const Sym centred = x - mean;
  const Sym variance = mean_over(centred * centred, dims);
  const Sym scale = inverse_root(variance, eps);
  return {centred * scale, mean, variance, scale};
}

OptionalSym parameter(const OptionalSym& given, const Sym& x, const Shape& expected,
                      int64_t trailing) {
  if (!given) return std::nullopt;
  require(decide_equal(given->sizes(), expected), "expected a parameter of sizes {}, not {}",
          to_string(expected), given->str());
  require(given->dtype() == x.dtype() || given->dtype() == computation_dtype(x.dtype()),
          "a parameter of dtype {} does not suit an input of dtype {}", name_of(given->dtype()),
          name_of(x.dtype()));
  Sym result = given->widened();
  for (int64_t added = 0; added < trailing; ++added) result = result.unsqueeze(-1);
  return result;
}

OptionalSym per_channel(const OptionalSym& given, const Sym& x) {
  require(x.rank() >= 2, "the input needs at least two dimensions");
  return parameter(given, x, {x.size(1)}, x.rank() - 2);
}

Sym affine(const Sym& x, const OptionalSym& weight, const OptionalSym& bias) {
  if (weight && bias) return fma(x, *weight, *bias);
  if (weight) return x * *weight;
  return bias ? x + *bias : x;
}

}  // namespace fuseline::ops
