// What all element-wise operators share: promotion, broadcasting and the result's strides.

#include "ops/families/checks.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

using Role = Table::Role;

DType common_dtype(const std::vector<Arg>& operands, Promotion promotion, DType default_float) {
  const DType dtype = result_type(operands, default_float);
  const auto is_bool = [](const Arg& operand) {
    return operand.is<bool>() || (operand.is<Sym>() && operand.tensor().dtype() == DType::kBool);
  };
  require(!(promotion & kNoBoolOperand && any_of(operands, is_bool)), "it is not defined for bool");

  const auto holds_floats = [](const Arg& operand) {
    return operand.is<Sym>() ? is_inexact(operand.tensor().dtype()) : operand.is<Real>();
  };
  require(!(promotion & kFloatQuotient) ||
              std::any_of(operands.end() - 2, operands.end(), holds_floats),
          "it does not divide integers");

  const bool refused = (promotion & kOnlyFloat && !is_inexact(dtype)) ||
                       (promotion & kOnlyIntegral && is_floating(dtype)) ||
                       (promotion & kNotBool && dtype == DType::kBool);
  require(!refused, "it is not defined for {}", name_of(dtype));
  return promotion & kFloat && !is_inexact(dtype) ? default_float : dtype;
}

/// Eager first copies each operand of another dtype than `dtype`, and goes by the copy's strides.
Layout result_layout(const std::vector<Arg>& arguments, const std::vector<Role>& roles, DType dtype,
                     Promotion promotion) {
  Shape sizes;
  std::vector<Sym> tensors;
  for (size_t index = 0; index < roles.size(); ++index) {
    if (!arguments[index].is<Sym>()) continue;
    const Sym& tensor = arguments[index].tensor();
    const bool is_copied = roles[index] == Role::kOperand && tensor.dtype() != dtype;
    tensors.push_back(is_copied ? tensor.view(preserved_layout(tensor.layout())) : tensor);
    sizes = broadcast_sizes(sizes, tensor.sizes());
  }
  if (sizes.empty() || promotion & kRowMajor) return Layout::row_major(sizes);
  if (promotion & kReversed) std::ranges::reverse(tensors);
  return elementwise_layout(
      mapped(tensors, [&](const Sym& tensor) { return tensor.expand(sizes).layout(); }));
}

void check_argument(const Arg& argument, Role role, DType dtype, Promotion promotion) {
  if (promotion & kAlpha && role == Role::kCoefficient) {
    require(!argument.is<Real>() || is_inexact(dtype), "alpha cannot be a float for {}",
            name_of(dtype));
    require(!argument.is<bool>() || dtype == DType::kBool, "alpha cannot be a bool for {}",
            name_of(dtype));
  }
  require(role != Role::kCoefficient || !argument.is<Complex>() || is_complex(dtype),
          "a coefficient cannot be complex for {}", name_of(dtype));
  if (promotion & kLimits && role == Role::kCoefficient && is_unsigned(dtype)) {
    require(argument.number().integer() >= 0, "a limit cannot be negative for {}", name_of(dtype));
  }
}

/// A third tensor without dimensions, such as `lerp`'s weight, may have any dtype.
void require_one_dtype(const std::vector<Sym>& tensors) {
  for (size_t index = 1; index < tensors.size(); ++index) {
    require(tensors[index].dtype() == tensors[0].dtype() || (index == 2 && tensors[2].rank() == 0),
            "the tensors must have one dtype");
  }
}

