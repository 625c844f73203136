// Operators on quantised tensors: PyTorch's own products of int8, and the pairs that PT2E inserts.

#include "ops/table.h"

namespace fuseline::ops {
namespace {

Sym narrow_matmul(const Sym& a, const Sym& b, DType sums) {
  require(a.rank() == 2 && b.rank() == 2, "it needs two matrices");
  require(decide_equal(a.size(1), b.size(0)), "the inner sizes {} and {} differ", a.size(1).str(),
          b.size(0).str());
  return a.tracer().emit({Primitive::Kind::kMatmul}, {a, b}, sums,
                         Layout::row_major({a.size(0), b.size(1)}));
}

Sym int_mm(const Sym& a, const Sym& b) {
  require(is_integer(a.dtype()) && size_of(a.dtype()) == 1 && b.dtype() == DType::kInt8,
          "it needs matrices of int8");
  return narrow_matmul(a.to(DType::kInt32), b, DType::kInt32);
}

Sym int8_weight_mm(const Sym& x, const Sym& weight, const Sym& scales) {
  require(computation_dtype(x.dtype()) == DType::kFloat32 && weight.dtype() == DType::kInt8 &&
              scales.dtype() == x.dtype(),
          "it needs floats of at most 32 bits, a weight of int8, and scales of the floats' dtype");
  require(weight.rank() == 2 && decide_equal(scales.sizes(), {weight.size(0)}),
          "it needs a matrix of weights, and a scale for each of its rows");
  return (narrow_matmul(x.widened(), weight.transpose(0, 1), DType::kFloat32) * scales.widened())
      .to(x.dtype());
}

Sym onto_grid(const Sym& x, const Sym& reciprocal, const Sym& zero, int64_t low, int64_t high,
              DType dtype) {
  require(computation_dtype(x.dtype()) == DType::kFloat32, "it needs floats of at most 32 bits");
  require(is_integer(dtype), "it quantises to integers, not to {}", name_of(dtype));
  return clamp(round(x.widened() * reciprocal) + zero, Scalar(low), Scalar(high)).to(dtype);
}

/// A zero point of 0 is left out, so that weights stay a plain conversion times their scales.
Sym off_grid(const Sym& x, const Sym& scale, const std::optional<Sym>& zero, DType dtype,
             std::optional<DType> wanted) {
  require(x.dtype() == dtype, "the tensor is of {}, not of {}", name_of(x.dtype()), name_of(dtype));
  const DType result = wanted.value_or(DType::kFloat32);
  require(is_floating(result), "the result must be of floats");
  const Sym whole = x.to(result).widened();
  const Sym centred = zero && !is_literal(*zero, 0)
                          ? (whole - zero->to(whole.dtype())).to(result).widened()
                          : whole;
  return (centred * scale.to(whole.dtype())).to(result);
}

Sym quantize_per_tensor(const Sym& x, double scale, int64_t zero, int64_t low, int64_t high,
                        DType dtype) {
  const auto number = [&](const Scalar& value) {
    return x.tracer().literal(value.to(DType::kFloat32));
  };
  return onto_grid(x, number(1 / scale), number(zero), low, high, dtype);
}

Sym dequantize_per_tensor(const Sym& x, double scale, int64_t zero, int64_t, int64_t, DType dtype,
                          std::optional<DType> wanted) {
  return off_grid(x, x.tracer().literal(scale), x.tracer().literal(zero), dtype, wanted);
}

}  // namespace

void add_quantized(Table& table) {
  table.add("aten::_int_mm(Tensor self, Tensor mat2) -> Tensor", int_mm);
  table.add("aten::_weight_int8pack_mm(Tensor self, Tensor mat2, Tensor scales) -> Tensor",
            int8_weight_mm);

  const std::string grid =
      "Tensor input, float scale, int zero_point, int quant_min, int quant_max, ScalarType dtype";
  table.add(fmt::format("quantized_decomposed::quantize_per_tensor({}) -> Tensor", grid),
            quantize_per_tensor);
  table.add(fmt::format("quantized_decomposed::dequantize_per_tensor({}, *, ScalarType? "
                        "out_dtype=None) -> Tensor",
                        grid),
            dequantize_per_tensor);
}

}  // namespace fuseline::ops
