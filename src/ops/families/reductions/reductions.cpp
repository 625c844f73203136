// Sums, means, extremes, variances and norms over some dimensions.

#include <cmath>
#include <numeric>

#include "ops/table.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;
using OptionalDims = std::optional<Dims>;
using OptionalDType = std::optional<DType>;

/// The dimensions of a tensor that an operator reduces; giving none means all.
class Reduction {
 public:
  Reduction(const Sym& x, const OptionalDims& dims, bool keep) : dims_(x.rank()), keep_(keep) {
    std::iota(dims_.begin(), dims_.end(), 0);
    if (dims && !dims->empty()) dims_ = wrap_dims(x, *dims);
    for (const int64_t dim : dims_) count_ *= x.size(dim);
  }

  Sym operator()(ScalarOp op, const Sym& x) const { return reduce(op, x, dims_); }
  Sym count(const Sym& like) const { return like.tracer().size(count_).to(like.dtype()); }
  Sym mean(const Sym& x) const { return (*this)(kAdd, x) / count(x); }

  bool is_empty() const { return decide_equal(count_, 0); }
  bool is_single() const { return count_ == 1; }

  /// The first of the reduced elements, or 0 if there are none.
  Sym first(Sym x) const {
    if (is_empty()) return x.like(0);
    for (const int64_t dim : dims_) x = x.rank() > 0 ? x.narrow(dim, 0, 1) : x;
    return x;
  }

  Sym extreme(ScalarOp op, const Sym& x) const {
    x.tracer().require_less(0, count_, "there is no extreme of no elements");
    return (*this)(op, x.widened());
  }

  /// The first position of `extreme`, or of a NaN, counted through all reduced dimensions.
  Sym position_of(const Sym& extreme, const Sym& x) const {
    Layout places{x.sizes(), Shape(x.rank()), 0};
    IntExpr stride = 1;
    for (int64_t dim = x.rank() - 1; dim >= 0; --dim) {
      if (contains(dims_, dim)) places.strides[dim] = std::exchange(stride, stride * x.size(dim));
    }
    const Sym wide = x.widened();
    const Sym found = equal(wide, extreme) | isnan(wide);
    return (*this)(kMinimum, where(found, x.tracer().iota(count_).view(places), Scalar(INT64_MAX)));
  }

  Sym finish(const Sym& result, DType dtype) const {
    const Sym converted = result.to(dtype).contiguous();
    return keep_ ? converted : converted.drop(dims_);
  }

 private:
  Dims dims_;
  bool keep_;
  IntExpr count_ = 1;
};

OptionalDims one_dim(std::optional<int64_t> dim) {
  return dim ? OptionalDims(Dims{*dim}) : std::nullopt;
}

void require_floating(DType dtype) {
  require(is_inexact(dtype), "it needs a floating-point dtype, not {}", name_of(dtype));
}

template <ScalarOp op>
Sym accumulate(const Sym& x, const OptionalDims& dims, bool keep, OptionalDType requested) {
  const DType dtype = requested.value_or(is_inexact(x.dtype()) ? x.dtype() : DType::kInt64);
  const Reduction over(x, dims, keep);
  return over.finish(over(op, x.to(dtype).widened()), dtype);
}

Sym mean(const Sym& x, const OptionalDims& dims, bool keep, OptionalDType requested) {
  const DType dtype = requested.value_or(x.dtype());
  require_floating(dtype);
  const Reduction over(x, dims, keep);
  return over.finish(over.mean(x.to(computation_dtype(dtype))), dtype);
}

Sym nansum(const Sym& x, const OptionalDims& dims, bool keep, OptionalDType requested) {
  return accumulate<kAdd>(where(isnan(x.widened()), 0, x), dims, keep, requested);
}

Sym nanmean(const Sym& x, const OptionalDims& dims, bool keep, OptionalDType requested) {
  const DType dtype = requested.value_or(x.dtype());
  require_floating(x.dtype());
  require_floating(dtype);
  const Sym count = accumulate<kAdd>(!isnan(x.widened()), dims, keep, {});
  return (nansum(x, dims, keep, dtype).widened() / count.to(dtype).widened()).to(dtype);
}

template <ScalarOp op>
Sym extreme(const Sym& x, const OptionalDims& dims, bool keep) {
  const Reduction over(x, dims, keep);
  return over.finish(over.extreme(op, x), x.dtype());
}

