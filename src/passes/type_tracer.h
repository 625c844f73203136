#pragma once

#include <optional>

#include "fuseline/ir/type.h"
#include "ops/sym.h"
#include "tensor/guards.h"

namespace fuseline {

/// Runs operators on types alone.
class TypeTracer : public Tracer {
 public:
  Sym input(DType dtype, const Layout& layout) { return Sym({this, dtype, layout}); }

  /// Nothing unless `type` is that of a tensor on the CPU, with a dtype and sizes.
  std::optional<Sym> input(const Type& type) {
    const TensorType& details = type.details();
    const std::optional<DType> dtype = details.dtype();
    const std::optional<Layout> layout = details.layout();
    if (!dtype || !layout || !(details.device.empty() || details.device == "cpu"))
      return std::nullopt;
    check_sizes(layout->sizes);
    return input(*dtype, *layout);
  }

  Sym constant(const Tensor& tensor) override {
    const Sym memory = input(tensor.dtype(), Layout::of(tensor));
    return tensor.provenance.is_conjugate ? memory.conjugate() : memory;
  }

  Sym table(DType dtype, const Dims& sizes,
            const std::function<void(const Tensor&)>& /*fill*/) override {
    return input(dtype, Layout::row_major({sizes.begin(), sizes.end()}));
  }

  bool knows_offsets() const override { return false; }

  /// The elements in the largest primitive's result so far.
  int64_t largest = 0;

 protected:
  void perform(const Primitive& /*primitive*/, const std::vector<Sym>& /*operands*/,
               Storage& result) override {
    largest = std::max(largest, estimate(result.layout.numel()));
  }
};

}  // namespace fuseline
