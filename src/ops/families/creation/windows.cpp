// The windows and grids of signal processing, and integrals of samples.

#include <numbers>

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/checks.h"
#include "ops/families/creation/factories.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

struct Parameters {
  std::vector<double> numbers;
  DType dtype;
};

// Each window is a function of the phase, which runs from 0 to 1, and of its parameters.

Sym wave(const Sym& phase, int periods) {
  return apply(kCos, {phase * (2 * periods * std::numbers::pi)});
}

Sym hann(const Sym& phase, const Parameters& /*given*/) { return 0.5 - 0.5 * wave(phase, 1); }

Sym hamming(const Sym& phase, const Parameters& given) {
  const std::vector<double>& numbers = given.numbers;
  return (numbers.empty() ? 0.54 : numbers[0]) -
         (numbers.size() < 2 ? 0.46 : numbers[1]) * wave(phase, 1);
}

Sym blackman(const Sym& phase, const Parameters& /*given*/) {
  return 0.08 * wave(phase, 2) - 0.5 * wave(phase, 1) + 0.42;
}

Sym bartlett(const Sym& phase, const Parameters& /*given*/) {
  return 2 * smaller(phase, 1 - phase);
}

Sym kaiser(const Sym& phase, const Parameters& given) {
  const Sym beta = phase.like(given.numbers.empty() ? 12 : given.numbers[0]);
  // Each is infinite where it would be in the dtype that eager computes in.
  const double limit = std::log(largest_finite(computation_dtype(given.dtype)));
  const auto bessel = [&](const Sym& x) { return where(abs(x) > limit, INFINITY, aten("i0", x)); };
  return bessel(2 * beta * sqrt(phase * (1 - phase))) / bessel(beta);
}

/// Its arguments are the length, perhaps `periodic` and the parameters, and a factory's four.
template <auto shape>
Sym window(const IntExpr& length, Invocation& call) {
  constexpr int kOptions = 4;
  ArgumentReader reader(call);
  reader.read(ArgumentReader::As<Arg>());
  const int64_t count = std::ssize(call.arguments) - kOptions;
  const bool is_periodic = count < 2 || reader.read(ArgumentReader::As<bool>());
  std::vector<double> given;
  while (std::ssize(given) + 2 < count) given.push_back(reader.read(ArgumentReader::As<double>()));
  const DType dtype = reader.read(ArgumentReader::As<FactoryOptions>()).dtype.value_or(call.tracer.default_float);
  require(is_floating(dtype), "it needs a floating-point dtype, not {}", name_of(dtype));

  const Sym last = call.tracer.size(length - 1).to(DType::kFloat64);
  const Sym phase = call.tracer.iota(length).to(DType::kFloat64) / (is_periodic ? last + 1 : last);
  return where(equal(last, 0), 1, shape(phase, {given, dtype})).to(dtype);
}

std::string window_schemas(const std::string& name) {
  return factory(name + "_window", "int window_length") +
         factory(name + "_window.periodic", "int window_length, bool periodic");
}

template <bool is_real>
Sym frequencies(Tracer& tracer, const IntExpr& length, double spacing, FactoryOptions options) {
  const DType dtype = options.dtype.value_or(tracer.default_float);
  require(is_floating(dtype), "it needs a floating-point dtype, not {}", name_of(dtype));
  require(!decide_less(length, 0), "the length cannot be negative");
  const Sym count = tracer.size(length);
  Sym index = tracer.iota(is_real ? floor_div(length, 2) + 1 : length);
  if (!is_real) index = where(2 * index < count, index, index - count);
  return (index.to(DType::kFloat64) * (1 / (count.to(DType::kFloat64) * spacing))).to(dtype);
}

Sym logspace(const Sym& first, const Sym& last, const IntExpr& steps, double base,
             FactoryOptions options) {
  const DType dtype = options.dtype.value_or(first.tracer().default_float);
  const bool has_steps = decide_less(1, steps);
  require_kernel(dtype != DType::kBool || !has_steps, dtype);
  // Eager gives the ends the result's dtype before it steps between them.
  const auto end_point = [&](const Sym& given) {
    return has_steps ? fitting(given, dtype).to(dtype) : given;
  };
  const Sym exponents = aten("linspace", end_point(first), end_point(last), steps, DType::kFloat64);
  Sym powers = pow(base, exponents);
  if (is_integer(dtype)) {
    // A whole power must not be cut off to the integer below it by its last bits.
    constexpr double kErrorOfPower = 0x1p-51;
    const Sym whole = round(powers);
    powers = where(abs(powers - whole) <= abs(whole) * kErrorOfPower, whole, powers);
  }
  return (has_steps || is_half(dtype) ? powers : fitting(powers, dtype)).to(dtype);
}

