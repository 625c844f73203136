// Comparisons, logic, and the operators that choose between values.

#include <cmath>

#include "ops/families/checks.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

std::string of_two_tensors(std::string_view names) {
  return for_each_name(names, "aten::{0}(Tensor self, Tensor other) -> Tensor");
}

template <ScalarOp op>
Sym logical(const Sym& a, const Sym& b) {
  return apply(op, {a.to(DType::kBool), b.to(DType::kBool)});
}

Sym is_infinite(const Sym& x) {
  if (is_complex(x.dtype())) return is_infinite(real_part(x)) | is_infinite(imag_part(x));
  return is_floating(x.dtype()) ? equal(abs(x), INFINITY) : x.tracer().literal(false);
}

/// A bound that is known not to be NaN needs only one instruction.
Sym bounded(ScalarOp quick, ScalarOp careful, const Sym& x, const Sym& bound) {
  require_kernel(x.dtype() != DType::kBool || !bound.literal(), x.dtype());
  const bool is_number = bound.literal() && !std::isnan(bound.literal()->real());
  return apply(is_number ? quick : careful, {bound, x});
}

Sym at_least(const Sym& x, const Sym& low) { return bounded(kLarger, kMaximum, x, low); }
Sym at_most(const Sym& x, const Sym& high) { return bounded(kSmaller, kMinimum, x, high); }

Sym clamp_between(const Sym& x, const std::optional<Sym>& low, const std::optional<Sym>& high) {
  require(low || high, "it needs at least one of min and max");
  require_kernel(x.dtype() != DType::kBool || !low || !high, x.dtype());
  const Sym raised = low ? at_least(x, *low) : x;
  return high ? at_most(raised, *high) : raised;
}

Sym masked_fill(const Sym& x, const Sym& mask, const Arg& value) {
  require(mask.dtype() == DType::kBool, "the mask must be a bool tensor");
  return where(mask, fill_value(x, value), x).contiguous();
}

Sym nan_to_num(const Sym& x, const Arg& nan, const Arg& high, const Arg& low) {
  if (!is_floating(x.dtype())) return x.copy(x.dtype(), preserved_layout(x.layout()));
  const double largest = largest_finite(x.dtype());
  const auto given_or = [&](const Arg& value, double otherwise) {
    return value.is<None>() ? x.like(otherwise) : value.as_tensor(x.tracer()).to(x.dtype());
  };
  const Sym wide = x.widened();
  const Sym infinite = where(wide > 0, given_or(high, largest), given_or(low, -largest));
  return where(isnan(wide), given_or(nan, 0), where(is_infinite(wide), infinite, x));
}

}  // namespace

void add_comparisons(Table& table) {
  table.pointwise(with_tensor_or_scalar("eq"), kAnyType, binary_body<kEqual>);
  table.pointwise(with_tensor_or_scalar("ne not_equal"), kAnyType, binary_body<kNotEqual>);
  table.pointwise(with_tensor_or_scalar("lt less"), kAnyType, binary_body<kLess>);
  table.pointwise(with_tensor_or_scalar("le less_equal"), kAnyType, binary_body<kLessEqual>);
  table.pointwise(with_tensor_or_scalar("gt greater"), kAnyType,
                  [](const Sym& a, const Sym& b) { return a > b; });
  table.pointwise(with_tensor_or_scalar("ge greater_equal"), kAnyType,
                  [](const Sym& a, const Sym& b) { return a >= b; });

  table.pointwise(of_two_tensors("logical_and"), kAnyType, logical<kAnd>);
  table.pointwise(of_two_tensors("logical_or"), kAnyType, logical<kOr>);
  table.pointwise(of_two_tensors("logical_xor"), kAnyType, logical<kXor>);
  table.pointwise(unary("logical_not"), kAnyType, [](const Sym& x) { return !x; });

  table.pointwise(unary("isnan"), kAnyType, isnan);
  table.pointwise(unary("isinf"), kAnyType, is_infinite);
  table.pointwise(unary("isposinf"), kAnyType,
                  [](const Sym& x) { return is_infinite(x) & (x > 0); });
  table.pointwise(unary("isneginf"), kAnyType,
                  [](const Sym& x) { return is_infinite(x) & (x < 0); });
  table.pointwise(unary("isfinite"), kAnyType,
                  [](const Sym& x) { return !(isnan(x) | is_infinite(x)); });
  table.pointwise(unary("signbit"), kAnyType,
                  [](const Sym& x) { return (is_floating(x.dtype()) ? copysign(1, x) : x) < 0; });

  table.pointwise(of_two_tensors("maximum max.other"), kAnyType, binary_body<kMaximum>);
  table.pointwise(of_two_tensors("minimum min.other"), kAnyType, binary_body<kMinimum>);
  table.pointwise(of_two_tensors("fmax"), kAnyType,
                  [](const Sym& a, const Sym& b) { return where(isnan(b), a, larger(a, b)); });
  table.pointwise(of_two_tensors("fmin"), kAnyType,
                  [](const Sym& a, const Sym& b) { return where(isnan(b), a, smaller(a, b)); });
  table.pointwise(
      for_each_name("clamp clip",
                    "aten::{0}(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor "
                    "aten::{0}.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor"),
      kChecked, clamp_between);
  table.pointwise(
      "aten::clamp_min(Tensor self, Scalar min) -> Tensor "
      "aten::clamp_min.Tensor(Tensor self, Tensor min) -> Tensor",
      kChecked, at_least);
  table.pointwise(
      "aten::clamp_max(Tensor self, Scalar max) -> Tensor "
      "aten::clamp_max.Tensor(Tensor self, Tensor max) -> Tensor",
      kChecked, at_most);

  table.pointwise(
      "aten::where.self(Tensor condition, Tensor self, Tensor other) -> Tensor "
      "aten::where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor "
      "aten::where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor "
      "aten::where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor",
      kChecked | kHalfOverflows, [](const Condition& condition, const Sym& a, const Sym& b) {
        return where(condition, a, b);
      });
  table.add(
      "aten::masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor "
      "aten::masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor",
      masked_fill);
  table.add_in_place("aten::masked_fill");
  table.add(
      "aten::nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) "
      "-> Tensor",
      nan_to_num, kElementwise);
}

}  // namespace fuseline::ops
