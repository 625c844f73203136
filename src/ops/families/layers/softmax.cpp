// Softmax and its logarithm.

#include "ops/families/layers/standardization.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

/// `x` less its greatest element. A NaN need not count here, since it reaches the sum anyway.
Sym below_maximum(const Sym& x, int64_t dim, bool safe) {
  const Sym largest = reduce(kLarger, x, {dim});
  return x - (safe ? where(equal(largest, -INFINITY), 0, largest) : largest);
}

Sym log_softmax(const Sym& x, int64_t dim, bool safe) {
  const Sym shifted = below_maximum(x, dim, safe);
  return shifted - log(reduce(kAdd, exp(shifted), {dim}));
}

template <auto function, bool safe = false>
Sym along_dim(const Sym& x, int64_t dim, std::optional<DType> requested) {
  const DType dtype = requested.value_or(x.dtype());
  return function(widened_float(x.to(dtype)), x.wrap(dim), safe).to(dtype).contiguous();
}

template <auto function>
Sym along_dim_from_half(const Sym& x, int64_t dim, bool half_to_float) {
  require(!half_to_float, "half_to_float is not defined on the CPU");
  return along_dim<function>(x, dim, x.dtype());
}

}  // namespace

// To fuse attention, `fusion/softmax_match.cpp` recognises exactly these steps.
Sym softmax(const Sym& x, int64_t dim, bool safe) {
  const Sym weights = exp(below_maximum(x, dim, safe));
  const Sym total = reduce(kAdd, weights, {dim});
  return weights * (safe ? where(equal(total, 0), 0, 1 / total) : 1 / total);
}

void add_softmax(Table& table) {
  table.add("aten::softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
            along_dim<softmax>);
  table.add("aten::_safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
            along_dim<softmax, true>);
  table.add("aten::log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
            along_dim<log_softmax>);
  table.add("aten::_softmax(Tensor self, int dim, bool half_to_float) -> Tensor",
            along_dim_from_half<softmax>);
  table.add("aten::_log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor",
            along_dim_from_half<log_softmax>);
}

}  // namespace fuseline::ops
