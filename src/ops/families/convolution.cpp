#include "ops/table.h"

namespace fuseline::ops {
namespace {

using OptionalSym = std::optional<Sym>;

/// An operator's arguments. A transposed convolution cuts the padding off its result.
struct Geometry : Primitive::Window {
  int64_t groups;
};

Sym convolve(const Sym& x, const Sym& weight, const Primitive::Window& window) {
  const Shape sizes = window.result_sizes(x.sizes(), weight.sizes());
  for (int64_t dim = 2; dim < x.rank(); ++dim)
    require(decide_less(0, sizes[dim]), "the kernel is larger than the padded input");
  const DType dtype = computation_dtype(x.dtype());
  const Layout layout = Layout::row_major(sizes);
  if (layout.is_empty()) return x.like(0).copy(dtype, layout);
  return x.tracer().emit({.kind = Primitive::Kind::kConvolution, .window = window},
                         {x.widened(), weight}, dtype, layout);
}

Sym forward(const Sym& x, const Sym& weight, const Geometry& geometry) {
  require(pin(weight.size(0)) % geometry.groups == 0 &&
              decide_equal(x.size(1), weight.size(1) * geometry.groups),
          "the weight does not suit {} channels in {} groups", x.size(1).str(), geometry.groups);
  return convolve(x, weight, geometry);
}

/// `x` with `dim` as two dimensions, of which the second has the size `inner`.
Sym split(const Sym& x, int64_t dim, const IntExpr& inner) {
  Layout layout = x.unsqueeze(dim).layout();
  layout.sizes[dim] = floor_div(x.size(dim), inner);
  layout.sizes[dim + 1] = inner;
  layout.strides[dim] = inner * x.layout().strides[dim];
  return x.view(layout);
}

/// The taps along `dim`, with zeros between them in place of a dilation.
Sym spread(const Sym& weight, int64_t dim, int64_t dilation) {
  Shape sizes = weight.sizes();
  sizes[dim] *= dilation;
  return padded(weight.unsqueeze(dim + 1), dim + 1, 0, dilation - 1, weight.like(0))
      .reshape(sizes)
      .narrow(dim, 0, sizes[dim] - dilation + 1);
}

/// The outputs whose positions leave one remainder by the stride meet the same taps. So each such
/// phase is a channel of an ordinary convolution, whose results are then interleaved.
Sym transposed(const Sym& x, const Sym& weight, const Geometry& geometry) {
  require(pin(weight.size(0)) % geometry.groups == 0 && decide_equal(x.size(1), weight.size(0)),
          "the weight does not suit {} channels in {} groups", x.size(1).str(), geometry.groups);
  const int64_t count = x.rank() - 2;
  Primitive::Window window{Dims(count, 1), {}, {}, geometry.dilations};
  Shape lengths;
  Shape steps;
  Sym taps = split(weight, 0, floor_div(weight.size(0), geometry.groups));
  for (int64_t dim = 0; dim < count; ++dim) {
    const int64_t stride = geometry.strides[dim];
    const int64_t place = 3 + 2 * dim;
    lengths.push_back((x.size(dim + 2) - 1) * stride +
                      (weight.size(dim + 2) - 1) * geometry.dilations[dim] + 1 -
                      geometry.before[dim] - geometry.after[dim]);
    require(decide_less(0, lengths.back()), "the padding leaves no output");
    steps.push_back(ceil_div(lengths.back() + geometry.before[dim], stride));

    if (stride > 1) taps = spread(taps, place, std::exchange(window.dilations[dim], 1));
    taps = padded(taps, place, 0, floor_mod(-taps.size(place), stride), taps.like(0));
    taps = reversed(split(taps, place, stride), place);
    window.before.push_back((pin(taps.size(place)) - 1) * window.dilations[dim]);
    window.after.push_back(pin(steps.back() - x.size(dim + 2)));
  }

  // From [group, input, output, tap, phase, ...] to [group, output, phase..., input, tap...].
  Dims order{0, 2};
  Shape sizes{weight.size(1) * geometry.groups, taps.size(1)};
  Shape phased{x.size(0), sizes[0]};
  for (int64_t dim = 0; dim < count; ++dim) {
    order.push_back(4 + 2 * dim);
    sizes[0] *= geometry.strides[dim];
    phased.emplace_back(geometry.strides[dim]);
  }
  order.push_back(1);
  Dims interleaved{0, 1};
  Shape full{phased[0], phased[1]};
  for (int64_t dim = 0; dim < count; ++dim) {
    order.push_back(3 + 2 * dim);
    sizes.push_back(taps.size(order.back()));
    append(interleaved, Dims{2 + count + dim, 2 + dim});
    full.push_back(steps[dim] * geometry.strides[dim]);
  }
  append(phased, steps);

  Sym result = convolve(x, taps.permute(order).contiguous().reshape(sizes), window)
                   .reshape(phased)
                   .permute(interleaved)
                   .reshape(full);
  for (int64_t dim = 0; dim < count; ++dim)
    result = result.narrow(dim + 2, geometry.before[dim], lengths[dim]);
  return result;
}

/// `x` with constant sizes from `first` up to `last`.
Sym with_pinned_sizes(const Sym& x, int64_t first, int64_t last) {
  Layout layout = x.layout();
  for (int64_t dim = first; dim < last; ++dim) layout.sizes[dim] = pin(layout.sizes[dim]);
  return x.view(layout);
}

Sym batched(const Sym& x, const Sym& weight, const OptionalSym& bias, const Geometry& geometry,
            bool is_transposed) {
  require(weight.rank() >= 3 && x.rank() == weight.rank(),
          "the input and the weight need the same number of dimensions, and at least three");
  require(weight.dtype() == x.dtype() && bias.value_or(x).dtype() == x.dtype(),
          "the tensors must have one dtype");
  require(x.dtype() != DType::kBool, "it is not defined for bool");
  require(geometry.groups > 0, "the number of groups must be positive");
  require(!weight.layout().is_empty(), "the weight must not be empty");
  require(decide_equal(x.size(0), 0) || !x.layout().is_empty(), "only the batch may be empty");

  Sym result = (is_transposed ? transposed : forward)(
      with_pinned_sizes(x, 1, 2), with_pinned_sizes(weight, 0, weight.rank()), geometry);
  if (bias) {
    require(decide_equal(bias->sizes(), {result.size(1)}),
            "it needs a bias for each of {} channels", result.size(1).str());
    Sym addend = bias->widened();
    while (addend.rank() < result.rank() - 1) addend = addend.unsqueeze(-1);
    result = result + addend;
  }

  // Eager has no channels-last kernel for volumes of float64 or integers.
  const bool may_follow = x.rank() == 4 || computation_dtype(x.dtype()) == DType::kFloat32;
  Layout layout = Layout::row_major(result.sizes());
  for (const Sym& operand : {x, weight}) {
    if (may_follow && layout.is_row_major()) layout = suggested_layout({operand}, result.sizes());
  }
  // It takes a line for an image of one row, after making the input row-major.
  if (x.rank() == 3 && !suggested_layout({weight.unsqueeze(2)}, {2, 2, 2, 2}).is_row_major())
    layout = Layout::channels_last(result.sizes());
  return result.copy(x.dtype(), layout);
}

Geometry geometry_of(int64_t count, const Dims& stride, const Dims& padding, const Dims& dilation,
                     int64_t groups) {
  const Dims widths = per_dimension(padding, count, "padding", 0);
  return {{per_dimension(stride, count, "stride", 1), widths, widths,
           per_dimension(dilation, count, "dilation", 1)},
          groups};
}

Sym convolution(const Sym& x, const Sym& weight, const OptionalSym& bias, const Dims& stride,
                const Dims& padding, const Dims& dilation, bool is_transposed,
                const Dims& output_padding, int64_t groups) {
  const int64_t count = std::max<int64_t>(weight.rank() - 2, 1);
  Geometry geometry = geometry_of(count, stride, padding, dilation, groups);
  for (int64_t dim = 0; is_transposed && dim < count; ++dim) {
    const int64_t more = per_dimension(output_padding, count, "output padding", 0)[dim];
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

template <int count>
Sym with_named_padding(const Sym& x, const Sym& weight, const OptionalSym& bias, const Dims& stride,
                       const std::string& padding, const Dims& dilation, int64_t groups) {
  require(padding == "same" || padding == "valid", "the padding must be 'same' or 'valid'");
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

template <int count>
void add_for_dimensions(Table& table) {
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
                return convolution(input, weight, bias, stride, padding, dilation, false, {},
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
  add_for_dimensions<1>(table);
  add_for_dimensions<2>(table);
  add_for_dimensions<3>(table);
  constexpr std::string_view kArguments =
      "Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
      "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups";
  table.add(fmt::format("aten::convolution({0}) -> Tensor "
                        "aten::_convolution({0}, bool benchmark, bool deterministic, "
                        "bool cudnn_enabled, bool allow_tf32) -> Tensor",
                        kArguments),
            convolution);
}

}  // namespace fuseline::ops
