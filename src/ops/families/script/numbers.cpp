// TorchScript's operators on ints, floats and bools.

#include <cmath>

#include "ir/arguments.h"
#include "ops/compose.h"
#include "ops/families/script/numbers.h"
#include "ops/real.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

bool are_integers(const Arg& a, const Arg& b) { return !a.is<Real>() && !b.is<Real>(); }

template <ScalarOp op>
Arg on_reals(Tracer& tracer, const Arg& a, const Arg& b) {
  return real_arithmetic(tracer, op, {a, b});
}

template <ScalarOp op, class Compute>
Arg arithmetic(Tracer& tracer, const Arg& a, const Arg& b) {
  if (are_integers(a, b)) return Compute()(a.integer(), b.integer());
  return on_reals<op>(tracer, a, b);
}

/// -1 or 1, by which both operands of a division are multiplied to make the divisor positive.
int64_t sign_of_divisor(const IntExpr& divisor) {
  if (divisor.is_constant() || decide_less(0, divisor)) return 1;
  require<ExecutionError>(decide_less(divisor, 0), "integer division by zero");
  return -1;
}

Arg floor_divide_numbers(const Arg& a, const Arg& b) {
  if (!are_integers(a, b)) return std::floor(a.number().real() / b.number().real());
  const int64_t sign = sign_of_divisor(b.integer());
  return floor_div(a.integer() * sign, b.integer() * sign);
}

Arg remainder_of_numbers(const Arg& a, const Arg& b) {
  if (are_integers(a, b)) {
    const int64_t sign = sign_of_divisor(b.integer());
    return floor_mod(a.integer() * sign, b.integer() * sign) * sign;
  }
  const double modulus = b.number().real();
  return std::fmod(modulus + std::fmod(a.number().real(), modulus), modulus);
}

/// The result of `min` or `max`, which is a float if the `other` is one.
Arg chosen(const Arg& number, const Arg& other) {
  if (number.is<Real>()) return number;
  return other.is<Real>() ? Arg(number.number().real()) : Arg(number.integer());
}

bool is_at_most(const Arg& a, const Arg& b) {
  if (are_integers(a, b) || exact_order(a, b)) return !is_less(b, a);
  return a.number().real() <= b.number().real();
}

/// A comparison is decided now if it can be, and else computed when the plan runs.
template <ScalarOp op, bool (*decide)(const Arg&, const Arg&), bool is_swapped = false>
Arg compare(Tracer& tracer, const Arg& first, const Arg& second) {
  const Arg& a = is_swapped ? second : first;
  const Arg& b = is_swapped ? first : second;
  if (!depends_on_data(a) && !depends_on_data(b)) return decide(a, b);
  try {
    if (are_integers(a, b)) return decide(a, b);
  } catch (const Undecided&) {  // NOLINT(bugprone-empty-catch)
  }
  const DType dtype = are_integers(a, b) ? DType::kInt64 : DType::kFloat64;
  return Element{binary(op, a.as_tensor(tracer).to(dtype), b.as_tensor(tracer).to(dtype))};
}

bool differs(const Arg& a, const Arg& b) { return !is_equal(a, b); }

template <ScalarOp op, class Compute>
Arg logical_of_numbers(Tracer& tracer, const Arg& a, const Arg& b) {
  if (a.is<Element>() || b.is<Element>())
    return Element{binary(op, a.as_tensor(tracer), b.as_tensor(tracer))};
  return Compute()(a.number().integer(), b.number().integer()) != 0;
}

template <bool greatest>
Arg extreme_number(Tracer& tracer, const Arg& a, const Arg& b) {
  if (!are_integers(a, b) && (depends_on_data(a) || depends_on_data(b)))
    return real_arithmetic(tracer, greatest ? kLarger : kSmaller, {a, b});
  if (a.is<IntExpr>() && b.is<IntExpr>() && !(a.is_constant() && b.is_constant()))
    return greatest ? max(a.integer(), b.integer()) : min(a.integer(), b.integer());
  return (greatest ? is_less(b, a) : is_less(a, b)) ? chosen(a, b) : chosen(b, a);
}

template <bool greatest>
Arg extreme_item(Tracer& tracer, const Arg& list) {
  require<ExecutionError>(!list.items().empty(), "the list is empty");
  Arg result = list.items().front();
  for (const Arg& item : list.items()) result = extreme_number<greatest>(tracer, item, result);
  return result;
}

/// The number in a tensor of one element; or `x` itself, if it is a number.
Arg number_in(const Arg& x) {
  if (!x.is<Sym>()) return x;
  const Sym& tensor = x.tensor();
  require(decide_equal(tensor.layout().numel(), 1), "it needs a tensor of one element");
  if (tensor.literal()) return *tensor.literal();
  if (tensor.tracer().has_data()) return tensor.tracer().read(tensor);
  const auto copy = [&](DType dtype) { return tensor.reshape({}).copy(dtype, {}); };
  if (is_floating(tensor.dtype())) return Real{.traced = copy(DType::kFloat64), .from_data = true};
  if (tensor.dtype() == DType::kBool) return Element{copy(DType::kBool)};
  return tensor.tracer().read_integer(copy(DType::kInt64));
}

