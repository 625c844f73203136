#include "ops/real.h"

#include <bit>
#include <cmath>

#include "fuseline/support/ranges.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

using enum ScalarOp;
using Ratio = Real::Ratio;

/// Parts of a ratio stay below this, so that a float holds them and their products fit in an int.
constexpr int64_t kLimit = int64_t{1} << 30;

bool is_small(const IntExpr& value) {
  return decide_less(value, kLimit) && decide_less(-kLimit, value);
}

/// The ratio that `number` is, without any rounding.
std::optional<Ratio> exact_ratio(const Arg& number) {
  std::optional<Ratio> ratio;
  if (!number.is<Real>()) {
    ratio = {number.integer(), 1};
  } else if (number.real().traced) {
    ratio = number.real().ratio;
  } else {
    for (int64_t scale = 1; scale < kLimit && !ratio; scale *= 2) {
      const double scaled = number.real().value * static_cast<double>(scale);
      if (std::abs(scaled) < kLimit && scaled == std::trunc(scaled))
        ratio = {static_cast<int64_t>(scaled), scale};
    }
  }
  const bool is_exact =
      ratio && ratio->denominator.is_constant() &&
      std::has_single_bit(static_cast<uint64_t>(ratio->denominator.constant_term())) &&
      is_small(ratio->denominator) && is_small(ratio->numerator);
  return is_exact ? ratio : std::nullopt;
}

std::optional<Ratio> combined(ScalarOp op, const std::vector<Arg>& numbers) {
  if (op != kAdd && op != kSub && op != kMul && op != kDiv) return std::nullopt;
  const std::optional<Ratio> a = exact_ratio(numbers[0]);
  const std::optional<Ratio> b = exact_ratio(numbers[1]);
  if (!a || !b) return std::nullopt;
  const IntExpr left = a->numerator * b->denominator;
  const IntExpr right = b->numerator * a->denominator;
  const IntExpr denominator = a->denominator * b->denominator;
  if (op == kMul) return Ratio{a->numerator * b->numerator, denominator};
  if (op != kDiv) return Ratio{op == kAdd ? left + right : left - right, denominator};
  return decide_less(0, right) ? std::optional(Ratio{left, right}) : std::nullopt;
}

double computed(ScalarOp op, double a, double b) {
  switch (op) {
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return a / b;
    case kPow: return std::pow(a, b);
    case kLarger: return a > b ? a : b;
    case kSmaller: return a < b ? a : b;
    case kAbs: return std::abs(a);
    case kExp: return std::exp(a);
    case kLog: return std::log(a);
    default: return std::sqrt(a);
  }
}

IntExpr rounded_ratio(const Ratio& ratio, Rounding rounding) {
  const auto& [top, bottom] = ratio;
  if (rounding == Rounding::kNearest) {
    // A half goes to the even neighbour.
    const IntExpr raised = top * 2 + bottom;
    const bool is_odd_tie = decide_equal(floor_mod(raised, bottom * 4), bottom * 2);
    return floor_div(raised, bottom * 2) - (is_odd_tie ? 1 : 0);
  }
  const bool is_up =
      rounding == Rounding::kUp || (rounding == Rounding::kTowardZero && decide_less(top, 0));
  return is_up ? ceil_div(top, bottom) : floor_div(top, bottom);
}

}  // namespace

bool depends_on_data(const Arg& number) {
  if (number.is<IntExpr>()) return depends_on_run(number.integer());
  return number.is<Real>() ? number.real().from_data : number.is<Element>();
}

Real to_real(Tracer& tracer, const Arg& number) {
  if (number.is<Real>()) return number.real();
  if (number.is_constant()) return {number.number().real()};
  if (depends_on_data(number))
    return {.traced = number.as_tensor(tracer).to(DType::kFloat64), .from_data = true};
  const IntExpr size = number.integer();
  return {.value = static_cast<double>(hinted_value(size)),
          .traced = tracer.size(size).to(DType::kFloat64),
          .sizes = {size},
          .ratio = Ratio{size, 1}};
}

Real real_arithmetic(Tracer& tracer, ScalarOp op, const std::vector<Arg>& numbers) {
  const auto reals = mapped(numbers, [&](const Arg& number) { return to_real(tracer, number); });
  Real result{computed(op, reals.front().value, reals.back().value)};
  if (!any_of(reals, [](const Real& real) { return real.traced.has_value(); })) return result;

  result.traced = fuseline::apply(
      op, mapped(reals, [&](const Real& real) { return Arg(real).as_tensor(tracer); }));
  for (const Real& real : reals) {
    result.inputs |= real.inputs;
    result.from_data |= real.from_data;
    for (const IntExpr& size : real.sizes) {
      if (!contains(result.sizes, size)) result.sizes.push_back(size);
    }
  }
  if (result.inputs == 0 && !result.from_data) result.ratio = combined(op, numbers);
  return result;
}

IntExpr rounded(const Arg& real, Rounding rounding) {
  // The rounding of a quotient of small ints never reaches the next whole number, or half.
  if (const std::optional<Ratio>& ratio = real.real().ratio; ratio && is_small(ratio->numerator))
    return rounded_ratio(*ratio, rounding);
  double value = real.number().real();
  // TorchScript's `int` does not check the range, but its `floor` and `ceil` do.
  const bool fits = rounding == Rounding::kTowardZero || (value >= -0x1p63 && value < 0x1p63);
  require<ExecutionError>(std::isfinite(value) && fits, "{} cannot become an int",
                          Scalar(value).str());
  if (rounding == Rounding::kDown) value = std::floor(value);
  if (rounding == Rounding::kUp) value = std::ceil(value);
  if (rounding == Rounding::kNearest) value = std::nearbyint(value);
  return Scalar(value).integer();
}

std::optional<IntExpr> exact_order(const Arg& a, const Arg& b) {
  if (a.is_constant() && b.is_constant()) return std::nullopt;
  const std::optional<Ratio> difference = combined(kSub, {a, b});
  return difference ? std::optional(difference->numerator) : std::nullopt;
}

}  // namespace fuseline
