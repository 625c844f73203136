// Losses of scores by class. The classes lie along the second dimension, or else the only one.

#include "ops/families/axes.h"
#include "ops/families/checks.h"
#include "ops/families/layers/standardization.h"
#include "ops/families/losses/losses.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;
using OptionalSym = std::optional<Sym>;

int64_t class_dim(const Sym& scores) {
  require(scores.rank() > 0, "the input needs a dimension of classes");
  return scores.rank() == 1 ? 0 : 1;
}

Sym sum_of_all(const Sym& x) { return summed(x, dims_between(0, x.rank())); }

void check_class_weights(const OptionalSym& weight, const Sym& scores, int64_t dim) {
  require(!weight || decide_equal(weight->sizes(), {scores.size(dim)}),
          "it needs a weight for each of {} classes", scores.size(dim).str());
  require(!weight || weight->dtype() == scores.dtype(), "the weights must have the input's dtype");
}

/// The class of each sample. Its tensors have the scores' dimensions, with size 1 for the classes.
class ClassLabels {
 public:
  ClassLabels(const Sym& scores, const Sym& target, const OptionalSym& weight,
              const IntExpr& ignored)
      : dim(class_dim(scores)),
        dtype_(scores.dtype()),
        classes_(classes_of(scores, target)),
        counts_(differ(classes_, target.tracer().size(ignored))),
        weights_(widened_float(scores.like(1))) {
    check_class_weights(weight, scores, dim);
    classes_ = where(counts_, classes_, 0);
    if (weight) weights_ = pick(weight->widened(), 0, classes_);
  }

  /// Each sample's element of `scores`.
  Sym chosen(const Sym& scores) const { return aten("gather", scores, dim, classes_).widened(); }

  Sym weighted(const Sym& losses) const { return scaled(losses, weights_); }
  Sym total_weight() const { return sum_of_all(where(counts_, weights_, 0)); }

  /// A mean is over the weights of the samples that count.
  Sym finish(const Sym& losses, int64_t reduction) const {
    Sym result = where(counts_, losses, 0).drop({dim});
    if (reduction != kEachLoss) result = sum_of_all(result);
    if (reduction == kMeanLoss) result = result / total_weight();
    return result.copy(dtype_, Layout::row_major(result.sizes()));
  }

  int64_t dim;

 private:
  static Sym classes_of(const Sym& scores, const Sym& target) {
    require(target.dtype() == DType::kInt64 || target.dtype() == DType::kUInt8,
            "the target must be int64 or uint8, not {}", name_of(target.dtype()));
    const Shape samples = scores.drop({class_dim(scores)}).sizes();
    const Sym given = samples.empty() && target.sizes() == Shape{1} ? target.drop({0}) : target;
    require(decide_equal(given.sizes(), samples), "the target must have the sizes {}",
            to_string(samples));
    return given.to(DType::kInt64).unsqueeze(class_dim(scores));
  }

  DType dtype_;
  Sym classes_;
  Sym counts_;
  Sym weights_;
};

/// The loss, and the weight of the samples that it sums.
template <int least_rank, int most_rank>
Arg negative_likelihood(const Sym& x, const Sym& target, const OptionalSym& weight,
                        int64_t reduction, const IntExpr& ignored) {
  require(x.rank() >= least_rank && x.rank() <= most_rank,
          "the input needs from {} to {} dimensions", least_rank, most_rank);
  const ClassLabels labels(x, target, weight, ignored);
  const bool sums = reduction != kEachLoss || x.rank() == 1;
  return Arg::tuple({labels.finish(labels.weighted(-labels.chosen(x)), reduction),
                     (sums ? labels.total_weight() : x.like(0)).copy(x.dtype(), {})});
}