template <Rounding rounding>
Arg to_int(Tracer& tracer, const Arg& x) {
  const Arg number = number_in(x);
  if (number.is<Element>()) return tracer.read_integer(number.element().to(DType::kInt64));
  return number.is<Real>() ? rounded(number, rounding) : number.integer();
}

Arg to_bool(Tracer& tracer, const Arg& x) {
  const Arg number = number_in(x);
  if (number.kind() == Type::Kind::kBool) return number;
  return compare<kNotEqual, differs>(tracer, number, int64_t{0});
}

Real round_to_even(Tracer& tracer, const Arg& x) {
  const Real real = to_real(tracer, x);
  if (real.ratio) return to_real(tracer, rounded(real, Rounding::kNearest));
  return {std::nearbyint(x.number().real())};
}

std::string of_numbers(std::string_view name, std::string_view result) {
  return fmt::format("{}(Scalar a, Scalar b) -> {} ", name, result);
}

std::string equality(std::string_view name) {
  return for_each_name(name,
                       "aten::{0}(Scalar a, Scalar b) -> bool aten::{0}.str(str a, str b) -> bool "
                       "aten::{0}.device(Device a, Device b) -> bool "
                       "aten::{0}.list(t[] a, t[] b) -> bool");
}

std::string conversion(std::string_view name, std::string_view result) {
  return fmt::format("aten::{0}.Tensor(Tensor a) -> {1} aten::{0}.Scalar(Scalar a) -> {1} ", name,
                     result);
}

/// TorchScript passes a tensor for a number only if it has no dimensions.
const Arg& as_implicit_number(const Arg& x) {
  require(x.tensor().rank() == 0, "a tensor with dimensions cannot stand for a number");
  return x;
}

void add_implicit_conversions(Table& table) {
  table.add(
      "aten::ScalarImplicit(Tensor a) -> Scalar",
      [](const Arg& x) { return number_in(as_implicit_number(x)); }, kReadsData);
  table.add(
      "aten::FloatImplicit(Tensor a) -> float",
      [](Tracer& tracer, const Arg& x) {
        return to_real(tracer, number_in(as_implicit_number(x)));
      },
      kReadsData);
  table.add(
      "aten::IntImplicit(Tensor a) -> int",
      [](Tracer& tracer, const Arg& x) {
        require(is_integer(x.tensor().dtype()), "only a tensor of integers can stand for an int");
        return call_aten(tracer, "Int", {as_implicit_number(x)});
      },
      kReadsData);
}

void add_conversions(Table& table) {
  add_implicit_conversions(table);
  table.add(
      "aten::item(Tensor self) -> Scalar "
      "aten::_local_scalar_dense(Tensor self) -> Scalar",
      number_in, kReadsData);
  table.add(conversion("Int", "int"), to_int<Rounding::kTowardZero>, kReadsData);
  table.add("aten::floor.float(Scalar a) -> int", to_int<Rounding::kDown>);
  table.add("aten::ceil.float(Scalar a) -> int", to_int<Rounding::kUp>);
  table.add("aten::round.float(Scalar a) -> float", round_to_even);
  table.add(
      conversion("Float", "float"),
      [](Tracer& tracer, const Arg& x) { return to_real(tracer, number_in(x)); }, kReadsData);
  table.add(conversion("Bool", "bool") + "aten::is_nonzero(Tensor self) -> bool", to_bool,
            kReadsData);
  table.add("prim::NumToTensor.Scalar(Scalar a) -> Tensor", [](const Sym& x) {
    // The tracer wraps each size in a tensor, and must be able to unwrap it again.
    return x.literal() ? x : x.copy(x.dtype(), {});
  });
}

Arg assert_true(Tracer& tracer, const Arg& condition, const std::string& message) {
  const Arg holds = to_bool(tracer, condition);
  if (holds.is<Element>()) {
    tracer.check(holds.element(), message);
  } else if (holds.integer() == 0) {
    fail("{}", message);
  }
  return {};
}

void add_assertions(Table& table) {
  table.add("aten::_assert_scalar(Scalar self, str assert_msg) -> ()", assert_true, kHasEffect);
  // Export follows each of these with assertions that say the same.
  table.add(for_each_name("sym_constrain_range sym_constrain_range_for_size",
                          "aten::{0}(Scalar size, *, int? min=None, int? max=None) -> ()"),
            [] { return Arg(); });
  table.add("aten::_assert_async.msg(Tensor self, str assert_msg) -> ()", assert_true,
            kHasEffect | kReadsData);
  // The arguments of a call are held against it before any node runs.
  table.add(fmt::format("{}(int? value=None) -> ()", kSizeRange), [] { return Arg(); }, kHasEffect);
}

}  // namespace

