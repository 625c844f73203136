// Losses that compare a prediction with a target, element by element or pair by pair.

#include "ops/families/losses/losses.h"

#include <numbers>

#include "ops/families/layers/standardization.h"

namespace fuseline::ops {
namespace {

using OptionalSym = std::optional<Sym>;

/// The difference in the dtype of the computation, with the strides of eager's result.
struct Difference {
  Difference(const Sym& x, const Sym& target)
      : rounded(aten("mul", x, target)),
        size(abs(widened_float(x.to(rounded.dtype())) - target.to(rounded.dtype()).widened())) {}

  Sym rounded;  ///< Only its dtype and strides count. A product has those, and takes bools.
  Sym size;
};

Sym mean_square(const Sym& x, const Sym& target, int64_t reduction) {
  const DType dtype = result_type({x, target}, x.tracer().default_float);
  require(is_floating(dtype), "it is not defined for {}", name_of(dtype));
  const Eager error = Eager{x.to(dtype)} - target.to(dtype);
  return reduced_losses(error * error, reduction);
}

Sym smooth_l1(const Sym& x, const Sym& target, int64_t reduction, double beta) {
  require(beta >= 0, "beta must not be negative");
  const auto [rounded, size] = Difference(x, target);
  const Sym losses = where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta);
  return reduced_losses(losses.copy(rounded.dtype(), rounded.layout()), reduction);
}

Sym huber(const Sym& x, const Sym& target, int64_t reduction, double delta) {
  require(delta > 0, "delta must be positive");
  require(is_floating(x.dtype()), "it is not defined for {}", name_of(x.dtype()));
  const auto [rounded, size] = Difference(x, target);
  const Sym losses = where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta));
  const bool is_like_input = x.sizes() == rounded.sizes();
  return reduced_losses(
      losses.copy(x.dtype(), is_like_input ? preserved_layout(x.layout()) : rounded.layout()),
      reduction);
}

Sym soft_margin(const Sym& x, const Sym& target, int64_t reduction) {
  return reduced_losses((-Eager{x}).then("mul_", target).then("exp_").then("log1p_"), reduction);
}

Sym weighted(const Eager& losses, const OptionalSym& weight, int64_t reduction) {
  return reduced_losses(weight ? losses.then("mul_", *weight) : losses, reduction);
}

Sym binary_cross_entropy(const Sym& x, const Sym& target, const OptionalSym& weight,
                         int64_t reduction) {
  require(target.dtype() == x.dtype() &&
              decide_equal(aten("squeeze", x).sizes(), aten("squeeze", target).sizes()),
          "the target must have the input's dtype and sizes");
  const Sym chance = widened_float(x);
  const Sym truth = target.widened().reshape(x.sizes());
  const auto is_probability = [](const Sym& value) { return (value >= 0) & (value <= 1); };
  constexpr double kLeastLogarithm = -100;
  const Sym losses = checked((truth - 1) * larger(kLeastLogarithm, log1p(-chance)) -
                                 truth * larger(kLeastLogarithm, log(chance)),
                             !(is_probability(chance) & is_probability(truth)),
                             "all elements of the input and the target must be between 0 and 1");
  return weighted({losses.copy(x.dtype(), preserved_layout(x.layout()))}, weight, reduction);
}

Sym binary_cross_entropy_of_logits(const Sym& x, const Sym& target, const OptionalSym& weight,
                                   const OptionalSym& positive_weight, int64_t reduction) {
  Eager likelihood = Eager{x}.then("log_sigmoid");
  if (positive_weight)
    likelihood = likelihood.then("mul_", (Eager{*positive_weight} - 1) * target + 1);
  return weighted((1 - Eager{target}).then("mul_", x).then("sub_", likelihood), weight, reduction);
}

Sym divergence(const Sym& x, const Sym& given, int64_t reduction, bool is_logarithm) {
  require(is_floating(x.dtype()) && is_floating(given.dtype()), "it needs floating-point tensors");
  const Eager target{given};
  return reduced_losses(
      is_logarithm ? target.then("exp") * (target - x) : target.then("xlogy", target) - target * x,
      reduction);
}

Sym poisson(const Sym& rate, const Sym& given, bool is_logarithm, bool is_full, const Arg& eps,
            int64_t reduction) {
  const Eager x{rate};
  const Eager target{given};
  Eager losses = is_logarithm ? x.then("exp") - target * x : x - target * (x + eps).then("log");
  if (is_full) {
    const Eager stirling =
        target * target.then("log") - target + 0.5 * (2 * std::numbers::pi * target).then("log");
    losses = losses.then("add_", stirling.then("masked_fill", target.then("le", 1), 0));
  }
  return reduced_losses(losses, reduction);
}