Sym of_probabilities(const Sym& x, const Sym& target, const OptionalSym& weight, int64_t reduction,
                     double smoothing) {
  require(is_floating(target.dtype()), "a target of the input's sizes must hold probabilities");
  const int64_t dim = class_dim(x);
  require(!weight || decide_equal(weight->sizes(), {x.size(dim)}),
          "it needs a weight for each of {} classes", x.size(dim).str());
  Eager shares{target};
  if (smoothing > 0)
    shares = shares * (1 - smoothing) + smoothing / static_cast<double>(pin(x.size(dim)));
  Eager terms = Eager{x}.then("log_softmax", dim) * shares;
  if (weight) terms = terms * lying_along(*weight, dim, x.rank());
  if (reduction == kEachLoss) return -terms.then("sum", Dims{dim});
  const IntExpr samples = x.layout().is_empty() ? 0 : x.drop({dim}).layout().numel();
  return reduction == kMeanLoss ? -terms.then("sum") / samples : -terms.then("sum");
}

/// Only the chosen class's logarithm is needed, so the softmax is never stored.
Sym cross_entropy(const Sym& x, const Sym& target, const OptionalSym& weight, int64_t reduction,
                  const IntExpr& ignored, double smoothing) {
  require(smoothing <= 1, "the label smoothing must be between 0 and 1");
  require(reduction >= kEachLoss && reduction <= kSummedLoss, "there is no such reduction");
  if (decide_equal(x.sizes(), target.sizes())) {
    require(decide_less(ignored, 0), "a target of probabilities has no index to ignore");
    return of_probabilities(x, target, weight, reduction, smoothing);
  }

  const ClassLabels labels(x, target, weight, ignored);
  const Sym wide = x.widened();
  const Sym largest = reduce(kLarger, wide, {labels.dim});
  const Sym normalizer = log(reduce(kAdd, exp(wide - largest), {labels.dim}));
  const auto surprise = [&](const Sym& scores) { return -(scores - largest - normalizer); };
  const Sym losses = labels.weighted(surprise(labels.chosen(x)));
  if (!(smoothing > 0)) return labels.finish(losses, reduction);

  require(x.rank() > 1 || target.rank() == 0,
          "with label smoothing, the target of one sample has no dimensions");
  Sym spread = surprise(wide);
  if (weight) spread = spread * lying_along(weight->widened(), labels.dim, x.rank());
  return labels.finish(losses * (1 - smoothing) + mean_over(spread, {labels.dim}) * smoothing,
                       reduction);
}

/// The input of a margin loss as `[samples, classes]`.
Sym as_rows(const Sym& x) {
  require(x.rank() <= 2 && !decide_equal(x.size(-1), 0),
          "the input needs at most two dimensions, and at least one class");
  require_kernel(!is_half(x.dtype()) || x.layout().is_empty(), x.dtype());
  return widened_float(x).reshape({x.rank() == 2 ? x.size(0) : 1, x.size(-1)});
}

/// `shortfalls` has a row for each sample, and each row is summed and divided by its last size.
Sym finish_margins(const Sym& shortfalls, const Shape& sizes, int64_t reduction, DType dtype) {
  const Sym classes = shortfalls.tracer().size(shortfalls.size(-1)).to(shortfalls.dtype());
  const Sym losses = summed(shortfalls, dims_between(1, shortfalls.rank())) / classes;
  return reduced_losses(losses.reshape(sizes), reduction).to(dtype);
}

Sym multi_margin(const Sym& x, const Sym& target, const Arg& power, const Sym& margin,
                 const OptionalSym& weight, int64_t reduction) {
  const int64_t exponent = power.number().integer();
  require(exponent == 1 || exponent == 2, "the power must be 1 or 2");
  const Sym rows = as_rows(x);
  require(target.dtype() == DType::kInt64 && target.rank() <= 1 &&
              decide_equal(target.layout().numel(), rows.size(0)),
          "it needs an int64 target for each sample");
  const OptionalSym weights = weight ? OptionalSym(extended(*weight, 1)) : std::nullopt;
  check_class_weights(weights, x, -1);

  const Sym classes = target.reshape({rows.size(0), 1});
  const Sym gap = margin.to(rows.dtype()) - aten("gather", rows, 1, classes) + rows;
  Sym shortfalls = exponent == 1 ? gap : gap * gap;
  if (weights) shortfalls = shortfalls * pick(weights->widened(), 0, classes);
  return finish_margins(where((gap > 0) & differ(positions(rows, 1), classes), shortfalls, 0),
                        target.sizes(), reduction, x.dtype());
}

