// Quantised models. The back end finds the bytes behind a pair of QuantizeLinear and
// DequantizeLinear, and behind a cast to int32, and multiplies them by its dot products.

#include <numeric>

#include "formats/onnx/operators/windows.h"
#include "formats/onnx/tensors.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

using DType::kFloat32;
using DType::kInt32;

/// Integers, and the one among them that stands for 0.
struct Grid {
  Term values;
  Term zero;
};

bool is_single(const Term& x) {
  const std::optional<Dims> sizes = x.facts.fixed_sizes();
  return sizes && count_elements(*sizes) == 1;
}

/// A scale or a zero point, so that it broadcasts along the `axis` of `x`.
Term per_channel(const Term& given, const Term& x, int64_t axis) {
  if (is_single(given)) return reshape(given, {});
  return given.rank() == 1 ? along(given, x, axis) : given;
}

/// A scale or a zero point, broadcast as the attributes of `op` say. There may be one for each
/// block along the axis.
Term per_element(Operation& op, const Term& given, const Term& x) {
  const int64_t axis = op.integer("axis", 1);
  const int64_t block = op.integer("block_size", 0);
  if (block <= 0) return per_channel(given, x, axis);
  return slice(aten("repeat_interleave", given, block, axis), axis, 0, size(x, axis));
}

Term zero_point(Operation& op, size_t index, DType dtype) {
  const Term given = op.optional_input(index);
  return given.is_none() ? Tensor::from(dtype, {}, {0}) : given;
}

bool is_zero(const Term& x) {
  const auto is_nothing = [](const Scalar& element) { return element.real() == 0; };
  return x.tensor() && all_of(x.tensor()->values(), is_nothing);
}

/// The dot products take weights of int8, so constant ones of uint8 are moved down by 128.
Grid as_signed(const Term& weights, const Term& zero) {
  if (!weights.tensor() || weights.dtype() != DType::kUInt8) return {weights, zero};
  const Tensor source = weights.tensor()->contiguous();
  const Tensor moved = Tensor::empty(DType::kInt8, source.sizes());
  const auto* bytes = static_cast<const uint8_t*>(source.data());
  std::transform(bytes, bytes + source.numel(), static_cast<int8_t*>(moved.data()),
                 [](uint8_t byte) { return static_cast<int8_t>(byte - 128); });
  return {moved, cast(zero, kInt32) - 128};
}

/// The sum of the constant int8 `weights` of each output, which are along their first or last axis.
Tensor sums_by_output(const Tensor& weights, bool are_first) {
  const Tensor source = weights.contiguous();
  const int64_t outputs = are_first ? source.sizes().front() : source.sizes().back();
  const int64_t count = source.numel();
  const int64_t run = are_first && outputs > 0 ? count / outputs : 1;
  const Tensor sums = Tensor::empty(kInt32, {outputs});
  auto* totals = static_cast<uint32_t*>(sums.data());
  std::fill_n(totals, outputs, 0);
  for (const auto *next = static_cast<const int8_t*>(source.data()), *end = next + count;
       next != end;) {
    for (int64_t output = 0; output < outputs; ++output, next += run)
      totals[output] = std::accumulate(next, next + run, totals[output]);
  }
  return sums;
}

bool is_layer_of_bytes(const Grid& x, const Grid& weights) {
  return weights.values.tensor() && weights.values.dtype() == DType::kInt8 &&
         weights.values.tensor()->numel() > 0 && is_single(x.zero);
}

Term centred(const Grid& grid, int64_t axis) {
  return cast(grid.values, kInt32) - per_channel(cast(grid.zero, kInt32), grid.values, axis);
}

// With weights, both products expand (x - a)(w - b), so that the bytes are multiplied as they are.

Term integer_matmul(const Grid& x, const Grid& weights) {
  if (!is_layer_of_bytes(x, weights) || weights.values.rank() != 2)
    return aten("matmul", centred(x, -2), centred(weights, -1));
  const Term rows =
      reshape(x.values, {product(sizes_of(x.values, 0, x.values.rank() - 1)), size(x.values, -1)});
  Term sums = aten("_int_mm", rows, weights.values).knowing(kInt32, 2);
  if (!is_zero(x.zero))
    sums =
        sums - cast(reshape(x.zero, {}), kInt32) * sums_by_output(*weights.values.tensor(), false);
  if (!is_zero(weights.zero))
    sums = sums - aten("sum", centred({rows, x.zero}, 0), Dims{1}, true, kInt32) *
                      cast(weights.zero, kInt32);
  return reshape(sums,
                 joined(sizes_of(x.values, 0, x.values.rank() - 1), {size(weights.values, 1)}));
}

Term pad_with_zero_point(const Grid& x, const Window& window) {
  if (x.zero.tensor()) return pad(x.values, window.before, window.after, integer_in(x.zero));
  const Term is_inside =
      pad(full(sizes_of(x.values, 2), 1, DType::kBool), window.before, window.after, 0);
  return aten("where", is_inside, pad(x.values, window.before, window.after, 0),
              reshape(x.zero, {}));
}

