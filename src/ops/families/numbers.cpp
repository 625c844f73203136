// TorchScript's operators on ints, floats and bools, and those that ask a tensor for one.

#include <cmath>

#include "ir/arguments.h"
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

Arg floor_divide(const Arg& a, const Arg& b) {
  if (!are_integers(a, b)) return std::floor(a.number().real() / b.number().real());
  const int64_t sign = sign_of_divisor(b.integer());
  return floor_div(a.integer() * sign, b.integer() * sign);
}

Arg remainder(const Arg& a, const Arg& b) {
  if (are_integers(a, b)) {
    const int64_t sign = sign_of_divisor(b.integer());
    return floor_mod(a.integer() * sign, b.integer() * sign) * sign;
  }
  const double modulus = b.number().real();
  return std::fmod(modulus + std::fmod(a.number().real(), modulus), modulus);
}

bool is_less(const Arg& a, const Arg& b) {
  if (are_integers(a, b)) return decide_less(a.integer(), b.integer());
  if (const std::optional<IntExpr> order = exact_order(a, b)) return decide_less(*order, 0);
  return a.number().real() < b.number().real();
}

bool is_equal(const Arg& a, const Arg& b) {
  if (a.is<std::string>() || a.is<Device>()) return a.text() == b.text();
  if (a.is_sequence()) {
    return std::equal(a.items().begin(), a.items().end(), b.items().begin(), b.items().end(),
                      is_equal);
  }
  if (are_integers(a, b)) return decide_equal(a.integer(), b.integer());
  if (const std::optional<IntExpr> order = exact_order(a, b)) return decide_equal(*order, 0);
  return a.number().real() == b.number().real();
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

template <bool greatest>
Arg extreme(const Arg& a, const Arg& b) {
  if (a.is<IntExpr>() && b.is<IntExpr>() && !(a.is_constant() && b.is_constant()))
    return greatest ? max(a.integer(), b.integer()) : min(a.integer(), b.integer());
  return (greatest ? is_less(b, a) : is_less(a, b)) ? chosen(a, b) : chosen(b, a);
}

Scalar value_of(const Arg& x) {
  if (!x.is<Sym>()) return x.number();
  require(decide_equal(x.tensor().layout().numel(), 1), "it needs a tensor of one element");
  return x.tensor().literal() ? *x.tensor().literal() : x.tensor().tracer().read(x.tensor());
}

template <Rounding rounding>
Arg to_int(const Arg& x) {
  if (x.is<IntExpr>()) return x;
  if (x.is<Real>()) return rounded(x, rounding);
  const Scalar value = value_of(x);
  return is_floating(value.dtype()) ? rounded(value, rounding) : value.integer();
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
                       "aten::{0}.int_list(int[] a, int[] b) -> bool");
}

std::string conversion(std::string_view name, std::string_view result) {
  return fmt::format("aten::{0}.Tensor(Tensor a) -> {1} aten::{0}.Scalar(Scalar a) -> {1} ", name,
                     result);
}

void add_tensor_queries(Table& table) {
  table.add("aten::size(Tensor self) -> int[]",
            [](const Sym& x) { return Arg::list({x.sizes().begin(), x.sizes().end()}); });
  table.add(
      "aten::size.int(Tensor self, int dim) -> int aten::sym_size.int(Tensor self, int dim) -> "
      "SymInt",
      [](const Sym& x, int64_t dim) {
        require(x.rank() > 0, "the tensor has no dimensions");
        return x.size(dim);
      });
  table.add(
      "aten::stride.int(Tensor self, int dim) -> int "
      "aten::sym_stride.int(Tensor self, int dim) -> SymInt",
      [](const Sym& x, int64_t dim) {
        require(x.rank() > 0, "the tensor has no dimensions");
        return x.layout().strides[x.wrap(dim)];
      });
  table.add("aten::len.Tensor(Tensor t) -> int", [](const Sym& x) {
    require(x.rank() > 0, "the tensor has no dimensions");
    return x.size(0);
  });
  table.add("aten::numel(Tensor self) -> int aten::sym_numel(Tensor self) -> SymInt",
            [](const Sym& x) { return x.layout().numel(); });
  table.add("aten::dim(Tensor self) -> int", [](const Sym& x) { return x.rank(); });
  table.add("prim::dtype(Tensor a) -> int", [](const Sym& x) { return info(x.dtype()).aten_code; });
  table.add("prim::device(Tensor a) -> Device", [](const Sym&) { return Device{"cpu"}; });
  table.add("aten::is_floating_point(Tensor self) -> bool",
            [](const Sym& x) { return is_floating(x.dtype()); });
}