Sym run_pointwise(Invocation& invocation, Promotion promotion, const std::vector<Role>& roles,
                  const Table::Body& body) {
  Tracer& tracer = invocation.tracer;
  std::vector<Arg> operands;
  std::vector<Sym> tensors;
  for (size_t index = 0; index < roles.size(); ++index) {
    const Arg& argument = invocation.arguments[index];
    if (argument.is<Sym>()) tensors.push_back(argument.tensor());
    if (roles[index] == Role::kOperand && !argument.is<None>()) operands.push_back(argument);
  }
  const DType dtype = common_dtype(operands, promotion, tracer.default_float);
  if (promotion & kExponent && !is_inexact(dtype)) {
    require(!decide_less(operands[1].integer(), 0),
            "integers cannot be raised to negative integer powers");
  }
  if (promotion & kOneType) require_one_dtype(tensors);
  invocation.promoted = dtype;
  const DType wide = computation_dtype(dtype);
  const std::vector<Arg> given = invocation.arguments;
  Layout layout = result_layout(given, roles, dtype, promotion);

  for (size_t index = 0; index < roles.size(); ++index) {
    Arg& argument = invocation.arguments[index];
    if (roles[index] == Role::kOther || argument.is<None>()) continue;
    check_argument(argument, roles[index], dtype, promotion);
    if (roles[index] == Role::kCondition) {
      const Sym condition = argument.as_tensor(tracer);
      require(condition.dtype() <= DType::kUInt8, "the condition must be a bool tensor");
      argument = condition.to(DType::kBool);
    } else if (roles[index] == Role::kCoefficient) {
      const Sym number = checked_cast(tracer, argument, wide);
      argument = promotion & (kLimits | kAlpha) ? fitting(number, dtype) : number;
    } else if (promotion & kChecked && !(promotion & kHalfOverflows && is_half(dtype))) {
      argument = checked_cast(tracer, argument, dtype).to(wide);
    } else {
      const Sym operand = argument.as_tensor(tracer);
      const bool stays_wide =
          promotion & kWideScalar && index == 1 && operand.layout().numel() == 1;
      argument = (stays_wide ? operand : operand.to(dtype)).to(wide);
    }
  }

  Sym result = body(invocation).tensor();
  const DType result_dtype = result.dtype() == wide ? dtype : result.dtype();
  // The body has made floats of integers, as a division without a rounding mode does.
  if (is_floating(result_dtype) && !is_inexact(dtype))
    layout = result_layout(given, roles, result_dtype, promotion);
  const bool is_new =
      !any_of(tensors, [&](const Sym& input) { return input.shares_storage(result); });
  if (is_new && !result.literal() && !result.is_conjugate() && result.dtype() == result_dtype &&
      result.layout() == layout) {
    return result;
  }
  return result.copy(result_dtype, layout);
}

/// Whether `dtype` holds a symbolic int in all calls of the plan.
bool always_fits(const IntExpr& value, DType dtype) {
  if (dtype != DType::kFloat16 && (!is_integer(dtype) || dtype == DType::kInt64)) return true;
  constexpr int64_t kLargestHalf = 65504;
  const int64_t highest = is_integer(dtype) ? Scalar::highest(dtype).integer() : kLargestHalf;
  return !decide_less(highest, value) && !decide_less(value, -highest);
}

}  // namespace

Sym checked_cast(Tracer& tracer, const Arg& value, DType dtype) {
  if (value.is<IntExpr>() && !value.is_constant() && !always_fits(value.integer(), dtype))
    return checked_cast(tracer, value.number(), dtype);
  // A float input must have a known value before it may become an integer.
  if (value.is<Real>() && is_integer(dtype))
    return fitting(tracer.literal(value.number()), dtype).to(dtype);
  const Sym tensor = value.as_tensor(tracer);
  const bool needs_check = value.is<Real>() || value.is_constant();
  return (needs_check ? fitting(tensor, dtype) : tensor).to(dtype);
}

void Table::insert_pointwise(std::string_view schemas, Promotion promotion,
                             const std::vector<Role>& roles, const Body& body) {
  for (Schema& schema : parse_schemas(schemas)) {
    const auto run = [=](Invocation& invocation) {
      return Arg(run_pointwise(invocation, promotion, roles, body));
    };
    const Operator op{std::move(schema), kElementwise, run, family_};
    operators_[op.schema.name].push_back(op);
    insert_in_place(op);
  }
}

}  // namespace fuseline::ops