template <ScalarOp op>
Arg extreme_and_position(const Sym& x, std::optional<int64_t> dim, bool keep) {
  const Reduction over(x, one_dim(dim), keep);
  const Sym value = over.extreme(op, x);
  return Arg::tuple(
      {over.finish(value, x.dtype()), over.finish(over.position_of(value, x), DType::kInt64)});
}

/// `any` and `all`, for which an empty list of dimensions means none.
template <ScalarOp op>
Sym truth(const Sym& x, const OptionalDims& dims, bool keep) {
  const DType dtype = x.dtype() == DType::kUInt8 ? x.dtype() : DType::kBool;
  if (dims && dims->empty()) return x.to(DType::kBool).copy(dtype, Layout::row_major(x.sizes()));
  const Reduction over(x, dims, keep);
  return over.finish(over(op, x.to(DType::kBool)), dtype);
}

/// The variance, or its root, and the mean. Like eager, it works in float64.
template <bool root>
Arg spread(const Sym& x, const OptionalDims& dims, const Arg& correction, bool keep) {
  require_floating(x.dtype());
  const Reduction over(x, dims, keep);
  const Sym wide = x.to(DType::kFloat64);
  const Sym centre = over.mean(wide);
  // A sum of float64s is rounded, so equal ones would seem to differ from their mean.
  const Sym shifted = x.dtype() == DType::kFloat64 ? wide - over.first(wide) : wide;
  const Sym deviation = shifted - over.mean(shifted);
  const Sym lost = correction.is<None>() ? wide.like(1) : correction.as_tensor(x.tracer());
  const Sym count = over.count(wide);
  const Sym freedom = where(equal(count, 0), 0, larger(0, count - lost.to(DType::kFloat64)));
  const Sym variance = over(kAdd, deviation * deviation) / freedom;
  return Arg::tuple(
      {over.finish(root ? sqrt(variance) : variance, x.dtype()), over.finish(centre, x.dtype())});
}

template <bool root, bool with_mean>
void add_spread(Table& table, std::string_view name) {
  static constexpr auto body = [](const Sym& x, const OptionalDims& dims, const Arg& correction,
                                  bool keep) {
    const Arg both = spread<root>(x, dims, correction, keep);
    return with_mean ? both : both.items()[0];
  };
  const std::string_view results = with_mean ? "(Tensor, Tensor)" : "Tensor";
  table.add(fmt::format("aten::{}(Tensor self, bool unbiased=True) -> {}", name, results),
            [](const Sym& x, const Arg& unbiased) { return body(x, {}, unbiased, false); });
  table.add(fmt::format("aten::{0}.dim(Tensor self, int[1]? dim, bool unbiased=True, "
                        "bool keepdim=False) -> {1} "
                        "aten::{0}.correction(Tensor self, int[1]? dim=None, *, "
                        "Scalar? correction=None, bool keepdim=False) -> {1}",
                        name, results),
            body);
}

Sym logsumexp(const Sym& x, const OptionalDims& dims, bool keep) {
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : x.tracer().default_float;
  require(keep || dims != Dims() || x.rank() == 0 || x.layout().is_empty(),
          "it needs at least one dimension to reduce, or keepdim");
  const Reduction over(x, dims, keep);
  const Sym wide = x.to(computation_dtype(dtype));
  const Sym largest = over(kLarger, wide);
  const Sym shift = where(equal(abs(largest), INFINITY), 0, largest);
  return over.finish(log(over(kAdd, exp(wide - shift))) + shift, dtype);
}

Sym norm_of_order(const Sym& x, double order, const OptionalDims& dims, bool keep,
                  OptionalDType requested) {
  const DType dtype = requested.value_or(x.dtype());
  require_floating(x.dtype());
  require(promote_types(x.dtype(), dtype) == dtype, "{} cannot be narrowed to {}",
          name_of(x.dtype()), name_of(dtype));
  const Reduction over(x, dims, keep);
  require(order >= 0 || !over.is_empty(), "a norm of negative order needs elements");
  const Sym size = abs(x.to(dtype).widened());
  const auto norm = [&] {
    if (std::isinf(order)) return over.extreme(order > 0 ? kMaximum : kMinimum, size);
    if (order == 0) return over(kAdd, differ(size, 0).to(size.dtype()));
    // The norm of one element is its size, even where a power of that would overflow.
    if (order == 1 || over.is_single()) return over(kAdd, size);
    if (order == 2) return sqrt(over(kAdd, size * size));
    // A high power at the end would magnify the sum's rounding.
    const Sym base = std::abs(order) < 1 ? size.to(DType::kFloat64) : size;
    return pow(over(kAdd, pow(base, order)), 1 / order);
  };
  return over.finish(norm(), real_dtype(dtype));
}

