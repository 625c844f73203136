#include "ops/families/gradients/gradients.h"

#include "ops/families/indexing/selection.h"

namespace fuseline::ops {

Sym incoming(const Sym& grad, const Shape& sizes) {
  require(is_floating(grad.dtype()) && decide_equal(grad.sizes(), sizes),
          "expected a floating-point gradient of sizes {}, not {}", to_string(sizes), grad.str());
  return grad.widened();
}

Arg masked_gradients(const Dims& mask, const std::vector<std::function<Sym()>>& gradients) {
  require(mask.size() == gradients.size(), "the output mask needs {} flags", gradients.size());
  std::vector<Arg> results(mask.size());
  for (size_t index = 0; index < mask.size(); ++index) {
    if (mask[index] != 0) results[index] = gradients[index]();
  }
  return Arg::tuple(std::move(results));
}

Sym scattered(const Sym& values, int64_t dim, const Sym& index, const IntExpr& size) {
  Shape sizes = values.sizes();
  sizes[dim] = size;
  const Sym total = values.like(0).copy(values.dtype(), Layout::row_major(sizes));
  if (values.layout().is_empty()) return total;

  Layout start{values.sizes(), total.layout().strides};
  start.strides[dim] = 0;
  Selection(total, start, {dim}, {index.expand(values.sizes())}, false)
      .write(values, ScalarOp::kAdd);
  return total;
}

}  // namespace fuseline::ops
