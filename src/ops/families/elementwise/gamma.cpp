// The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function.

#include <array>
#include <cmath>
#include <numbers>

#include "ops/families/axes.h"
#include "ops/families/checks.h"
#include "ops/families/elementwise/special.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;
using std::numbers::pi;

// Digamma's positive zero, and what a float64 lacks of it.
constexpr double kRoot = 1.4616321449683622;
constexpr double kRootRest = 9.549995429965697e-17;

/// B(2), B(4), ..., B(24).
constexpr std::array kBernoulli = {1. / 6,       -1. / 30,       1. / 42,       -1. / 30,
                                   5. / 66,      -691. / 2730,   7. / 6,        -3617. / 510,
                                   43867. / 798, -174611. / 330, 854513. / 138, -236364091. / 2730};

/// After this many terms of zeta's sum, those Bernoulli numbers give the rest.
constexpr int kDirectTerms = 9;

Sym is_whole(const Sym& x) { return equal(floor(x), x); }

Sym log_gamma(const Sym& x, DType /*dtype*/) { return apply(kLgamma, {x}); }

/// The sum of `terms` along their last dimension.
Sym sum_of_terms(const Sym& terms) { return summed(terms, {terms.rank() - 1}); }

Sym multivariate_log_gamma(const Sym& x, int64_t count) {
  require(count >= 1, "p must be at least 1");
  const Sym steps = x.tracer().iota(count).to(DType::kFloat64) * 0.5;
  const auto size = static_cast<double>(count);
  const Sym sum = sum_of_terms(apply(kLgamma, {x.to(DType::kFloat64).unsqueeze(-1) - steps}));
  return (sum + size * (size - 1) / 4 * std::log(pi)).to(x.dtype());
}

/// An argument below 1 moves up: by the recurrence if it is positive, and else by reflection.
Sym digamma(const Sym& x, DType dtype) {
  const Sym is_small = x < 1;
  const Sym moved = where(is_small, 1 + abs(x), x);
  // Both terms have the sign of this, so nothing cancels around the zero.
  const Sym excess = where(is_small, abs(x) - (kRoot - 1), x - kRoot) - kRootRest;
  const Sym above = fma(excess / moved, evaluate(series::kDigamma, 3 / (moved + 2), dtype),
                        log1p(excess / kRoot));

  const Sym reflection = where(is_whole(x), NAN, pi / apply(kTan, {(x - round(x)) * pi}));
  return where(is_small, above - where(x < 0, reflection, 1 / x), where(x < INFINITY, above, x));
}

/// The sum of `(q + k)^-s` for a positive `q`, by Euler and Maclaurin's formula.
Sym zeta_of_positive(const Sym& s, const Sym& q) {
  const Sym places = q.unsqueeze(-1) + q.tracer().iota(kDirectTerms).to(q.dtype());
  const Sym direct = sum_of_terms(pow(places, -s.unsqueeze(-1)));

  const Sym end = q + kDirectTerms;
  const Sym step = 1 / (end * end);
  Sym nested = q.like(kBernoulli.back());
  for (int order = 2 * std::ssize(kBernoulli); order > 2; order -= 2) {
    const Sym growth = (s + (order - 3)) * (s + (order - 2)) / (order * (order - 1));
    nested = fma(nested, growth * step, q.like(kBernoulli[order / 2 - 2]));
  }
  const Sym power = pow(end, 1 - s);
  const Sym factor = 1 / (s - 1) + 0.5 * (1 / end + s * step * nested);
  return direct + where(equal(power, 0), 0, power * factor);
}

/// For a negative `q`, the terms before 0 are those between `1 - frac(q)` and `1 - q`, mirrored.
Sym zeta(const Sym& s, const Sym& q) {
  const Sym positive = zeta_of_positive(s, where(q < 0, q - floor(q), q));
  const Sym size = abs(q);
  const Sym first = size - floor(size);
  const Sym mirrored = zeta_of_positive(s, first) - zeta_of_positive(s, size + 1);
  const Sym negative = positive + where(is_whole(s * 0.5), mirrored, -mirrored);
  const Sym result =
      where(q <= 0, where(is_whole(q), INFINITY, where(is_whole(s), negative, NAN)), positive);
  return where(equal(s, 1), INFINITY, where(s < 1, NAN, result));
}

/// Where all terms are 0, eager multiplies one by `q`, and by about `s^23`, and gives NaN if either
/// is infinite.
Sym zeta_with_overflow(const Sym& s, const Sym& q) {
  constexpr double kLargestBase = 2.526e13;
  const Sym sum = zeta(s, q);
  return where(equal(sum, 0) & (equal(q, INFINITY) | (s > kLargestBase)), NAN, sum);
}

Sym polygamma(int64_t order, const Sym& x) {
  require(order >= 0, "the order cannot be negative");
  if (order == 0) return in_float64<digamma>(x);
  const Sym wide = x.to(DType::kFloat64);
  const double power = static_cast<double>(order) + 1;
  const Sym sum = (order == 1 ? zeta : zeta_with_overflow)(wide.like(power), wide);
  return (sum * (std::tgamma(power) * (order % 2 == 1 ? 1 : -1))).to(x.dtype());
}

}  // namespace

void add_gamma(Table& table) {
  table.pointwise(unary("lgamma special_gammaln"), kFloat, in_float64<log_gamma>);
  table.pointwise(
      for_each_name("mvlgamma special_multigammaln", "aten::{0}(Tensor self, int p) -> Tensor"),
      kFloat | kNotBool | kRowMajor, multivariate_log_gamma);
  table.pointwise(unary("digamma special_digamma special_psi"), kFloat, in_float64<digamma>);
  table.pointwise(
      for_each_name("polygamma special_polygamma", "aten::{0}(int n, Tensor self) -> Tensor"),
      kFloat, polygamma);
  table.pointwise(
      special_of_two("zeta"), kFloat, [](const Sym& s, const Sym& q, const Invocation& call) {
        require_kernel(!is_half(call.promoted), call.promoted);
        return zeta_with_overflow(s.to(DType::kFloat64), q.to(DType::kFloat64)).to(s.dtype());
      });
}

}  // namespace fuseline::ops
