// The convolutions of 1 to 3 dimensions. Transposed ones are computed in
// `transposed_convolution.cpp`.

#include "ops/families/vision/convolution.h"

#include "ops/families/axes.h"
#include "ops/families/checks.h"

namespace fuseline::ops {
namespace {

using OptionalSym = std::optional<Sym>;

Sym forward(const Sym& x, const Sym& weight, const Geometry& geometry) {
  require(pin(weight.size(0)) % geometry.groups == 0 &&
              decide_equal(x.size(1), weight.size(1) * geometry.groups),
          "the weight does not suit {} channels in {} groups", x.size(1).str(), geometry.groups);
  return convolve(x, weight, geometry);
}

Sym batched(const Sym& x, const Sym& weight, const OptionalSym& bias, const Geometry& geometry,
            bool is_transposed) {
  require(weight.rank() >= 3 && x.rank() == weight.rank(),
          "the input and the weight need the same number of dimensions, and at least three");
  require(weight.dtype() == x.dtype() && bias.value_or(x).dtype() == x.dtype(),
          "the tensors must have one dtype");
  const bool is_plain =
      !is_transposed && all_of(geometry.dilations, [](int64_t step) { return step == 1; });
  const bool is_narrow = is_integer(x.dtype()) && x.dtype() != DType::kInt64;
  require_kernel(x.dtype() != DType::kBool && (is_plain || !is_narrow || x.layout().is_empty()),
                 x.dtype());
  require(geometry.groups > 0, "the number of groups must be positive");
  require(!weight.layout().is_empty(), "the weight must not be empty");
  require(!x.drop({0}).layout().is_empty() || decide_equal(x.size(0), 0),
          "only the batch may be empty");

  Sym result = (is_transposed ? convolve_transposed : forward)(
      with_pinned_sizes(x, 1, 2), with_pinned_sizes(weight, 0, weight.rank()), geometry);
  if (bias) {
    require(decide_equal(bias->sizes(), {result.size(1)}),
            "it needs a bias for each of {} channels", result.size(1).str());
    result = result + extended(bias->widened(), result.rank() - 1);
  }

  // Eager has no channels-last kernel for volumes of float64 or integers.
  const bool may_follow = x.rank() == 4 || computation_dtype(x.dtype()) == DType::kFloat32;
  Layout layout = Layout::row_major(result.sizes());
  for (const Sym& operand : {x, weight}) {
    if (may_follow && layout.is_row_major()) layout = suggested_layout({operand}, result.sizes());
  }
  // Eager treats a 1-d signal as an image of one row, after making the input row-major.
  if (x.rank() == 3 && !suggested_layout({weight.unsqueeze(2)}, {2, 2, 2, 2}).is_row_major())
    layout = Layout::channels_last(result.sizes());
  return result.copy(x.dtype(), layout);
}

Sym convolution(const Sym& x, const Sym& weight, const OptionalSym& bias, const Dims& stride,
                const Dims& padding, const Dims& dilation, bool is_transposed,
                const Dims& output_padding, int64_t groups) {
  const int64_t count = std::max<int64_t>(weight.rank() - 2, 1);
  Geometry geometry = geometry_of(count, stride, padding, dilation, groups);
  const Dims extra = per_dimension(output_padding, count, "output padding", 0);
  for (int64_t dim = 0; is_transposed && dim < count; ++dim) {
    const int64_t more = extra[dim];
    require(more < std::max(geometry.strides[dim], geometry.dilations[dim]),
            "the output padding must be less than the stride or the dilation");
    geometry.after[dim] -= more;
  }
  return batched(x, weight, bias, geometry, is_transposed);
}

/// Runs `body` on `x` with a batch dimension, which an input of `count` + 1 dimensions lacks.
template <class Body>
Sym with_batch(const Sym& x, int64_t count, Body body) {
  require(x.rank() == count + 1 || x.rank() == count + 2, "the input needs {} or {} dimensions",
          count + 1, count + 2);
  return x.rank() == count + 2 ? body(x) : body(x.unsqueeze(0)).drop({0});
}

/// A `given_count` of 0 takes the number of dimensions from the weight.
template <int given_count>
Sym with_named_padding(const Sym& x, const Sym& weight, const OptionalSym& bias, const Dims& stride,
                       const std::string& padding, const Dims& dilation, int64_t groups) {
  require(padding == "same" || padding == "valid", "the padding must be 'same' or 'valid'");
  const int64_t count = given_count > 0 ? given_count : std::max<int64_t>(weight.rank() - 2, 1);
  require(given_count > 0 || x.rank() == weight.rank(), "the input needs a batch dimension");
  Geometry geometry = geometry_of(count, stride, {0}, dilation, groups);
  for (int64_t dim = 0; padding == "same" && dim < count; ++dim) {
    require(geometry.strides[dim] == 1, "the padding 'same' needs a stride of 1");
    const int64_t total = (pin(weight.size(dim + 2)) - 1) * geometry.dilations[dim];
    geometry.before[dim] = total / 2;
    geometry.after[dim] = total - total / 2;
  }
  return with_batch(
      x, count, [&](const Sym& input) { return batched(input, weight, bias, geometry, false); });
}

/// The convolution of an input `[time, batch, channels]`, with a weight `[taps, channels,
/// filters]`.
Sym with_time_first(const Sym& x, const Sym& weight, const Sym& bias, int64_t padding) {
  require(x.rank() == 3 && weight.rank() == 3, "the input and the weight need three dimensions");
  // A negative padding cuts both ends off.
  const int64_t cut = -std::clamp<int64_t>(padding, -INT32_MAX, 0);
  require(decide_less(2 * cut, x.size(0)), "the padding leaves no input");
  const Sym input = x.narrow(0, cut, x.size(0) - 2 * cut).permute({1, 2, 0});
  return convolution(input, weight.permute({2, 1, 0}), bias, {1}, {padding + cut}, {1}, false, {0},
                     1)
      .permute({2, 0, 1})
      .contiguous();
}

template <int count>
void add_convolutions_in(Table& table) {
  const auto schema = [](std::string_view name, std::string_view rest) {
    return for_each_name(std::to_string(count),
                         fmt::format("aten::{}(Tensor input, Tensor weight, Tensor? bias=None, "
                                     "SymInt[{{0}}] stride=1, {}) -> Tensor",
                                     name, rest));
  };
  table.add(schema("conv{0}d", "SymInt[{0}] padding=0, SymInt[{0}] dilation=1, SymInt groups=1"),
            [](const Sym& x, const Sym& weight, const OptionalSym& bias, const Dims& stride,
               const Dims& padding, const Dims& dilation, int64_t groups) {
              return with_batch(x, count, [&](const Sym& input) {
                return convolution(input, weight, bias, stride, padding, dilation, false, {0},
                                   groups);
              });
            });
  table.add(
      schema("conv{0}d.padding", "str padding='valid', SymInt[{0}] dilation=1, SymInt groups=1"),
      with_named_padding<count>);
  table.add(schema(count == 1 ? "conv_transpose1d" : "conv_transpose{0}d.input",
                   "SymInt[{0}] padding=0, SymInt[{0}] output_padding=0, SymInt groups=1, "
                   "SymInt[{0}] dilation=1"),
            [](const Sym& x, const Sym& weight, const OptionalSym& bias, const Dims& stride,
               const Dims& padding, const Dims& more, int64_t groups, const Dims& dilation) {
              return with_batch(x, count, [&](const Sym& input) {
                return convolution(input, weight, bias, stride, padding, dilation, true, more,
                                   groups);
              });
            });
}

}  // namespace

Sym with_pinned_sizes(const Sym& x, int64_t first, int64_t last) {
  Layout layout = x.layout();
  for (int64_t dim = first; dim < last; ++dim) layout.sizes[dim] = pin(layout.sizes[dim]);
  return x.view(layout);
}

Geometry geometry_of(int64_t count, const Dims& stride, const Dims& padding, const Dims& dilation,
                     int64_t groups) {
  const Dims widths = per_dimension(padding, count, "padding", 0);
  return {{per_dimension(stride, count, "stride", 1), widths, widths,
           per_dimension(dilation, count, "dilation", 1)},
          groups};
}

Sym convolve(const Sym& x, const Sym& weight, const Primitive::Window& window) {
  const Shape sizes = window.result_sizes(x.sizes(), weight.sizes());
  for (int64_t dim = 2; dim < x.rank(); ++dim)
    require(decide_less(0, sizes[dim]), "the kernel is larger than the padded input");
  const DType dtype = computation_dtype(x.dtype());
  const Layout layout = Layout::row_major(sizes);
  if (!is_data_size(layout.sizes[0]) && layout.is_empty()) return x.like(0).copy(dtype, layout);
  return x.tracer().emit({.kind = Primitive::Kind::kConvolution, .window = window},
                         {x.widened(), weight}, dtype, layout);
}

Dims per_dimension(const Dims& given, int64_t count, std::string_view what, int64_t least) {
  require(given.size() == 1 || std::ssize(given) == count, "the {} needs 1 or {} numbers", what,
          count);
  for (const int64_t number : given) {
    require(number >= least && number <= INT32_MAX, "the {} must be from {} to {}, not {}", what,
            least, INT32_MAX, number);
  }
  return given.size() == 1 ? Dims(count, given[0]) : given;
}

void add_convolution(Table& table) {
  add_convolutions_in<1>(table);
  add_convolutions_in<2>(table);
  add_convolutions_in<3>(table);
  constexpr std::string_view kArguments =
      "Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
      "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups";
  table.add(fmt::format("aten::convolution({0}) -> Tensor "
                        "aten::_convolution({0}, bool benchmark, bool deterministic, "
                        "bool cudnn_enabled, bool allow_tf32) -> Tensor",
                        kArguments),
            convolution);
  table.add(
      "aten::_convolution.deprecated(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, "
      "SymInt[] padding, SymInt[] dilation, bool transposed, int[] output_padding, SymInt groups, "
      "bool benchmark, bool deterministic, bool cudnn_enabled) -> Tensor",
      convolution);
  table.add(
      "aten::_convolution_mode(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, "
      "str padding, SymInt[] dilation, SymInt groups) -> Tensor",
      with_named_padding<0>);
  table.add("aten::conv_tbc(Tensor self, Tensor weight, Tensor bias, int pad=0) -> Tensor",
            with_time_first);
}

}  // namespace fuseline::ops