void add_conversions(Table& table) {
  table.add("aten::item(Tensor self) -> Scalar aten::ScalarImplicit(Tensor a) -> Scalar", value_of);
  table.add(conversion("Int", "int") + "aten::IntImplicit(Tensor a) -> int",
            to_int<Rounding::kTowardZero>);
  table.add("aten::floor.float(Scalar a) -> int", to_int<Rounding::kDown>);
  table.add("aten::ceil.float(Scalar a) -> int", to_int<Rounding::kUp>);
  table.add("aten::round.float(Scalar a) -> float", round_to_even);
  table.add(conversion("Float", "float") + "aten::FloatImplicit(Tensor a) -> float",
            [](Tracer& tracer, const Arg& x) {
              return x.is<Sym>() ? Real{value_of(x).real()} : to_real(tracer, x);
            });
  table.add(conversion("Bool", "bool"), [](const Arg& x) { return value_of(x).real() != 0; });
  table.add("prim::NumToTensor.Scalar(Scalar a) -> Tensor", [](const Sym& x) {
    // The tracer wraps each size in a tensor, and must be able to unwrap it again.
    return x.literal() ? x : x.copy(x.dtype(), {});
  });
}

void add_assertions(Table& table) {
  table.add(
      "aten::_assert_scalar(Scalar self, str assert_msg) -> ()",
      [](const Arg& condition, const std::string& message) {
        require(!is_equal(condition, false), "{}", message);
        return Arg();
      },
      kHasEffect);
  // The arguments of a call are held against it before any node runs.
  table.add(fmt::format("{}(int? value=None) -> ()", kSizeRange), [] { return Arg(); }, kHasEffect);
}

}  // namespace

void add_numbers(Table& table) {
  table.add(of_numbers("aten::add", "Scalar"), arithmetic<kAdd, std::plus<>>);
  table.add(of_numbers("aten::sub", "Scalar"), arithmetic<kSub, std::minus<>>);
  table.add(of_numbers("aten::mul", "Scalar"), arithmetic<kMul, std::multiplies<>>);
  table.add(of_numbers("aten::div", "float"), on_reals<kDiv>);
  table.add(of_numbers("aten::floordiv", "Scalar"), floor_divide);
  table.add(of_numbers("aten::remainder", "Scalar"), remainder);
  table.add(of_numbers("aten::pow", "float"), on_reals<kPow>);
  table.add("aten::sqrt.Scalar(Scalar a) -> Scalar",
            [](Tracer& tracer, const Arg& x) { return real_arithmetic(tracer, kSqrt, {x}); });
  table.add("aten::neg.Scalar(Scalar a) -> Scalar", [](Tracer& tracer, const Arg& x) {
    return arithmetic<kMul, std::multiplies<>>(tracer, x, int64_t{-1});
  });
  table.add(of_numbers("prim::min", "Scalar"), extreme<false>);
  table.add(of_numbers("prim::max", "Scalar"), extreme<true>);

  table.add(equality("eq"), is_equal);
  table.add(equality("ne"), [](const Arg& a, const Arg& b) { return !is_equal(a, b); });
  table.add(of_numbers("aten::lt", "bool"), is_less);
  table.add(of_numbers("aten::gt", "bool"),
            [](const Arg& a, const Arg& b) { return is_less(b, a); });
  table.add(of_numbers("aten::le", "bool"), is_at_most);
  table.add(of_numbers("aten::ge", "bool"),
            [](const Arg& a, const Arg& b) { return is_at_most(b, a); });
  table.add("aten::__not__(bool self) -> bool", [](bool x) { return !x; });
  table.add("aten::__and__.bool(bool a, bool b) -> bool", [](bool a, bool b) { return a && b; });
  table.add("aten::__or__.bool(bool a, bool b) -> bool", [](bool a, bool b) { return a || b; });

  table.add("aten::__range_length(int lo, int hi, int step) -> int",
            [](const IntExpr& low, const IntExpr& high, int64_t step) {
              return max(-floor_div(low - high, step), 0);
            });
  table.add("aten::__derive_index(int index, int start, int step) -> int",
            [](const IntExpr& index, const IntExpr& start, const IntExpr& step) {
              return start + index * step;
            });
  add_tensor_queries(table);
  add_conversions(table);
  add_assertions(table);
}

}  // namespace fuseline::ops