/// A sample's classes end at its first -1. Gives the loss, and which classes are a sample's.
Arg multilabel_margin(const Sym& x, const Sym& target, int64_t reduction) {
  const Sym rows = as_rows(x);
  require(target.dtype() == DType::kInt64 && (target.rank() == 2) == (x.rank() == 2) &&
              target.rank() <= 2 && decide_equal(target.size(-1), x.size(-1)) &&
              decide_equal(target.size(0), x.size(0)),
          "it needs an int64 target of the input's sizes");
  const Sym classes = target.reshape(rows.sizes());
  const Sym place = positions(rows, 1);
  const Sym is_listed = place < reduce(kMinimum, where(classes < 0, place, Scalar(INT64_MAX)), {1});

  // From here on the dimensions are the samples, their listed classes, and all classes.
  const Sym is_own = reduce(
      kMaximum, is_listed.unsqueeze(2) & equal(classes.unsqueeze(2), place.unsqueeze(1)), {1});
  const Sym own = aten("gather", rows, 1, where(equal(classes, -1), 0, classes));
  const Sym gap = 1 - own.unsqueeze(2) + rows.unsqueeze(1);
  const Sym shortfalls = where((gap > 0) & is_listed.unsqueeze(2) & !is_own, gap, 0);
  return Arg::tuple(
      {finish_margins(shortfalls, x.rank() == 2 ? Shape{x.size(0)} : Shape{}, reduction, x.dtype()),
       is_own.to(x.dtype()).reshape(target.sizes())});
}

constexpr std::string_view kWeighted =
    "Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt ignore_index=-100";

template <int least_rank, int most_rank>
void add_negative_likelihood(Table& table, std::string_view name, bool has_forward) {
  table.add(fmt::format("aten::{}({}) -> Tensor", name, kWeighted),
            [](const Sym& x, const Sym& target, const OptionalSym& weight, int64_t reduction,
               const IntExpr& ignored) {
              return negative_likelihood<least_rank, most_rank>(x, target, weight, reduction,
                                                                ignored)
                  .items()[0];
            });
  if (!has_forward) return;
  table.add(
      fmt::format("aten::{}_forward(Tensor self, Tensor target, Tensor? weight, int reduction, "
                  "SymInt ignore_index) -> (Tensor output, Tensor total_weight)",
                  name),
      negative_likelihood<least_rank, most_rank>);
}

}  // namespace

void add_class_losses(Table& table) {
  add_negative_likelihood<1, 2>(table, "nll_loss", true);
  add_negative_likelihood<4, 4>(table, "nll_loss2d", true);
  add_negative_likelihood<1, 64>(table, "nll_loss_nd", false);
  table.add(
      fmt::format("aten::cross_entropy_loss({}, float label_smoothing=0.) -> Tensor", kWeighted),
      cross_entropy);

  table.add(
      "aten::multi_margin_loss(Tensor self, Tensor target, Scalar p=1, Scalar margin=1, "
      "Tensor? weight=None, int reduction=1) -> Tensor",
      multi_margin);
  table.add(
      "aten::multilabel_margin_loss_forward(Tensor self, Tensor target, int reduction) -> "
      "(Tensor output, Tensor is_target)",
      multilabel_margin);
  table.add("aten::multilabel_margin_loss(Tensor self, Tensor target, int reduction=1) -> Tensor",
            [](const Sym& x, const Sym& target, int64_t reduction) {
              return multilabel_margin(x, target, reduction).items()[0];
            });
}

}  // namespace fuseline::ops
