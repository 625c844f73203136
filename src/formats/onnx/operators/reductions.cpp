// Reductions, running sums, and the softmax.

#include "formats/onnx/operators/reductions.h"

#include "formats/onnx/size_tensors.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

/// Reduces along `axes`, or along all if there are none, and keeps them with size 1.
using Reduce = std::function<Term(const Term& x, const Terms& axes)>;

Term sum_along(const Term& x, const Terms& axes) {
  return aten("sum", x, axes, true).knowing(x.facts.without_sizes());
}

Term product_along(Term x, const Terms& axes) {
  for (const Term& axis : axes.empty() ? Term(count_from(0, x.rank())).items : axes)
    x = aten("prod", x, axis, true).knowing(x.facts.without_sizes());
  return x;
}

/// ATen refuses to reduce nothing, where ONNX gives the farthest value of the dtype.
Term extreme_along(std::string_view name, const Term& x, const Terms& axes) {
  const DType dtype = x.dtype();
  const Scalar farthest = name == "amax" ? Scalar::lowest(dtype) : Scalar::highest(dtype);
  const Term count = x.facts.fixed_sizes() ? product(sizes_of(x)) : aten("numel", x);
  const auto of_nothing = [&] {
    return aten("full_like", cast(sum_along(x, axes), dtype),
                number_in(Tensor::from(dtype, {}, {farthest})));
  };
  return choose(aten("eq", count, 0), of_nothing, [&] { return aten(name, x, axes, true); });
}

Term as_floats(const Term& x) { return is_floating(x.dtype()) ? x : cast(x, DType::kFloat64); }

Term reduce_as_given(Operation& op, const Reduce& reduce) {
  const Term x = op.input(0);
  const Terms axes = op.integers_or_input("axes", 1).value_or(Terms());
  const bool keeps_axes = op.flag("keepdims", true);
  if (op.flag("noop_with_empty_axes") && axes.empty())
    return select(cast(reduce(aten("unsqueeze", x, -1), {-1}), x.dtype()), -1, 0);

  const Term kept = cast(reduce(x, axes), x.dtype()).knowing(x.facts.without_sizes());
  if (keeps_axes) return kept;
  if (axes.empty()) return reshape(kept, {});
  const Term result = aten("squeeze", kept, axes).knowing({x.dtype()});
  return x.facts.sizes ? result.knowing(x.dtype(), x.rank() - std::ssize(axes)) : result;
}

Term position_of_extreme(Operation& op, std::string_view name) {
  const Term x = op.input(0);
  const int64_t axis = op.integer("axis", 0);
  const bool keeps_axis = op.flag("keepdims", true);
  if (!op.flag("select_last_index")) return aten(name, x, axis, keeps_axis);
  return size(x, axis) - 1 - aten(name, aten("flip", x, Dims{axis}), axis, keeps_axis);
}

Term running(Operation& op, std::string_view name, int start) {
  Term x = op.input(0);
  const Facts facts = x.facts;
  const Term axis = integer_in(op.input(1));
  const bool is_reversed = op.flag("reverse");
  if (is_reversed) x = aten("flip", x, Terms{axis});
  if (op.flag("exclusive")) {
    const Term first = aten("full_like", slice(x, axis, 0, 1), start);
    x = aten("cat", Terms{first, slice(x, axis, 0, -1)}, axis);
  }
  x = aten(name, x, axis, op.input(0).dtype());
  return (is_reversed ? aten("flip", x, Terms{axis}) : x).knowing(facts);
}

/// Before operator set 13, all dimensions from the axis on count as one.
Term along_rows(Operation& op, const std::function<Term(const Term&, int64_t)>& apply) {
  const Term x = op.input(0);
  const bool joins = op.version() < 13;
  const int64_t axis = op.integer("axis", joins ? 1 : -1);
  if (!joins || axis == -1 || x.wrap(axis) == x.rank() - 1) return apply(x, axis);
  const int64_t first = x.wrap(axis);
  const Term rows = reshape(x, {product(sizes_of(x, 0, first)), product(sizes_of(x, first))});
  return reshape(apply(rows, 1), sizes_of(x));
}

Term hardmax(const Term& x, int64_t axis) {
  const Term places = along(arange(0, size(x, axis)), x, axis);
  return cast(aten("eq", places, aten("argmax", x, axis, true)), x.dtype());
}

}  // namespace

// The largest element adds exactly 1 to the sum, which would round the small terms away.
Term log_softmax(const Term& x, int64_t axis) {
  const Term shifted = x - extreme_along("amax", x, {axis});
  const Term is_largest = aten("eq", shifted, 0);
  const Term others = sum_along(aten("where", is_largest, 0, aten("exp", shifted)), {axis});
  const Term ties = sum_along(cast(is_largest, x.dtype()), {axis}) - 1;
  return shifted - aten("log1p", others + ties);
}

void add_reductions(Translations& table) {
  const auto add = [&](std::string_view name, const Reduce& reduce) {
    table.add(
        name, [=](Operation& op) { return reduce_as_given(op, reduce); }, Translations::kWidens);
  };
  using X = const Term&;
  using Axes = const Terms&;
  add("ReduceSum", sum_along);
  add("ReduceMax", [](X x, Axes axes) { return extreme_along("amax", x, axes); });
  add("ReduceMin", [](X x, Axes axes) { return extreme_along("amin", x, axes); });
  add("ReduceMean", [](X x, Axes axes) { return aten("mean", as_floats(x), axes, true); });
  add("ReduceL1", [](X x, Axes axes) { return sum_along(aten("abs", x), axes); });
  add("ReduceSumSquare", [](X x, Axes axes) { return sum_along(x * x, axes); });
  add("ReduceL2", [](X x, Axes axes) { return aten("sqrt", as_floats(sum_along(x * x, axes))); });
  add("ReduceLogSum", [](X x, Axes axes) { return aten("log", as_floats(sum_along(x, axes))); });
  add("ReduceLogSumExp", [](X x, Axes axes) {
    const Term all = axes.empty() ? Term(count_from(0, x.rank())) : axes;
    return aten("logsumexp", as_floats(x), all, true);
  });
  add("ReduceProd", [](X x, Axes axes) {
    if (x.kind != Term::Kind::kSizes || x.rank() != 1) return product_along(x, axes);
    return tensor_of_sizes(x.dtype(), {1}, {product(x.items)});
  });

  table.add("ArgMax", [](Operation& op) { return position_of_extreme(op, "argmax"); });
  table.add("ArgMin", [](Operation& op) { return position_of_extreme(op, "argmin"); });
  table.add("CumSum", [](Operation& op) { return running(op, "cumsum", 0); });
  table.add("CumProd", [](Operation& op) { return running(op, "cumprod", 1); });
  table.add("LogCumSumExp",
            [](Operation& op) { return aten("logcumsumexp", op.input(0), op.integer("axis", 0)); });

  table.add("Softmax", [](Operation& op) {
    return along_rows(op, [](X x, int64_t axis) { return aten("softmax", x, axis); });
  });
  table.add(
      "LogSoftmax", [](Operation& op) { return along_rows(op, log_softmax); },
      Translations::kWidens);
  table.add("Hardmax", [](Operation& op) { return along_rows(op, hardmax); });
}

}  // namespace fuseline::onnx
