// The error function's relatives, modified Bessel functions, and small formulas of `torch.special`.

#include "ops/families/elementwise/special.h"
#include "ops/families/checks.h"

#include <cmath>
#include <numbers>

namespace fuseline::ops {
namespace {

using enum ScalarOp;
using std::numbers::pi;
using std::numbers::sqrt2;

/// `e^(factor x^2)`, for a power of two. The square's rounding error would grow with the exponent.
Sym exp_of_square(const Sym& given, double factor) {
  const Sym x = smaller(64, abs(given));  // Beyond that, the result is 0 or infinite.
  const Sym square = x * x;
  const Sym power = exp(square * factor);
  return where(power < INFINITY, fma(fma(x, x, -square) * factor, power, power), power);
}

/// `erfcx(scale |x|)`.
Sym erfcx_of_size(const Sym& x, double scale, DType dtype) {
  constexpr double kAsGoodAsInfinite = 0x1p60;
  const Sym size = smaller(kAsGoodAsInfinite, abs(x));
  return evaluate(series::kErfcx, size / (size + 4 / scale), dtype) /
         fma(abs(x), x.like(scale), x.like(0.5));
}

Sym erfcx(const Sym& x, DType dtype) {
  const Sym above = erfcx_of_size(x, 1, dtype);
  return where(x < 0, 2 * exp_of_square(x, 1) - above, above);
}

/// The normal distribution beyond `|x|`, divided by `e^(-x^2 / 2)`.
Sym scaled_tail(const Sym& x, DType dtype) { return erfcx_of_size(x, sqrt2 / 2, dtype) * 0.5; }

Sym ndtr(const Sym& x, DType dtype) {
  const Sym tail = scaled_tail(x, dtype) * exp_of_square(x, -0.5);
  return where(x < 0, tail, 1 - tail);
}

Sym log_ndtr(const Sym& x, DType dtype) {
  const Sym scaled = scaled_tail(x, dtype);
  return where(x < 0, fma(x * -0.5, x, log(scaled)), log1p(-(scaled * exp_of_square(x, -0.5))));
}

/// `erfinv(x)`, where `rest` is `1 - |x|` without the rounding of `x`.
Sym inverse_erf(const Sym& x, const Sym& rest, DType dtype) {
  const Sym w = -log(rest * (2 - rest));
  const Sym tail = evaluate(series::kErfinvTail, log(w), dtype) * sqrt(w);
  return x * where(w <= series::kErfinv.high, evaluate(series::kErfinv, w, dtype),
                   where(equal(rest, 0), INFINITY, tail));
}

Sym erfinv(const Sym& x, DType dtype) { return inverse_erf(x, 1 - abs(x), dtype); }

Sym ndtri(const Sym& share, DType dtype) {
  return inverse_erf(2 * share - 1, 2 * smaller(share, 1 - share), dtype) * sqrt2;
}

template <int order>
Sym scaled_bessel(const Sym& x, DType dtype) {
  const Sym size = abs(x);
  const double end = series::kI0.high;
  const Sym near = order == 0
                       ? evaluate(series::kI0, size, dtype) / fma(size, x.like(0.5), x.like(1))
                       : evaluate(series::kI1, size, dtype) / fma(size, size + 2, x.like(4)) * size;
  const Sym far =
      evaluate(order == 0 ? series::kI0Tail : series::kI1Tail, end / size, dtype) / sqrt(size);
  const Sym result = where(size <= end, near, far);
  return order == 0 ? result : copysign(result, x);
}

template <int order>
Sym bessel(const Sym& x, DType dtype) {
  // Eager has this factor in the result's dtype, where it overflows a little before the product.
  const Sym growth = exp(abs(x));
  return scaled_bessel<order>(x, dtype) * where(growth > largest_finite(dtype), INFINITY, growth);
}

/// The whole part of `x` comes off before the product with pi is rounded.
Sym sinc(const Sym& x, DType /*dtype*/) {
  const Sym whole = round(x);
  const Sym angle = (x - whole) * pi;
  const Sym sine = apply(kSin, {angle});
  const Sym is_odd = differ(floor(whole * 0.5) * 2, whole);
  return where(equal(x, 0), 1, where(is_odd, -sine, sine) / (x * pi));
}

/// `in_float64`, for a function that eager lacks for the 16-bit floats.
template <Sym (*function)(const Sym&, DType)>
Sym of_wide_floats(const Sym& x, const Invocation& call) {
  require_kernel(!is_half(call.promoted), call.promoted);
  return in_float64<function>(x);
}

Sym entropy(const Sym& x) { return where(x < 0, -INFINITY, where(equal(x, 0), 0, -x * log(x))); }

Sym logaddexp2(const Sym& a, const Sym& b) {
  const Sym sum = maximum(a, b) + log1p(pow(2, -abs(a - b))) * std::numbers::log2e;
  return where(equal(a, b) & equal(abs(a), INFINITY), a, sum);
}

}  // namespace

Sym evaluate(const Series& series, const Sym& x, DType dtype) {
  constexpr double kLeastTermOfFloat32 = 0x1p-30;
  const double* terms = series.terms.begin();
  size_t count = series.terms.size();
  while (dtype != DType::kFloat64 && std::abs(terms[count - 1] / terms[0]) < kLeastTermOfFloat32)
    --count;

  // Clenshaw's recurrence.
  const Sym twice = (x - (series.low + series.high) / 2) * (4 / (series.high - series.low));
  Sym sum = x.like(terms[--count]);
  Sym before = x.like(0);
  while (--count > 0) before = std::exchange(sum, fma(twice, sum, terms[count] - before));
  return fma(twice * 0.5, sum, -before) + terms[0];
}

std::string special_of_two(std::string_view name) {
  return for_each_name(name,
                       "aten::special_{0}(Tensor self, Tensor other) -> Tensor "
                       "aten::special_{0}.self_scalar(Scalar self, Tensor other) -> Tensor "
                       "aten::special_{0}.other_scalar(Tensor self, Scalar other) -> Tensor");
}

void add_special(Table& table) {
  table.pointwise(unary("special_erfcx"), kFloat, of_wide_floats<erfcx>);
  table.pointwise(unary("erfinv special_erfinv"), kFloat, in_float64<erfinv>);
  table.pointwise(unary("special_ndtr"), kFloat, in_float64<ndtr>);
  table.pointwise(unary("special_log_ndtr"), kFloat, of_wide_floats<log_ndtr>);
  table.pointwise(unary("special_ndtri"), kFloat, of_wide_floats<ndtri>);

  table.pointwise(unary("i0 special_i0"), kFloat, in_float64<bessel<0>>);
  table.pointwise(unary("special_i1"), kFloat, in_float64<bessel<1>>);
  table.pointwise(unary("special_modified_bessel_i0"), kFloat, of_wide_floats<bessel<0>>);
  table.pointwise(unary("special_modified_bessel_i1"), kFloat, of_wide_floats<bessel<1>>);
  table.pointwise(unary("special_i0e"), kFloat, in_float64<scaled_bessel<0>>);
  table.pointwise(unary("special_i1e"), kFloat, in_float64<scaled_bessel<1>>);

  table.pointwise(unary("sinc special_sinc"), kFloat, in_float64<sinc>);
  table.pointwise(unary("special_entr"), kFloat, entropy);
  table.pointwise(special_of_two("xlog1py"), kFloat, [](const Sym& x, const Sym& y) {
    return where(equal(x, 0) & !isnan(y), 0, x * log1p(y));
  });
  table.pointwise("aten::logaddexp2(Tensor self, Tensor other) -> Tensor", kOnlyFloat, logaddexp2);
}

}  // namespace fuseline::ops
