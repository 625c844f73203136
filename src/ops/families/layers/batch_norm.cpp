// Norms that keep running statistics. They use those, or while they train, measure the input's own
// and move the running ones toward them.

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/layers/standardization.h"

namespace fuseline::ops {
namespace {

using OptionalSym = std::optional<Sym>;

class RunningNorm {
 public:
  RunningNorm(const Sym& x, const OptionalSym& weight, const OptionalSym& bias,
              const OptionalSym& mean, const OptionalSym& variance)
      : x_(x), weight_(weight), bias_(bias), mean_(mean), variance_(variance) {
    require(x.rank() >= 2, "the input needs at least two dimensions");
    require(mean.has_value() == variance.has_value(),
            "it needs both the running mean and variance, or neither");
  }

  /// The result, and two empty tensors in place of the statistics.
  std::vector<Sym> evaluate(const Sym& eps) const {
    const OptionalSym mean = per_channel(mean_, x_);
    const OptionalSym variance = per_channel(variance_, x_);
    if (!mean || !variance) fail("it needs the running mean and variance");
    const auto nothing = [&] { return x_.like(0).copy(saved_dtype(), Layout::row_major({0})); };
    return {finish((widened_float(x_) - *mean) * inverse_root(*variance, eps)), nothing(),
            nothing()};
  }

  /// The result, and the mean and the inverse deviation over `dims`.
  std::vector<Sym> train(const Dims& dims, const Sym& momentum, const Sym& eps) const {
    Standardized found = standardize(widened_float(x_), dims, eps);
    if (!eps.literal() || is_literal(eps, 0)) {
      // Without an epsilon, eager scales equal values by 0.
      const Sym is_flat = equal(found.variance, 0) & equal(eps, 0);
      found.value = where(is_flat, 0, found.value);
      found.inverse_deviation = where(is_flat, 0, found.inverse_deviation);
    }
    const std::vector<Sym> results{finish(found.value), found.mean.drop(dims).to(saved_dtype()),
                                   found.inverse_deviation.drop(dims).to(saved_dtype())};
    for (const OptionalSym& running : {mean_, variance_}) per_channel(running, x_);
    if (mean_ && variance_ && !x_.layout().is_empty()) {
      const IntExpr size = product(mapped(dims, [&](int64_t dim) { return x_.size(dim); }));
      const Sym count = x_.tracer().size(size).to(found.mean.dtype());
      move_toward(*mean_, found.mean, momentum);
      move_toward(*variance_, found.variance * count / (count - 1), momentum);
    }
    return results;
  }

  std::vector<Sym> over_batch(bool trains, const Sym& momentum, const Sym& eps) const {
    Dims dims = dims_between(1, x_.rank());
    dims[0] = 0;
    return trains ? train(dims, momentum, eps) : evaluate(eps);
  }

 private:
  DType saved_dtype() const { return weight_.value_or(bias_.value_or(mean_.value_or(x_))).dtype(); }

  Sym finish(const Sym& value) const {
    return affine(value, per_channel(weight_, x_), per_channel(bias_, x_))
        .copy(x_.dtype(), suggested_layout({x_}, x_.sizes()));
  }

  /// `measured` has the input's dimensions. What it has for each image is averaged.
  void move_toward(const Sym& running, const Sym& measured, const Sym& momentum) const {
    const Sym share = momentum.to(measured.dtype());
    const Sym old = per_channel(running, x_).value_or(running);
    write(running, (share * mean_over(measured, {0}) + (1 - share) * old).reshape(running.sizes()));
  }

