#include <cmath>
#include <limits>
#include <numeric>

#include "ops/table.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;
using OptionalSym = std::optional<Sym>;

Sym widened_float(const Sym& x) {
  require(is_floating(x.dtype()), "it needs a floating-point tensor, not {}", name_of(x.dtype()));
  return x.widened();
}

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
  return along_dim<function>(x, dim, half_to_float ? DType::kFloat32 : x.dtype());
}

Sym mean_over(const Sym& x, const Dims& dims) {
  const IntExpr count = product(mapped(dims, [&](int64_t dim) { return x.size(dim); }));
  return reduce(kAdd, x, dims) / x.tracer().size(count).to(x.dtype());
}

Sym inverse_root(const Sym& square, const Sym& eps) {
  return 1 / sqrt(square + eps.to(square.dtype()));
}

struct Standardized {
  Sym value;
  Sym mean;
  Sym inverse_deviation;
};

Standardized standardize(const Sym& x, const Dims& dims, const Sym& eps) {
  const Sym mean = mean_over(x, dims);
  const Sym centred = x - mean;
  const Sym scale = inverse_root(mean_over(centred * centred, dims), eps);
  return {centred * scale, mean, scale};
}

/// A weight or a statistic of the sizes `expected`, ready to be combined with `x`.
OptionalSym parameter(const OptionalSym& given, const Sym& x, const Shape& expected,
                      int64_t trailing = 0) {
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

Dims trailing_dims(const Sym& x, const Shape& sizes) {
  const auto count = std::ssize(sizes);
  require(count > 0 && count <= x.rank() &&
              decide_equal(Shape(x.sizes().end() - count, x.sizes().end()), sizes),
          "the input's sizes must end in {}", to_string(sizes));
  Dims dims(count);
  std::iota(dims.begin(), dims.end(), x.rank() - count);
  return dims;
}

Arg layer_norm(const Sym& x, const Shape& sizes, const OptionalSym& weight, const OptionalSym& bias,
               const Sym& eps) {
  const auto [value, mean, scale] = standardize(widened_float(x), trailing_dims(x, sizes), eps);
  const Sym result = affine(value, parameter(weight, x, sizes), parameter(bias, x, sizes));
  const DType statistics = weight.value_or(bias.value_or(x)).dtype();
  return Arg::tuple({result.to(x.dtype()).contiguous(), mean.to(statistics), scale.to(statistics)});
}

Sym rms_norm(const Sym& x, const Shape& sizes, const OptionalSym& weight, const OptionalSym& eps) {
  const Sym wide = widened_float(x);
  const double epsilon = wide.dtype() == DType::kFloat64 ? std::numeric_limits<double>::epsilon()
                                                         : std::numeric_limits<float>::epsilon();
  const Sym scale = inverse_root(mean_over(wide * wide, trailing_dims(x, sizes)),
                                 eps ? *eps : wide.like(epsilon));
  const OptionalSym gain = weight ? OptionalSym(weight->to(wide.dtype())) : std::nullopt;
  return affine(wide * scale, parameter(gain, x, sizes), {})
      .copy(x.dtype(), suggested_layout({x}, x.sizes()));
}

Sym group_norm(const Sym& x, int64_t groups, const OptionalSym& weight, const OptionalSym& bias,
               const Sym& eps) {
  require(x.rank() >= 2 && groups > 0 && decide_equal(floor_mod(x.size(1), groups), 0),
          "the channels must divide into {} groups", groups);
  Shape sizes = x.sizes();
  sizes[1] = floor_div(x.size(1), groups);
  sizes.insert(sizes.begin() + 1, groups);
  Dims dims(x.rank() - 1);
  std::iota(dims.begin(), dims.end(), 2);

  const Sym value =
      standardize(widened_float(x).reshape(sizes), dims, eps).value.reshape(x.sizes());
  return affine(value, per_channel(weight, x), per_channel(bias, x))
      .copy(x.dtype(), suggested_layout({x}, x.sizes()));
}

Sym batch_norm(const Sym& x, const OptionalSym& weight, const OptionalSym& bias,
               const OptionalSym& running_mean, const OptionalSym& running_variance, bool training,
               const Arg& /*momentum*/, const Sym& eps) {
  require<Unsupported>(!training, "batch statistics are not supported; call eval() on the module");
  const OptionalSym mean = per_channel(running_mean, x);
  const OptionalSym variance = per_channel(running_variance, x);
  if (!mean || !variance) fail("it needs the running mean and variance");
  const Sym value = (widened_float(x) - *mean) * inverse_root(*variance, eps);
  return affine(value, per_channel(weight, x), per_channel(bias, x))
      .copy(x.dtype(), suggested_layout({x}, x.sizes()));
}

}  // namespace

Sym softmax(const Sym& x, int64_t dim, bool safe) {
  const Sym weights = exp(below_maximum(x, dim, safe));
  const Sym total = reduce(kAdd, weights, {dim});
  return weights * (safe ? where(equal(total, 0), 0, 1 / total) : 1 / total);
}

void add_normalization(Table& table) {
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

  table.add(
      "aten::native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, "
      "Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)",
      layer_norm);
  table.add(
      "aten::layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
      "Tensor? bias=None, float eps=1e-05, bool cudnn_enable=True) -> Tensor",
      [](const Sym& x, const Shape& sizes, const OptionalSym& weight, const OptionalSym& bias,
         const Sym& eps) { return layer_norm(x, sizes, weight, bias, eps).items()[0]; });
  table.add(
      "aten::rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
      "float? eps=None) -> Tensor",
      rms_norm);
  table.add(
      "aten::group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05, bool cudnn_enabled=True) -> Tensor",
      group_norm);
  table.add(
      "aten::batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, "
      "Tensor? running_var, bool training, float momentum, float eps, bool cudnn_enabled) -> "
      "Tensor",
      batch_norm);
}

}  // namespace fuseline::ops
