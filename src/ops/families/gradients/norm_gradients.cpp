// The gradients of norms. Those of layers, groups and batches differ only in what they span.

#include "ops/families/gradients/gradients.h"
#include "ops/families/layers/standardization.h"

namespace fuseline::ops {
namespace {

using OptionalSym = std::optional<Sym>;

/// A norm whose operands are widened, and broadcast against each other.
struct Norm {
  Sym grad;
  Sym x;
  Sym mean;
  Sym inverse_deviation;
  OptionalSym weight;

  Sym standardized() const { return (x - mean) * inverse_deviation; }
  Sym weighted() const { return weight ? grad * *weight : grad; }

  /// The gradient of the input, whose statistics were taken over `dims`.
  Sym of_input(const Dims& dims) const {
    const Sym scaled = weighted();
    const Sym along = mean_over(scaled * standardized(), dims);
    return (scaled - mean_over(scaled, dims) - standardized() * along) * inverse_deviation;
  }

  /// The gradient of the input, with those of the weight and the bias. These two are summed over
  /// `dims`, and have `sizes`.
  Arg gradients(const Dims& mask, const std::function<Sym()>& input, const Dims& dims,
                const Shape& sizes, DType dtype) const {
    const auto total = [&](const Sym& values) {
      return summed(values, dims).reshape(sizes).to(dtype);
    };
    return masked_gradients(
        mask, {input, [&] { return total(grad * standardized()); }, [&] { return total(grad); }});
  }
};

/// A weight or a statistic, widened and with other `sizes`.
Sym shaped(const Sym& given, const Shape& sizes) {
  require(decide_equal(given.layout().numel(), product(sizes)), "expected {} elements, not {}",
          product(sizes).str(), given.str());
  return given.widened().reshape(sizes);
}

OptionalSym shaped(const OptionalSym& given, const Shape& sizes) {
  return given ? OptionalSym(shaped(*given, sizes)) : std::nullopt;
}

Arg layer_norm_gradient(const Sym& grad, const Sym& x, const Shape& sizes, const Sym& mean,
                        const Sym& scale, const OptionalSym& weight, const OptionalSym& bias,
                        const Dims& mask) {
  const int64_t first = x.rank() - std::ssize(sizes);
  require(first >= 0 && decide_equal(Shape(x.sizes().begin() + first, x.sizes().end()), sizes),
          "the input's sizes must end in {}", to_string(sizes));
  Shape rows(x.sizes().begin(), x.sizes().begin() + first);
  rows.resize(x.rank(), 1);

  const Norm norm{incoming(grad, x.sizes()), x.widened(), shaped(mean, rows), shaped(scale, rows),
                  shaped(weight, sizes)};
  const auto input = [&] {
    return norm.of_input(dims_between(first, x.rank())).to(x.dtype()).contiguous();
  };
  return norm.gradients(mask, input, dims_between(0, first), sizes,
                        weight.value_or(bias.value_or(x)).dtype());
}

Arg group_norm_gradient(const Sym& grad, const Sym& x, const Sym& mean, const Sym& scale,
                        const OptionalSym& weight, const IntExpr& batch, const IntExpr& channels,
                        const IntExpr& area, int64_t groups, const Dims& mask) {
  require(groups > 0 && decide_equal(floor_mod(channels, groups), 0),
          "the channels must divide into {} groups", groups);
  const Shape sizes{batch, groups, floor_div(channels, groups), area};
  const Shape rows{batch, groups, 1, 1};

  const Norm norm{shaped(incoming(grad, x.sizes()), sizes), shaped(x, sizes), shaped(mean, rows),
                  shaped(scale, rows), shaped(weight, {groups, sizes[2], 1})};
  const auto input = [&] {
    return norm.of_input({2, 3}).reshape(x.sizes()).copy(x.dtype(),
                                                         suggested_layout({x}, x.sizes()));
  };
  return norm.gradients(mask, input, {0, 3}, {channels}, weight.value_or(x).dtype());
}

Arg batch_norm_gradient(const Sym& grad, const Sym& x, const OptionalSym& weight,
                        const OptionalSym& running_mean, const OptionalSym& running_variance,
                        const OptionalSym& saved_mean, const OptionalSym& saved_scale,
                        bool training, const Sym& eps, const Dims& mask) {
  require(x.rank() >= 2, "the input needs at least two dimensions");
  Shape channels(x.rank() - 1, 1);
  channels[0] = x.size(1);
  const OptionalSym mean = shaped(training ? saved_mean : running_mean, channels);
  const OptionalSym spread = shaped(training ? saved_scale : running_variance, channels);
  if (!mean || !spread) fail("it needs the {} statistics", training ? "saved" : "running");

  Dims dims = dims_between(1, x.rank());
  dims[0] = 0;
  const Norm norm{incoming(grad, x.sizes()), x.widened(), *mean,
                  training ? *spread : 1 / sqrt(*spread + eps.to(spread->dtype())),
                  shaped(weight, channels)};
  const auto input = [&] {
    // The weight is the same all over a channel, so the sums are those of the other two gradients.
    Norm plain = norm;
    plain.weight.reset();
    const Sym result = training ? plain.of_input(dims) : norm.grad * norm.inverse_deviation;
    return (norm.weight ? result * *norm.weight : result)
        .copy(x.dtype(), suggested_layout({x}, x.sizes()));
  };
  return norm.gradients(mask, input, dims, {x.size(1)}, weight.value_or(x).dtype());
}

/// The weight is `gain * direction / norms`, with a norm for each index along `dim`.
Arg weight_norm_gradient(const Sym& grad, const Sym& direction, const Sym& gain, const Sym& norms,
                         int64_t dim) {
  Dims others = dims_between(0, direction.rank());
  std::erase(others, direction.wrap(dim));
  const Sym wide = incoming(grad, direction.sizes());
  const Sym along = reduce(ScalarOp::kAdd, wide * direction.widened(), others);
  const Sym length = shaped(norms, along.sizes());
  const Sym across = wide - direction.widened() * (along / (length * length));
  return Arg::tuple(
      {(across * (shaped(gain, along.sizes()) / length)).to(direction.dtype()).contiguous(),
       (along / length).reshape(gain.sizes()).to(gain.dtype())});
}

}  // namespace

void add_norm_gradients(Table& table) {
  const auto schema = [](std::string_view name, std::string_view arguments) {
    return fmt::format(
        "aten::native_{}_norm_backward(Tensor grad_out, Tensor input, {}, bool[3] output_mask) -> "
        "(Tensor, Tensor, Tensor)",
        name, arguments);
  };
  table.add(
      schema("layer",
             "SymInt[] normalized_shape, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias"),
      layer_norm_gradient);
  table.add(
      schema("group",
             "Tensor mean, Tensor rstd, Tensor? weight, SymInt N, SymInt C, SymInt HxW, int group"),
      group_norm_gradient);
  table.add(schema("batch",
                   "Tensor? weight, Tensor? running_mean, Tensor? running_var, Tensor? save_mean, "
                   "Tensor? save_invstd, bool train, float eps"),
            batch_norm_gradient);
  table.add(
      "aten::_weight_norm_interface_backward(Tensor grad_w, Tensor saved_v, Tensor saved_g, "
      "Tensor saved_norms, int dim) -> (Tensor, Tensor)",
      weight_norm_gradient);
}

}  // namespace fuseline::ops