/// `losses` where the target stands in `relation` to `label`, and elsewhere 0.
Eager for_targets(const Sym& target, std::string_view relation, int label, const Sym& losses) {
  const Sym zeros = losses.like(0).copy(losses.dtype(), Layout::row_major(losses.sizes()));
  return {aten("where", aten(relation, target, label), losses, zeros)};
}

Sym margin_ranking(const Sym& first, const Sym& second, const Sym& target, const Arg& margin,
                   int64_t reduction) {
  return reduced_losses((-Eager{target} * (Eager{first} - second) + margin).then("clamp_min", 0),
                        reduction);
}

Sym hinge_embedding(const Sym& x, const Sym& target, const Arg& margin, int64_t reduction) {
  const Eager shortfall = (Eager{x}.then("full_like", margin) - x).then("clamp_min", 0);
  return reduced_losses(for_targets(target, "ne", 1, shortfall) + for_targets(target, "ne", -1, x),
                        reduction);
}

Sym cosine_embedding(const Sym& first, const Sym& second, const Sym& target, const Arg& margin,
                     int64_t reduction) {
  require(target.rank() <= 1 && first.rank() == target.rank() + 1 && second.rank() == first.rank(),
          "it needs two vectors and a number, or a batch of each");
  const auto dot = [&](const Sym& a, const Sym& b) { return (Eager{a} * b).then("sum", Dims{-1}); };
  constexpr double kLeastSquare = 1e-12;
  const Eager cosine =
      dot(first, second) /
      ((dot(first, first) + kLeastSquare) * (dot(second, second) + kLeastSquare)).then("sqrt");
  return reduced_losses(for_targets(target, "eq", 1, 1 - cosine) +
                            for_targets(target, "eq", -1, (cosine - margin).then("clamp_min", 0)),
                        reduction);
}

Sym triplet_margin(const Sym& anchor, const Sym& positive, const Sym& negative, const Arg& margin,
                   const Arg& order, const Arg& eps, bool swaps, int64_t reduction) {
  require(anchor.rank() == positive.rank() && anchor.rank() == negative.rank(),
          "the tensors must have the same number of dimensions");
  const auto distance = [&](const Sym& a, const Sym& b) {
    return Eager{a}.then("pairwise_distance", b, order, eps);
  };
  Eager far = distance(anchor, negative);
  if (swaps) far = far.then("minimum", distance(positive, negative));
  return reduced_losses((margin + distance(anchor, positive) - far).then("clamp_min", 0),
                        reduction);
}

}  // namespace

void add_losses(Table& table) {
  const auto of_target = [](std::string_view name, std::string_view rest) {
    return fmt::format("aten::{}(Tensor self, Tensor target, {}) -> Tensor", name, rest);
  };
  table.add(of_target("l1_loss", "int reduction=1"),
            [](const Sym& x, const Sym& target, int64_t reduction) {
              return reduced_losses((Eager{x} - target).then("abs"), reduction);
            });
  table.add(of_target("mse_loss", "int reduction=1"), mean_square);
  table.add(of_target("smooth_l1_loss", "int reduction=1, float beta=1."), smooth_l1);
  table.add(of_target("huber_loss", "int reduction=1, float delta=1."), huber);
  table.add(of_target("soft_margin_loss", "int reduction=1"), soft_margin);
  table.add(of_target("binary_cross_entropy", "Tensor? weight=None, int reduction=1"),
            binary_cross_entropy);
  table.add(of_target("binary_cross_entropy_with_logits",
                      "Tensor? weight=None, Tensor? pos_weight=None, int reduction=1"),
            binary_cross_entropy_of_logits);
  table.add(of_target("kl_div", "int reduction=1, *, bool log_target=False"), divergence);
  table.add(of_target("hinge_embedding_loss", "float margin=1., int reduction=1"), hinge_embedding);
  table.add(
      "aten::poisson_nll_loss(Tensor input, Tensor target, bool log_input, bool full, float eps, "
      "int reduction) -> Tensor",
      poisson);

  constexpr std::string_view kOfPairs =
      "aten::{0}(Tensor input1, Tensor input2, Tensor target, float margin=0., int reduction=1) -> "
      "Tensor";
  table.add(for_each_name("margin_ranking_loss", kOfPairs), margin_ranking);
  table.add(for_each_name("cosine_embedding_loss", kOfPairs), cosine_embedding);
  table.add(
      "aten::triplet_margin_loss(Tensor anchor, Tensor positive, Tensor negative, float margin=1., "
      "float p=2., float eps=1e-06, bool swap=False, int reduction=1) -> Tensor",
      triplet_margin);
}

}  // namespace fuseline::ops
