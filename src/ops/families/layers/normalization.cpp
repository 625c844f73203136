// Norms without running statistics: of layers, of groups, by the root mean square, and of weights.

#include <cmath>
#include <limits>

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/layers/standardization.h"

namespace fuseline::ops {
namespace {

using OptionalSym = std::optional<Sym>;

Dims trailing_dims(const Sym& x, const Shape& sizes) {
  const auto count = std::ssize(sizes);
  require(count > 0 && count <= x.rank() &&
              decide_equal(Shape(x.sizes().end() - count, x.sizes().end()), sizes),
          "the input's sizes must end in {}", to_string(sizes));
  return dims_between(x.rank() - count, x.rank());
}

Arg layer_norm(const Sym& x, const Shape& sizes, const OptionalSym& weight, const OptionalSym& bias,
               const Sym& eps) {
  const auto [value, mean, variance, scale] =
      standardize(widened_float(x), trailing_dims(x, sizes), eps);
  const Sym result = affine(value, parameter(weight, x, sizes), parameter(bias, x, sizes));
  const DType statistics = weight.value_or(bias.value_or(x)).dtype();
  return Arg::tuple({result.to(x.dtype()).contiguous(), mean.to(statistics), scale.to(statistics)});
}

/// The result, and the inverse of the root of the mean square.
Arg rms_norm(const Sym& x, const Shape& sizes, const OptionalSym& weight, const OptionalSym& eps) {
  const Sym wide = widened_float(x);
  const double epsilon = wide.dtype() == DType::kFloat64 ? std::numeric_limits<double>::epsilon()
                                                         : std::numeric_limits<float>::epsilon();
  const Sym scale = inverse_root(mean_over(wide * wide, trailing_dims(x, sizes)),
                                 eps ? *eps : wide.like(epsilon));
  const OptionalSym gain = weight ? OptionalSym(weight->to(wide.dtype())) : std::nullopt;
  const Sym result = affine(wide * scale, parameter(gain, x, sizes), {});
  return Arg::tuple({result.copy(x.dtype(), suggested_layout({x}, x.sizes())), scale});
}

/// The result, and the mean and the inverse deviation of each group.
Arg group_norm(const Sym& x, int64_t groups, const OptionalSym& weight, const OptionalSym& bias,
               const Sym& eps) {
  require(x.rank() >= 2 && groups > 0 && decide_equal(floor_mod(x.size(1), groups), 0),
          "the channels must divide into {} groups", groups);
  Shape sizes = x.sizes();
  sizes[1] = floor_div(x.size(1), groups);
  sizes.insert(sizes.begin() + 1, groups);
  sizes.resize(3);

  // The moments of each channel come first, since its elements are evenly spaced in any layout.
  const Sym wide = widened_float(x);
  const Dims places = dims_between(2, x.rank());
  const Standardized own = standardize(wide, places, eps);
  const Standardized across = standardize(own.mean.reshape(sizes), {2}, eps);
  const Sym scale =
      inverse_root(mean_over(own.variance.reshape(sizes), {2}) + across.variance, eps);

  const auto for_channels = [&](const Sym& of_groups) {
    return of_groups.expand(sizes).reshape(own.mean.sizes());
  };
  const Sym factor = affine(for_channels(scale), per_channel(weight, x), {});
  const Sym result = affine(wide - for_channels(across.mean), factor, per_channel(bias, x));
  const DType statistics = weight.value_or(bias.value_or(x)).dtype();
  return Arg::tuple({result.copy(x.dtype(), suggested_layout({x}, x.sizes())),
                     across.mean.drop({2}).to(statistics), scale.drop({2}).to(statistics)});
}

Arg native_group_norm(const Sym& x, const OptionalSym& weight, const OptionalSym& bias,
                      const IntExpr& batch, const IntExpr& channels, const IntExpr& area,
                      int64_t groups, const Sym& eps) {
  require(x.rank() >= 2 && decide_equal({x.size(0), x.size(1), x.layout().numel()},
                                        {batch, channels, batch * channels * area}),
          "the sizes that are given are not the input's");
  return group_norm(x, groups, weight, bias, eps);
}

/// The norm over all dimensions but `dim`, or for -1 over all.
Sym norm_except_dim(const Sym& x, const Arg& order, int64_t dim) {
  if (dim == -1) return aten("linalg_vector_norm", x, order);
  require(x.rank() > 0 && !decide_equal(x.size(dim), 0), "dimension {} is missing or empty", dim);
  Dims dims = dims_between(0, x.rank() + 1);
  dims.erase(dims.begin() + x.wrap(dim));
  return aten("linalg_vector_norm", x.unsqueeze(-1), order, dims, true).drop({x.rank()});
}

/// The weight of this `direction` and `length`, and the norm of the direction.
Arg weight_norm(const Sym& direction, const Sym& length, int64_t dim) {
  require(length.dtype() == direction.dtype(), "the tensors must have one dtype");
  const Sym wide = widened_float(direction);
  const Sym norm = norm_except_dim(wide, int64_t{2}, dim);
  const Sym result = wide * (length.widened() / norm);
  return Arg::tuple({result.to(direction.dtype()).contiguous(), norm});
}

}  // namespace

void add_normalization(Table& table) {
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
      [](const Sym& x, const Shape& sizes, const OptionalSym& weight, const OptionalSym& eps) {
        return rms_norm(x, sizes, weight, eps).items()[0];
      });
  table.add(
      "aten::_fused_rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, float? eps) -> "
      "(Tensor, Tensor)",
      rms_norm);
  table.add(
      "aten::group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05, bool cudnn_enabled=True) -> Tensor",
      [](const Sym& x, int64_t groups, const OptionalSym& weight, const OptionalSym& bias,
         const Sym& eps) { return group_norm(x, groups, weight, bias, eps).items()[0]; });
  table.add(
      "aten::native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, "
      "SymInt HxW, int group, float eps) -> (Tensor, Tensor, Tensor)",
      native_group_norm);

  table.add("aten::norm_except_dim(Tensor v, int pow=2, int dim=0) -> Tensor", norm_except_dim);
  table.add("aten::_weight_norm_interface(Tensor v, Tensor g, int dim=0) -> (Tensor, Tensor)",
            weight_norm);
  table.add("aten::_weight_norm(Tensor v, Tensor g, int dim=0) -> Tensor",
            [](const Sym& direction, const Sym& length, int64_t dim) {
              return weight_norm(direction, length, dim).items()[0];
            });
}

}  // namespace fuseline::ops
