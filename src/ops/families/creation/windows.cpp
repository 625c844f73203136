// The windows of signal processing, and grids of frequencies and of powers.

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
  const DType dtype =
      reader.read(ArgumentReader::As<FactoryOptions>()).dtype.value_or(call.tracer.default_float);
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
}

}  // namespace fuseline::ops