Term integer_convolution(Operation& op, const Grid& x, const Grid& weights) {
  Window window = Window::of_weights(op, x.values, weights.values);
  const int64_t groups = op.integer("group", 1);
  if (!is_layer_of_bytes(x, weights) || groups != 1)
    return window.convolve(centred(x, 1), centred(weights, 0), Term(), groups);

  const Term padded = pad_with_zero_point(x, window);
  window.before = window.after = Terms(window.taps.size(), 0);
  Term sums = window.convolve(cast(padded, kInt32), cast(weights.values, kInt32), Term(), 1);
  if (!is_zero(x.zero))
    sums = sums - cast(reshape(x.zero, {}), kInt32) *
                      along(sums_by_output(*weights.values.tensor(), true), sums, 1);
  if (is_zero(weights.zero)) return sums;
  const Term depths = aten("sum", centred({padded, x.zero}, 1), Dims{1}, true, kInt32);
  const Term totals =
      window.convolve(depths, full(joined({1, 1}, window.taps), 1, kInt32), Term(), 1);
  return sums - totals * per_channel(cast(weights.zero, kInt32), sums, 1);
}

/// Rounds half to even, adds the zero point, and saturates to its dtype.
Term onto_grid(const Term& scaled, const Term& zero) {
  const DType dtype = zero.dtype();
  require<Unsupported>(is_integer(dtype) && size_of(dtype) <= 2, "it cannot quantise to {}",
                       name_of(dtype));
  const Term shifted = cast(aten("round", scaled), kFloat32) + as_literal(cast(zero, kFloat32));
  return cast(
      aten("clamp", shifted, Scalar::lowest(dtype).integer(), Scalar::highest(dtype).integer()),
      dtype);
}

std::optional<DType> dtype_attribute(Operation& op, std::string_view name) {
  const int64_t code = op.integer(name, 0);
  return code == 0 ? std::nullopt : std::optional(dtype_of_code(code));
}

Term quantize(Operation& op) {
  op.ignore("saturate");  // It is for floats of 8 bits.
  const Term x = op.input(0);
  const DType precision = dtype_attribute(op, "precision").value_or(op.input(1).dtype());
  const Term scale = per_element(op, cast(op.input(1), precision), x);
  const Term zero = zero_point(op, 2, dtype_attribute(op, "output_dtype").value_or(DType::kUInt8));
  return onto_grid(cast(x, precision) / as_literal(scale),
                   is_single(zero) ? reshape(zero, {}) : per_element(op, zero, x));
}

Term dequantize(Operation& op) {
  const auto [x, zero] = as_signed(op.input(0), zero_point(op, 2, op.input(0).dtype()));
  const Term scale = per_element(op, cast(op.input(1), kFloat32), x);
  Term values = cast(x, kFloat32);
  if (!is_zero(zero)) {
    const Term points = cast(zero, kFloat32);
    values =
        values - as_literal(is_single(zero) ? reshape(points, {}) : per_element(op, points, x));
  }
  return cast(values * as_literal(scale),
              dtype_attribute(op, "output_dtype").value_or(op.input(1).dtype()));
}

Term quantize_dynamically(Operation& op) {
  const Term x = op.input(0);
  const Term low = aten("clamp_max", aten("amin", x), 0).knowing(kFloat32, 0);
  const Term high = aten("clamp_min", aten("amax", x), 0).knowing(kFloat32, 0);
  const Term scale = aten("where", aten("eq", high, low), 1, (high - low) / 255);
  const Term zero = onto_grid(aten("neg", low) / scale, Tensor::from(DType::kUInt8, {}, {0}));
  return Terms{onto_grid(x / scale, zero), scale, zero};
}

Term quantized_matmul(Operation& op) {
  const Term sums = integer_matmul({op.input(0), op.input(2)}, as_signed(op.input(3), op.input(5)));
  const Term factor = per_channel(op.input(1), sums, -2) * per_channel(op.input(4), sums, -1) /
                      per_channel(op.input(6), sums, -2);
  return onto_grid(cast(sums, kFloat32) * cast(factor, kFloat32),
                   per_channel(op.input(7), sums, -2));
}

Term quantized_convolution(Operation& op) {
  Term sums =
      integer_convolution(op, {op.input(0), op.input(2)}, as_signed(op.input(3), op.input(5)));
  if (const Term bias = op.optional_input(8); !bias.is_none()) sums = sums + along(bias, sums, 1);
  const Term factor =
      reshape(op.input(1), {}) * per_channel(op.input(4), sums, 1) / reshape(op.input(6), {});
  return onto_grid(cast(sums, kFloat32) * factor, reshape(op.input(7), {}));
}

Grid input_grid(Operation& op) { return {op.input(0), zero_point(op, 2, op.input(0).dtype())}; }
Grid weight_grid(Operation& op) {
  return as_signed(op.input(1), zero_point(op, 3, op.input(1).dtype()));
}

}  // namespace

void add_quantization(Translations& table) {
  table.add("QuantizeLinear", quantize);
  table.add("DequantizeLinear", dequantize);
  table.add("DynamicQuantizeLinear", quantize_dynamically);
  table.add("MatMulInteger",
            [](Operation& op) { return integer_matmul(input_grid(op), weight_grid(op)); });
  table.add("ConvInteger",
            [](Operation& op) { return integer_convolution(op, input_grid(op), weight_grid(op)); });
  table.add("QLinearMatMul", quantized_matmul);
  table.add("QLinearConv", quantized_convolution);
}

}  // namespace fuseline::onnx
