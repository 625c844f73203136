// A convolution and its transpose are each other's gradient with respect to the input. Both link a
// tensor of images to one of outputs, and the weight's gradient is the same product of those two.

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/gradients/gradients.h"
#include "ops/families/vision/convolution.h"

namespace fuseline::ops {
namespace {

/// `x` with just `sizes`, cut off at the end of each dimension.
Sym cut_to(Sym x, const Shape& sizes) {
  for (int64_t dim = 2; dim < x.rank(); ++dim) x = x.narrow(dim, 0, sizes[dim]);
  return x;
}

/// The elements of `images` under each tap of each output, as `[batch, outputs..., group,
/// taps..., channel]`.
Sym patches_of(Sym images, const Shape& outputs, const Shape& taps, const Geometry& geometry) {
  const int64_t count = images.rank() - 2;
  images = images.copy(images.dtype(), Layout::channels_last(images.sizes()));
  for (int64_t dim = 0; dim < count; ++dim)
    images = padded(images, dim + 2, geometry.before[dim], geometry.after[dim], images.like(0));

  const Shape& strides = images.layout().strides;
  Layout layout{{images.size(0)}, {strides[0]}, images.layout().offset};
  const auto add = [&](const IntExpr& size, const IntExpr& stride) {
    layout.sizes.push_back(size);
    layout.strides.push_back(stride);
  };
  for (int64_t dim = 0; dim < count; ++dim)
    add(outputs[dim + 2], strides[dim + 2] * geometry.strides[dim]);
  add(geometry.groups, strides[1] * taps[1]);
  for (int64_t dim = 0; dim < count; ++dim)
    add(taps[dim + 2], strides[dim + 2] * geometry.dilations[dim]);
  add(taps[1], strides[1]);
  return images.view(layout);
}

/// For each weight, of `sizes`, the sum of the products of the pairs of elements that it links.
Sym correlation(const Sym& images, const Sym& outputs, const Shape& sizes,
                const Geometry& geometry) {
  const int64_t rank = outputs.rank();
  const Sym patches = patches_of(images, outputs.sizes(), sizes, geometry);
  Dims channels_last = dims_between(1, rank + 1);
  channels_last.front() = 0;
  channels_last.back() = 1;
  Sym factors =
      outputs.copy(outputs.dtype(), Layout::channels_last(outputs.sizes())).permute(channels_last);

  Shape result{sizes[0]};
  append(result, Shape(sizes.begin() + 2, sizes.end()));
  result.push_back(sizes[1]);
  Dims channels_second = dims_between(-1, rank - 1);
  channels_second[0] = 0;
  channels_second[1] = rank - 1;

  // With one filter in each group, a matmul would have no use for its tile.
  if (sizes[0] == geometry.groups) {
    factors = extended(factors, patches.rank());
    return summed(patches * factors, dims_between(0, rank - 1)).permute(channels_second);
  }
  const IntExpr places = product({factors.sizes().begin(), factors.sizes().end() - 1});
  const IntExpr filters = floor_div(sizes[0], geometry.groups);
  const IntExpr k = product({sizes.begin() + 1, sizes.end()});
  const Sym left = factors.reshape({places, geometry.groups, filters}).permute({1, 2, 0});
  const Sym right = patches.reshape({places, geometry.groups, k}).transpose(0, 1);
  return matmul(left, right).reshape(result).permute(channels_second);
}

/// The gradient of a convolution's images, of `sizes`. A stride may have passed over their end.
Sym spread_over_images(const Sym& grad, const Sym& weight, const Shape& sizes, Geometry geometry) {
  for (size_t dim = 0; dim < geometry.after.size(); ++dim) {
    const IntExpr reach = (weight.sizes()[dim + 2] - 1) * geometry.dilations[dim] + 1;
    const IntExpr slack = sizes[dim + 2] + 2 * geometry.before[dim] - reach;
    geometry.after[dim] -= floor_mod(slack, geometry.strides[dim]).range().high;
  }
  return cut_to(convolve_transposed(grad, weight, geometry), sizes);
}

Arg convolution_backward(const Sym& grad, const Sym& x, const Sym& given_weight,
                         const Arg& /*bias_sizes*/, const Dims& stride, const Dims& padding,
                         const Dims& dilation, bool is_transposed, const Dims& output_padding,
                         int64_t groups, const Dims& mask) {
  const Sym forward = aten("convolution", x, given_weight, Arg(), stride, padding, dilation,
                           is_transposed, output_padding, groups);
  require(grad.dtype() == x.dtype(), "the tensors must have one dtype");
  const Sym wide = with_pinned_sizes(incoming(grad, forward.sizes()), 1, 2);
  const Sym weight = with_pinned_sizes(given_weight, 0, x.rank());
  const Geometry geometry = geometry_of(x.rank() - 2, stride, padding, dilation, groups);

  const auto like_forward = [&](const Sym& result) {
    return result.copy(x.dtype(), suggested_layout({forward}, result.sizes()));
  };
  const auto of_input = [&] {
    return like_forward(is_transposed ? cut_to(convolve(wide, weight, geometry), x.sizes())
                                      : spread_over_images(wide, weight, x.sizes(), geometry));
  };
  const auto of_weight = [&] {
    const Sym input = with_pinned_sizes(x.widened(), 1, 2);
    return like_forward(is_transposed ? correlation(wide, input, weight.sizes(), geometry)
                                      : correlation(input, wide, weight.sizes(), geometry));
  };
  Dims others = dims_between(1, x.rank());
  others[0] = 0;
  return masked_gradients(
      mask, {of_input, of_weight, [&] { return summed(wide, others).to(x.dtype()); }});
}

}  // namespace

void add_convolution_gradients(Table& table) {
  table.add(
      "aten::convolution_backward(Tensor grad_output, Tensor input, Tensor weight, "
      "SymInt[]? bias_sizes, SymInt[] stride, SymInt[] padding, SymInt[] dilation, "
      "bool transposed, SymInt[] output_padding, SymInt groups, bool[3] output_mask) -> "
      "(Tensor, Tensor, Tensor)",
      convolution_backward);
}

}  // namespace fuseline::ops
