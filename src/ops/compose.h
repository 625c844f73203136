#pragma once

// For bodies that are written in other operators of the table, as in `aten("sum", x, Dims{1})`.
// Each such step promotes, rounds, checks and lays out its result as it does in eager.

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "ops/table.h"

namespace fuseline::ops {

/// `name` with ATen's namespace in front, unless it has one of its own.
std::string qualified(std::string_view name);

/// Runs the overload of `aten::NAME` that `arguments` select. Several results come as a tuple.
Arg call_aten(Tracer& tracer, std::string_view name, const std::vector<Arg>& arguments);

template <class T>
Arg as_argument(const T& value) {
  if constexpr (std::is_same_v<T, int>) {
    return int64_t{value};
  } else if constexpr (std::is_same_v<T, DType>) {
    return info(value).aten_code;
  } else if constexpr (std::is_convertible_v<T, std::string>) {
    return std::string(value);
  } else if constexpr (requires { value.has_value(); }) {
    return value ? as_argument(*value) : Arg();
  } else if constexpr (requires { value.begin(); }) {
    return Arg::list(mapped(value, [](const auto& item) { return as_argument(item); }));
  } else {
    return Arg(value);
  }
}

/// The tensors that `aten::NAME` returns, as a list or as several results.
template <class... Rest>
std::vector<Sym> aten_results(std::string_view name, const Sym& first, const Rest&... rest) {
  const Arg results = call_aten(first.tracer(), name, {first, as_argument(rest)...});
  return mapped(results.items(), [](const Arg& result) { return result.tensor(); });
}

/// The one tensor that `aten::NAME` returns.
template <class... Rest>
Sym aten(std::string_view name, const Sym& first, const Rest&... rest) {
  return call_aten(first.tracer(), name, {first, as_argument(rest)...}).tensor();
}

/// A tensor whose arithmetic is ATen's operators, for a formula that eager runs step by step.
struct Eager : Sym {
  template <class... Rest>
  Eager then(std::string_view name, const Rest&... rest) const {
    return {aten(name, *this, rest...)};
  }
};

template <class T>
concept IsEager = std::is_same_v<T, Eager>;

/// `a NAME b`, or if `a` is a number, `b REFLECTED a`.
template <class A, class B>
Eager eager_binary(std::string_view name, std::string_view reflected, const A& a, const B& b) {
  if constexpr (std::is_base_of_v<Sym, A>) {
    return {aten(name, a, b)};
  } else {
    return {aten(reflected, b, a)};
  }
}

template <class A, class B>
  requires IsEager<A> || IsEager<B>
Eager operator+(const A& a, const B& b) {
  return eager_binary("add", "add", a, b);
}

template <class A, class B>
  requires IsEager<A> || IsEager<B>
Eager operator-(const A& a, const B& b) {
  return eager_binary("sub", "rsub", a, b);
}

template <class A, class B>
  requires IsEager<A> || IsEager<B>
Eager operator*(const A& a, const B& b) {
  return eager_binary("mul", "mul", a, b);
}

template <class B>
Eager operator/(const Eager& a, const B& b) {
  return a.then("div", b);
}

inline Eager operator-(const Eager& x) { return x.then("neg"); }

}  // namespace fuseline::ops
