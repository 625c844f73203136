// Operators on quantised tensors: PyTorch's own matmuls of int8, and the pairs that PT2E inserts.

#include "ops/compose.h"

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

/// `scaled` is the input over the scale.
Sym onto_grid(const Sym& scaled, const Sym& zero, int64_t low, int64_t high, DType dtype) {
  require(is_integer(dtype), "it quantises to integers, not to {}", name_of(dtype));
  const auto holds = [&](int64_t bound) { return Scalar(bound).to(dtype).integer() == bound; };
  require(holds(low) && holds(high), "{} cannot hold the range from {} to {}", name_of(dtype), low,
          high);
  return clamp(round(scaled) + zero.to(scaled.dtype()), Scalar(low), Scalar(high)).to(dtype);
}

Sym to_quantize(const Sym& x) {
  require(computation_dtype(x.dtype()) == DType::kFloat32, "it needs floats of at most 32 bits");
  return x.widened();
}

void require_stored_as(const Sym& x, DType dtype) {
  require(x.dtype() == dtype, "the tensor is of {}, not of {}", name_of(x.dtype()), name_of(dtype));
}

/// `vector`, so that it broadcasts along the `axis` of `x`.
Sym along_axis(const Sym& vector, const Sym& x, int64_t axis) {
  require(vector.rank() == 1, "it needs a vector of scales, and one of zero points");
  return extended(vector, x.rank() - x.wrap(axis));
}

Sym quantize_per_tensor(const Sym& x, double scale, int64_t zero, int64_t low, int64_t high,
                        DType dtype) {
  return onto_grid(to_quantize(x) * (1 / scale), x.tracer().literal(zero), low, high, dtype);
}

Sym dequantize_per_tensor(const Sym& x, double scale, int64_t zero, int64_t, int64_t, DType dtype,
                          std::optional<DType> wanted) {
  require_stored_as(x, dtype);
  const DType result = wanted.value_or(DType::kFloat32);
  require(is_floating(result), "the result must be of floats");
  const Sym centred = (x.to(result).widened() - Scalar(zero)).to(result);
  return (centred.widened() * scale).to(result);
}

Sym quantize_per_channel(const Sym& x, const Sym& scales, const Sym& zeros, int64_t axis,
                         int64_t low, int64_t high, DType dtype) {
  const Sym factors = aten("reciprocal", along_axis(scales, x, axis));
  return onto_grid(aten("mul", to_quantize(x), factors), along_axis(zeros, x, axis), low, high,
                   dtype);
}

Sym dequantize_per_channel(const Sym& x, const Sym& scales, const std::optional<Sym>& zeros,
                           int64_t axis, int64_t, int64_t, DType dtype,
                           std::optional<DType> wanted) {
  require_stored_as(x, dtype);
  Sym centred = x;
  if (zeros) {
    // In floats, the difference of small integers is the same, and the weights stay one conversion
    // away from what is stored.
    const Sym points = along_axis(*zeros, x, axis);
    const bool is_small = size_of(dtype) == 1 && size_of(points.dtype()) >= 4 &&
                          is_integer(points.dtype()) && scales.dtype() == DType::kFloat32;
    centred =
        is_small ? x.to(DType::kFloat32) - points.to(DType::kFloat32) : aten("sub", x, points);
  }
  return aten("mul", centred, along_axis(scales, x, axis)).to(wanted.value_or(DType::kFloat32));
}

}  // namespace

void add_quantized(Table& table) {
  table.add("aten::_int_mm(Tensor self, Tensor mat2) -> Tensor", int_mm);
  table.add("aten::_weight_int8pack_mm(Tensor self, Tensor mat2, Tensor scales) -> Tensor",
            int8_weight_mm);

  const auto schema = [](std::string_view name, std::string_view grid) {
    return fmt::format(
        "quantized_decomposed::{}(Tensor input, {}, int quant_min, int quant_max, ScalarType "
        "dtype{}) "
        "-> Tensor",
        name, grid, name.starts_with("de") ? ", *, ScalarType? out_dtype=None" : "");
  };
  table.add(schema("quantize_per_tensor", "float scale, int zero_point"), quantize_per_tensor);
  table.add(schema("dequantize_per_tensor", "float scale, int zero_point"), dequantize_per_tensor);
  table.add(schema("quantize_per_channel", "Tensor scales, Tensor zero_points, int axis"),
            quantize_per_channel);
  table.add(schema("dequantize_per_channel", "Tensor scales, Tensor? zero_points, int axis"),
            dequantize_per_channel);
}

}  // namespace fuseline::ops
