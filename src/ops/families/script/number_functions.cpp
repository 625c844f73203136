// Python's `math`, and its bit operations on ints. A plan holds only for the present values of
// their arguments.

#include <cmath>
#include <numbers>
#include <numeric>

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

template <double (*function)(double)>
void add_function(Table& table, std::string_view name) {
  table.add(for_each_name(name, "aten::{0}.Scalar(Scalar a) -> float"),
            [](double x) { return function(x); });
}

template <double (*function)(double, double)>
void add_function_of_two(Table& table, std::string_view name) {
  table.add(for_each_name(name, "aten::{0}.numbers(Scalar a, Scalar b) -> float"),
            [](double a, double b) { return function(a, b); });
}

double degrees(double x) { return x * (180 / std::numbers::pi); }
double radians(double x) { return x * (std::numbers::pi / 180); }
double logarithm(double x, double base) { return std::log(x) / std::log(base); }

int64_t checked_shift(int64_t count) {
  require<ExecutionError>(count >= 0 && count < 64, "an int cannot be shifted by {} bits", count);
  return count;
}

int64_t factorial(int64_t n) {
  require<ExecutionError>(n >= 0 && n <= 20, "the factorial of {} is not a 64-bit int", n);
  int64_t product = 1;
  for (; n > 1; --n) product *= n;
  return product;
}

uint64_t magnitude(int64_t x) { return x < 0 ? -static_cast<uint64_t>(x) : x; }

std::string of_ints(std::string_view name) {
  return for_each_name(name, "aten::{0}.int(int a, int b) -> int");
}

}  // namespace

void add_number_functions(Table& table) {
  add_function<std::sin>(table, "sin");
  add_function<std::cos>(table, "cos");
  add_function<std::tan>(table, "tan");
  add_function<std::asin>(table, "asin");
  add_function<std::acos>(table, "acos");
  add_function<std::atan>(table, "atan");
  add_function<std::sinh>(table, "sinh");
  add_function<std::cosh>(table, "cosh");
  add_function<std::tanh>(table, "tanh");
  add_function<std::asinh>(table, "asinh");
  add_function<std::acosh>(table, "acosh");
  add_function<std::atanh>(table, "atanh");
  add_function<std::log10>(table, "log10");
  add_function<std::log1p>(table, "log1p");
  add_function<std::expm1>(table, "expm1");
  add_function<std::erf>(table, "erf");
  add_function<std::erfc>(table, "erfc");
  add_function<std::tgamma>(table, "gamma");
  add_function<std::lgamma>(table, "lgamma");
  add_function<std::fabs>(table, "fabs");
  add_function<degrees>(table, "degrees");
  add_function<radians>(table, "radians");
  add_function_of_two<std::atan2>(table, "atan2");
  add_function_of_two<std::fmod>(table, "fmod");
  add_function_of_two<std::copysign>(table, "copysign");
  add_function_of_two<std::remainder>(table, "mathremainder");
  add_function_of_two<logarithm>(table, "log");
  table.add("aten::isnan.float(float a) -> bool", [](double x) { return std::isnan(x); });
  table.add("aten::isinf.float(float a) -> bool", [](double x) { return std::isinf(x); });
  table.add("aten::isfinite.float(float a) -> bool", [](double x) { return std::isfinite(x); });

  table.add(of_ints("__and__"), [](int64_t a, int64_t b) { return a & b; });
  table.add(of_ints("__or__"), [](int64_t a, int64_t b) { return a | b; });
  table.add(of_ints("__xor__"), [](int64_t a, int64_t b) { return a ^ b; });
  table.add(of_ints("__lshift__"), [](int64_t a, int64_t b) { return a << checked_shift(b); });
  table.add(of_ints("__rshift__"), [](int64_t a, int64_t b) { return a >> checked_shift(b); });
  table.add(of_ints("gcd"), [](int64_t a, int64_t b) {
    return static_cast<int64_t>(std::gcd(magnitude(a), magnitude(b)));
  });
  table.add("aten::factorial.int(int a) -> int", factorial);
  table.add("aten::divmod.numbers(Scalar x, Scalar y) -> (Scalar, Scalar)", [](Invocation& call) {
    return Arg::tuple({call_aten(call.tracer, "floordiv", call.arguments),
                       call_aten(call.tracer, "remainder", call.arguments)});
  });
}

}  // namespace fuseline::ops