bool is_equal(const Arg& a, const Arg& b) {
  require<Undecided>(!a.is<Unknown>() && !b.is<Unknown>() && !a.is<Sym>() && !b.is<Sym>(),
                     "tensors within containers cannot be compared");
  if (a.is<None>() || b.is<None>()) return a.is<None>() && b.is<None>();
  if (a.is<std::string>() || a.is<Device>()) return a.text() == b.text();
  if (a.is_sequence()) return std::ranges::equal(a.items(), b.items(), is_equal);
  if (are_integers(a, b)) return decide_equal(a.integer(), b.integer());
  if (const std::optional<IntExpr> order = exact_order(a, b)) return decide_equal(*order, 0);
  return a.number().real() == b.number().real();
}

bool is_less(const Arg& a, const Arg& b) {
  if (a.is<std::string>()) return a.text() < b.text();
  if (a.is_sequence()) return std::ranges::lexicographical_compare(a.items(), b.items(), is_less);
  if (are_integers(a, b)) return decide_less(a.integer(), b.integer());
  if (const std::optional<IntExpr> order = exact_order(a, b)) return decide_less(*order, 0);
  return a.number().real() < b.number().real();
}

void add_numbers(Table& table) {
  table.add(of_numbers("aten::add", "Scalar"), arithmetic<kAdd, std::plus<>>);
  table.add(of_numbers("aten::sub", "Scalar"), arithmetic<kSub, std::minus<>>);
  table.add(of_numbers("aten::mul", "Scalar"), arithmetic<kMul, std::multiplies<>>);
  table.add(of_numbers("aten::div", "float"), on_reals<kDiv>);
  table.add(of_numbers("aten::floordiv", "Scalar"), floor_divide_numbers);
  table.add(of_numbers("aten::remainder", "Scalar"), remainder_of_numbers);
  table.add(of_numbers("aten::pow", "float"), on_reals<kPow>);
  table.add("aten::sqrt.Scalar(Scalar a) -> Scalar",
            [](Tracer& tracer, const Arg& x) { return real_arithmetic(tracer, kSqrt, {x}); });
  table.add("aten::neg.Scalar(Scalar a) -> Scalar", [](Tracer& tracer, const Arg& x) {
    return arithmetic<kMul, std::multiplies<>>(tracer, x, int64_t{-1});
  });
  table.add(of_numbers("prim::min", "Scalar"), extreme_number<false>);
  table.add(of_numbers("prim::max", "Scalar"), extreme_number<true>);

  table.add("prim::min.self(Scalar[] self) -> Scalar", extreme_item<false>);
  table.add("prim::max.self(Scalar[] self) -> Scalar", extreme_item<true>);
  table.add("prim::abs.Scalar(Scalar a) -> Scalar", [](Tracer& tracer, const Arg& x) -> Arg {
    if (x.is<Real>()) return real_arithmetic(tracer, kAbs, {x});
    return max(x.integer(), -x.integer());
  });
  table.add("aten::exp.Scalar(Scalar a) -> float",
            [](Tracer& tracer, const Arg& x) { return real_arithmetic(tracer, kExp, {x}); });
  table.add("aten::log.Scalar(Scalar a) -> float",
            [](Tracer& tracer, const Arg& x) { return real_arithmetic(tracer, kLog, {x}); });

  const auto order = [](std::string_view name) {
    return for_each_name(
        name, "aten::{0}(Scalar a, Scalar b) -> bool aten::{0}.str(str a, str b) -> bool");
  };
  table.add(equality("eq"), compare<kEqual, is_equal>);
  table.add(equality("ne"), compare<kNotEqual, differs>);
  table.add(order("lt"), compare<kLess, is_less>);
  table.add(order("gt"), compare<kLess, is_less, true>);
  table.add(order("le"), compare<kLessEqual, is_at_most>);
  table.add(order("ge"), compare<kLessEqual, is_at_most, true>);
  table.add("aten::__not__(bool self) -> bool", [](Tracer& tracer, const Arg& x) {
    return logical_of_numbers<kXor, std::bit_xor<>>(tracer, x, true);
  });
  table.add("aten::__and__.bool(bool a, bool b) -> bool", logical_of_numbers<kAnd, std::bit_and<>>);
  table.add("aten::__or__.bool(bool a, bool b) -> bool", logical_of_numbers<kOr, std::bit_or<>>);
  table.add("aten::__xor__.bool(bool a, bool b) -> bool", logical_of_numbers<kXor, std::bit_xor<>>);

  table.add("aten::__range_length(int lo, int hi, int step) -> int",
            [](const IntExpr& low, const IntExpr& high, int64_t step) {
              require<ExecutionError>(step != 0, "range() arg 3 must not be zero");
              return max(-floor_div(low - high, step), 0);
            });
  table.add("aten::__derive_index(int index, int start, int step) -> int",
            [](const IntExpr& index, const IntExpr& start, const IntExpr& step) {
              return start + index * step;
            });
  add_conversions(table);
  add_assertions(table);
}

}  // namespace fuseline::ops