template <ScalarOp op>
void add_extremes(Table& table, std::string_view name) {
  table.add(unary(name), [](const Sym& x) { return extreme<op>(x, {}, false); });
  table.add(
      for_each_name(name, "aten::a{0}(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor"),
      extreme<op>);
  table.add(for_each_name(name,
                          "aten::{0}.dim(Tensor self, int dim, bool keepdim=False) "
                          "-> (Tensor values, Tensor indices)"),
            extreme_and_position<op>);
  table.add(
      for_each_name(name, "aten::arg{0}(Tensor self, int? dim=None, bool keepdim=False) -> Tensor"),
      [](const Sym& x, std::optional<int64_t> dim, bool keep) {
        require(x.dtype() != DType::kBool, "it is not defined for bool");
        return extreme_and_position<op>(x, dim, keep).items()[1];
      });
}

template <ScalarOp op>
void add_truth(Table& table, std::string_view name) {
  table.add(unary(name), [](const Sym& x) { return truth<op>(x, {}, false); });
  table.add(
      for_each_name(name,
                    "aten::{0}.dim(Tensor self, int dim, bool keepdim=False) -> Tensor "
                    "aten::{0}.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"),
      truth<op>);
}

template <auto function>
void add_with_dtype(Table& table, std::string_view name, std::string_view overload,
                    std::string_view dims, Traits traits = kNoTraits) {
  table.add(
      fmt::format("aten::{}(Tensor self, *, ScalarType? dtype=None) -> Tensor", name),
      [](const Sym& x, OptionalDType dtype) { return function(x, {}, false, dtype); }, traits);
  table.add(fmt::format("aten::{}.{}(Tensor self, {} dim, bool keepdim=False, *, "
                        "ScalarType? dtype=None) -> Tensor",
                        name, overload, dims),
            function, traits);
}

}  // namespace

Dims wrap_dims(const Sym& x, const Dims& dims) {
  Dims wrapped;
  for (const int64_t dim : dims) {
    require(!contains(wrapped, x.wrap(dim)), "dimension {} is given twice", x.wrap(dim));
    wrapped.push_back(x.wrap(dim));
  }
  return wrapped;
}

void add_reductions(Table& table) {
  add_with_dtype<accumulate<kAdd>>(table, "sum", "dim_IntList", "int[1]?", kTakesEmpty);
  add_with_dtype<accumulate<kMul>>(table, "prod", "dim_int", "int");
  add_with_dtype<mean>(table, "mean", "dim", "int[1]?");
  add_extremes<kMaximum>(table, "max");
  add_extremes<kMinimum>(table, "min");
  add_truth<kMaximum>(table, "any");
  add_truth<kMinimum>(table, "all");
  add_spread<false, false>(table, "var");
  add_spread<true, false>(table, "std");
  add_spread<false, true>(table, "var_mean");
  add_spread<true, true>(table, "std_mean");

  constexpr std::string_view kSkipsNan =
      "aten::{0}(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> "
      "Tensor";
  table.add(for_each_name("nansum", kSkipsNan), nansum);
  table.add(for_each_name("nanmean", kSkipsNan), nanmean);
  table.add(
      "aten::aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor "
      "max)",
      [](const Sym& x, std::optional<int64_t> dim, bool keep) {
        return Arg::tuple(
            {extreme<kMinimum>(x, one_dim(dim), keep), extreme<kMaximum>(x, one_dim(dim), keep)});
      });
  table.add("aten::logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor", logsumexp);
  table.add(
      "aten::linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, "
      "*, "
      "ScalarType? dtype=None) -> Tensor",
      norm_of_order);
  table.add(
      "aten::count_nonzero(Tensor self, int? dim=None) -> Tensor "
      "aten::count_nonzero.dim_IntList(Tensor self, int[] dim) -> Tensor",
      [](const Sym& x, const OptionalDims& dims) {
        return accumulate<kAdd>(x.to(DType::kBool), dims, false, {});
      });
}

}  // namespace fuseline::ops