void require_spacing(const Arg& spacing) {
  require(spacing.is<Sym>() ? spacing.tensor().dtype() != DType::kBool : !spacing.is<bool>(),
          "the spacing cannot be of bools");
}

/// Twice the area under each stretch between neighbouring samples, but for a factor that is a
/// number.
Sym doubled_areas(const Sym& y, const Arg& spacing, int64_t dim) {
  require(y.rank() > 0 && y.dtype() != DType::kBool, "it needs a dimension, and numbers");
  const auto ends = [&](const Sym& x, int64_t along, std::string_view op) {
    return aten(op, aten("slice", x, along, 1), aten("slice", x, along, 0, -1));
  };
  dim = y.wrap(dim);
  if (!spacing.is<Sym>()) return ends(y, dim, "add");

  Sym x = spacing.tensor();
  if (x.rank() == 1) {
    require(decide_equal(x.size(0), y.size(dim)), "it needs one position for each sample");
    x = extended(x, y.rank() - dim);
  }
  while (x.rank() < y.rank()) x = x.unsqueeze(0);
  return aten("mul", ends(y, dim, "add"), ends(x, dim, "sub"));
}

Sym trapezoid(const Sym& y, const Arg& spacing, int64_t dim) {
  require_spacing(spacing);
  const bool is_empty = y.rank() > 0 && decide_equal(y.size(dim), 0);
  if (is_empty) return aten("sum", y, Dims{dim}, false, y.dtype());
  if (spacing.is<Sym>())
    return aten("div", aten("sum", doubled_areas(y, spacing, dim), Dims{y.wrap(dim)}), 2.0);

  // The ends count half.
  require(y.dtype() != DType::kBool, "it is not defined for bool");
  const Sym ends = aten("add", aten("select", y, dim, 0), aten("select", y, dim, -1));
  return aten("mul", aten("sub", aten("sum", y, Dims{dim}), aten("mul", ends, 0.5)), spacing);
}

Sym running_trapezoid(const Sym& y, const Arg& spacing, int64_t dim) {
  require_spacing(spacing);
  const Sym areas = doubled_areas(y, spacing, dim);
  if (spacing.is<Sym>()) return aten("div", aten("cumsum", areas, y.wrap(dim)), 2.0);
  return aten("cumsum", aten("mul", areas, spacing.number().real() / 2), dim);
}

}  // namespace

void add_windows(Table& table) {
  table.add(window_schemas("hann"), window<hann>);
  table.add(window_schemas("blackman"), window<blackman>);
  table.add(window_schemas("bartlett"), window<bartlett>);
  table.add(window_schemas("hamming") +
                factory("hamming_window.periodic_alpha",
                        "int window_length, bool periodic, float alpha") +
                factory("hamming_window.periodic_alpha_beta",
                        "int window_length, bool periodic, float alpha, float beta"),
            window<hamming>);
  table.add(window_schemas("kaiser") +
                factory("kaiser_window.beta", "int window_length, bool periodic, float beta"),
            window<kaiser>);

  table.add(factory("fft_fftfreq", "int n, float d=1."), frequencies<false>);
  table.add(factory("fft_rfftfreq", "int n, float d=1."), frequencies<true>);
  table.add(between_ends("logspace", ", float base=10."), logspace);

  constexpr std::string_view kIntegrals =
      "aten::{0}.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor "
      "aten::{0}.dx(Tensor y, *, Scalar dx=1, int dim=-1) -> Tensor";
  table.add(for_each_name("trapezoid", kIntegrals) +
                "aten::trapz.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor "
                "aten::trapz.dx(Tensor y, *, float dx=1., int dim=-1) -> Tensor",
            trapezoid);
  table.add(for_each_name("cumulative_trapezoid", kIntegrals), running_trapezoid);
}

}  // namespace fuseline::ops