  Sym x_;
  OptionalSym weight_;
  OptionalSym bias_;
  OptionalSym mean_;
  OptionalSym variance_;
};

/// What a form of batch norm does with the running statistics, and what else it returns.
enum Form : uint8_t {
  kPlain = 0,
  kReserve = 1,     ///< Also an empty tensor of bytes, which cuDNN would fill.
  kBackend = 2,     ///< Also the number of eager's kernel.
  kFunctional = 4,  ///< Also the next statistics, instead of writing them.
};

template <int form>
Arg native(const Sym& x, const OptionalSym& weight, const OptionalSym& bias, OptionalSym mean,
           OptionalSym variance, bool trains, const Sym& momentum, const Sym& eps) {
  require(!trains || !x.layout().is_empty(), "the input must not be empty");
  if (form & kFunctional && mean && variance) {
    mean = aten("clone", *mean);
    variance = aten("clone", *variance);
  }
  std::vector<Arg> results =
      Arg(RunningNorm(x, weight, bias, mean, variance).over_batch(trains, momentum, eps)).items();
  if (form & kReserve) results.emplace_back(x.like(0).copy(DType::kUInt8, Layout::row_major({0})));
  if (form & kBackend) results.emplace_back(int64_t{0});
  if (form & kFunctional) append(results, std::vector{as_argument(mean), as_argument(variance)});
  return Arg::tuple(std::move(results));
}

template <int form, bool trains>
Arg in_mode(const Sym& x, const OptionalSym& weight, const OptionalSym& bias,
            const OptionalSym& mean, const OptionalSym& variance, const Sym& momentum,
            const Sym& eps) {
  return native<form>(x, weight, bias, mean, variance, trains, momentum, eps);
}

Sym batch_norm(const Sym& x, const OptionalSym& weight, const OptionalSym& bias,
               const OptionalSym& mean, const OptionalSym& variance, bool trains,
               const Sym& momentum, const Sym& eps) {
  if (!is_data_size(x.size(0)) && x.layout().is_empty()) {
    // Eager looks at nothing else of an empty batch.
    Eager result{aten("clone", x)};
    if (weight) result = result * aten("select", *weight, 0, 0);
    return bias ? result + aten("select", *bias, 0, 0) : result;
  }
  return RunningNorm(x, weight, bias, mean, variance).over_batch(trains, momentum, eps)[0];
}

Sym instance_norm(const Sym& x, const OptionalSym& weight, const OptionalSym& bias,
                  const OptionalSym& mean, const OptionalSym& variance, bool measures,
                  const Sym& momentum, const Sym& eps) {
  // Eager converts the statistics, and back.
  const DType dtype = weight.value_or(x).dtype();
  if (mean && variance && mean->dtype() != dtype && is_floating(dtype)) {
    const Sym own_mean = mean->to(dtype);
    const Sym own_variance = variance->to(dtype);
    Sym result = instance_norm(x, weight, bias, own_mean, own_variance, measures, momentum, eps);
    if (measures) write(*mean, own_mean);
    if (measures && !own_variance.shares_storage(*variance)) write(*variance, own_variance);
    return result;
  }
  const RunningNorm norm(x, weight, bias, mean, variance);
  return (measures ? norm.train(dims_between(2, x.rank()), momentum, eps) : norm.evaluate(eps))[0]
      .contiguous();
}

}  // namespace

void add_batch_norm(Table& table) {
  const auto schema = [](std::string_view name, std::string_view middle, std::string_view end) {
    return fmt::format(
        "aten::{}(Tensor input, Tensor? weight, Tensor? bias, {}float momentum, float eps{} ", name,
        middle, end);
  };
  const std::string optional = "Tensor? running_mean, Tensor? running_var, ";
  const std::string read = "Tensor running_mean, Tensor running_var, ";
  const std::string written = "Tensor(a!) running_mean, Tensor(b!) running_var, ";
  const std::string mode = "bool training, ";
  const std::string cudnn = ", bool cudnn_enabled";
  const std::string three = ") -> (Tensor, Tensor, Tensor";
  const std::string next = ", Tensor running_mean_out, Tensor running_var_out)";

  table.add(schema("batch_norm", optional + mode, cudnn + ") -> Tensor"), batch_norm);
  table.add(schema("instance_norm", optional + "bool use_input_stats, ", cudnn + ") -> Tensor"),
            instance_norm);
  table.add(schema("native_batch_norm", optional + mode, three + ")") +
                schema("_native_batch_norm_legit", written + mode, three + ")"),
            native<kPlain>);
  table.add(schema("_native_batch_norm_legit.no_stats", mode, three + ")"),
            [](const Sym& x, const OptionalSym& weight, const OptionalSym& bias, bool trains,
               const Sym& momentum, const Sym& eps) {
              return native<kPlain>(x, weight, bias, {}, {}, trains, momentum, eps);
            });
  table.add(schema("_native_batch_norm_legit_no_training", read, three + ")"),
            in_mode<kPlain, false>);
  table.add(schema("_native_batch_norm_legit_functional", read + mode, three + next),
            native<kFunctional>);
  table.add(schema("_batch_norm_no_update", optional, three + ", Tensor)"),
            in_mode<kReserve, false>);
  table.add(schema("_batch_norm_with_update", written, three + ", Tensor)"),
            in_mode<kReserve, true>);
  table.add(schema("_batch_norm_with_update_functional", read, three + ", Tensor" + next),
            in_mode<kReserve | kFunctional, true>);
  table.add(schema("_batch_norm_impl_index", optional + mode, cudnn + three + ", Tensor, int)"),
            native<kReserve | kBackend>);

  const std::vector<std::string> statistics{"running_mean", "running_var"};
  for (const char* name :
       {"aten::batch_norm", "aten::native_batch_norm", "aten::_batch_norm_impl_index"})
    table.mark_writes(name, statistics, "training");
  table.mark_writes("aten::instance_norm", statistics, "use_input_stats");
}

}  // namespace fuseline::ops
