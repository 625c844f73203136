// Resizing takes one axis after another. Each output has a place in the input, and is the element
// nearest to that or a weighted sum of those around it.

#include <cmath>

#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

using DType::kFloat32;
using DType::kFloat64;

class Resizer {
 public:
  explicit Resizer(Operation& op)
      : filter_(op.choice("mode", {"nearest", "linear", "cubic"})),
        mapping_(
            op.choice("coordinate_transformation_mode",
                      {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                       "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"})),
        rounding_(op.choice("nearest_mode",
                            {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
        is_antialiased_(op.flag("antialias")),
        excludes_outside_(op.flag("exclude_outside")),
        cubic_coefficient_(op.real("cubic_coeff_a", -0.75)),
        extrapolation_(op.real("extrapolation_value", 0)) {}

  /// One axis of the input and the result. The scale and the ends of the region are float64
  /// tensors.
  struct Axis {
    int64_t number;
    Term inputs;
    Term outputs;
    Term scale;
    Term start;
    Term end;
  };

  bool crops() const { return mapping_ == kCrop; }

  /// Whether an axis with a scale of 1 stays as it is.
  bool keeps_unscaled() const { return mapping_ < kNearestOfTensorFlow; }

  Term resize(const Term& x, const Axis& axis) const {
    const Term places = places_of(axis);
    const Term result = (filter_ == kNearest ? nearest(x, axis, places) : filtered(x, axis, places))
                            .knowing(x.facts.without_sizes());
    if (!crops()) return result;
    const Term is_outside =
        aten("logical_or", aten("lt", places, 0), aten("gt", places, axis.inputs - 1));
    return cast(aten("where", along(is_outside, x, axis.number), extrapolation_, result),
                x.dtype());
  }

  bool blends() const { return filter_ != kNearest; }

 private:
  enum Filter : uint8_t { kNearest, kLinear, kCubic };
  enum Mapping : uint8_t {
    kHalfPixel,
    kSymmetric,
    kHalfPixelOfPyTorch,
    kAlignCorners,
    kAsymmetric,
    kNearestOfTensorFlow,
    kCrop,
  };
  enum Rounding : uint8_t { kPreferFloor, kPreferCeil, kFloor, kCeil };

  Term places_of(const Axis& axis) const {
    const Term outputs = cast(arange(0, axis.outputs), kFloat64);
    const Term centres = (outputs + 0.5) / axis.scale;
    const Term last = axis.inputs - 1;
    const Term gaps = most(axis.outputs - 1, 1);
    const Term has_several = holds("gt", axis.outputs, 1);
    switch (mapping_) {
      case kHalfPixel: return centres - 0.5;
      case kSymmetric: {
        const Term kept = aten("reciprocal", axis.scale * axis.inputs) * axis.outputs;
        return (1 - kept) * axis.inputs / 2 + centres - 0.5;
      }
      case kHalfPixelOfPyTorch: return (centres - 0.5) * has_several;
      case kAlignCorners: return outputs * last / gaps;
      case kAsymmetric: return outputs / axis.scale;
      case kNearestOfTensorFlow: return centres;
      default: {
        // A single output lies in the middle of the region.
        const Term shares = outputs / gaps + (1 - has_several) / 2;
        return axis.start * last + shares * (axis.end - axis.start) * last;
      }
    }
  }

  static Term pick(const Term& x, const Axis& axis, const Term& places) {
    return take(x, axis.number, aten("clamp", cast(places, DType::kInt64), 0, axis.inputs - 1));
  }

  /// Rounding to float32 first puts a place that should be whole, or half way, exactly there.
  Term nearest(const Term& x, const Axis& axis, const Term& places) const {
    const double shift = std::array{-0.5, 0.5, 0.0, 0.0}[rounding_];
    const bool rounds_up = rounding_ == kPreferFloor || rounding_ == kCeil;
    return pick(x, axis, aten(rounds_up ? "ceil" : "floor", cast(places + shift, kFloat32)));
  }

  Term weight_at(const Term& distance) const {
    if (filter_ == kLinear) return aten("clamp_min", 1 - distance, 0);
    const double a = cubic_coefficient_;
    const Term near = (distance * (a + 2) - (a + 3)) * distance * distance + 1;
    const Term far = (((distance - 5) * distance + 8) * distance - 4) * a;
    return aten("where", aten("le", distance, 1), near,
                aten("where", aten("lt", distance, 2), far, 0));
  }

  Term filtered(const Term& x, const Axis& axis, const Term& places) const {
    // To shrink without aliasing, the filter is stretched.
    const int support = filter_ == kLinear ? 1 : 2;
    const Term stretch = is_antialiased_ ? aten("clamp_min", aten("reciprocal", axis.scale), 1) : 1;
    const Term reach = is_antialiased_ ? integer_in(aten("ceil", stretch * support)) : support;
    const Term centres = aten("unsqueeze", places, 1);
    const Term taps = aten("floor", centres) + arange(1 - reach, reach + 1);

    Term weights = weight_at(aten("abs", taps - centres) / stretch);
    if (excludes_outside_)
      weights = weights * aten("logical_and", aten("ge", taps, 0), aten("lt", taps, axis.inputs));
    if (excludes_outside_ || is_antialiased_)
      weights = weights / aten("sum", weights, Dims{1}, true);
    const Terms sizes = joined({axis.outputs, 2 * reach}, Terms(x.rank() - 1 - axis.number, 1));
    return aten("sum", pick(x, axis, taps) * reshape(cast(weights, x.dtype()), sizes),
                Dims{axis.number + 1});
  }

  int64_t filter_;
  int64_t mapping_;
  int64_t rounding_;
  bool is_antialiased_;
  bool excludes_outside_;
  double cubic_coefficient_;
  double extrapolation_;
};

bool has_elements(const Term& x) { return !x.is_none() && x.facts.fixed_sizes() != Dims{0}; }

/// ONNX multiplies in float32. Where that is exact, the size stays an expression of the input's.
Term scaled_size(const Term& length, const Term& scale) {
  const double factor = scale.tensor() ? scale.tensor()->at(0).real() : 0;
  constexpr double kDenominator = 64;
  if (factor > 0 && factor <= 1024 && std::floor(factor * kDenominator) == factor * kDenominator)
    return floordiv(length * static_cast<int64_t>(factor * kDenominator),
                    static_cast<int64_t>(kDenominator));
  return integer_in(aten("floor", cast(scale, kFloat32) * length));
}

void apply_scales(std::vector<Resizer::Axis>& axes, const Term& scales) {
  for (int64_t index = 0; Resizer::Axis& axis : axes) {
    axis.scale = cast(select(scales, 0, index++), kFloat64);
    axis.outputs = scaled_size(axis.inputs, axis.scale);
  }
}

void apply_sizes(std::vector<Resizer::Axis>& axes, const Terms& sizes, int64_t policy) {
  require(sizes.size() == axes.size(), "it needs a size for each axis");
  Term common;
  for (size_t index = 0; Resizer::Axis& axis : axes) {
    axis.outputs = sizes[index++];
    axis.scale = full(Terms(), axis.outputs, kFloat64) / axis.inputs;
    common = common.is_none() ? axis.scale
                              : aten(policy == 1 ? "minimum" : "maximum", common, axis.scale);
  }
  if (policy == 0) return;
  for (Resizer::Axis& axis : axes) {
    axis.scale = common;
    axis.outputs = integer_in(aten("floor", common * axis.inputs + 0.5));
  }
}

Term resize(Operation& op) {
  require<Unsupported>(op.version() >= 11, "it is supported from operator set 11 on");
  const Resizer resizer(op);
  const Term input = op.input(0);
  require<Unsupported>(is_floating(input.dtype()) || !resizer.blends(), "it blends only floats");
  const Dims numbers = op.integers("axes", count_from(0, input.rank()));
  require(numbers.size() <= kMaxRank, "it has {} axes", numbers.size());
  std::vector<Resizer::Axis> axes = mapped(numbers, [&](int64_t number) {
    return Resizer::Axis{input.wrap(number), size(input, number)};
  });

  const Term region = op.optional_input(1);
  for (int64_t index = 0; resizer.crops() && index < std::ssize(axes); ++index) {
    axes[index].start = cast(select(op.input(1), 0, index), kFloat64);
    axes[index].end = cast(select(region, 0, index + std::ssize(axes)), kFloat64);
  }
  const int64_t policy =
      op.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  const bool has_sizes = has_elements(op.optional_input(3));
  has_sizes ? apply_sizes(axes, integers_in(op.input(3)), policy) : apply_scales(axes, op.input(2));

  Term x = input;
  for (const Resizer::Axis& axis : axes) {
    const Term is_unscaled = has_sizes && policy == 0 ? aten("eq", axis.outputs, axis.inputs)
                                                      : aten("eq", number_in(axis.scale), 1);
    x = choose(
        resizer.keeps_unscaled() ? is_unscaled : false, [&] { return x; },
        [&] { return resizer.resize(x, axis); });
  }
  return x;
}

}  // namespace

void add_resize(Translations& table) {
  table.add("Resize", resize, Translations::kKeepsType | Translations::kWidens);
}

}  // namespace fuseline::onnx
