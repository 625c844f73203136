// An element's random bits are a hash of the call's seed, the draw's number and the element's
// position. So a draw is an ordinary map, which fuses, and does not depend on the threads.

#include <cmath>
#include <numbers>

#include "ops/compose.h"
#include "ops/families/checks.h"
#include "ops/families/creation/factories.h"
#include "ops/seed.h"

namespace fuseline::ops {
namespace {

using MemoryFormat = std::optional<int64_t>;

Scalar word(uint64_t bits) { return static_cast<int64_t>(bits); }

Sym top_bits(const Sym& x, int count) {
  return binary(ScalarOp::kShiftRight, x, 64 - count) & word((uint64_t{1} << count) - 1);
}

/// The output function of SplitMix64, on the `step`th state after `start`.
Sym scramble(const Sym& start, const Operand& step) {
  Sym x = start + step.beside(start) * word(kSeedStep);
  x = (x ^ top_bits(x, 34)) * word(0xBF58476D1CE4E5B9);
  x = (x ^ top_bits(x, 37)) * word(0x94D049BB133111EB);
  return x ^ top_bits(x, 33);
}

Sym random_bits(Tracer& tracer, const Shape& sizes) {
  const Sym stream = scramble(tracer.seed(), Scalar(++tracer.draws));
  check_sizes(sizes);
  return scramble(stream, tracer.iota(product(sizes)).view(Layout::row_major(sizes)));
}

/// Numbers in `[0, 1)`, on a grid that `dtype` holds exactly; the result is of its computation
/// dtype.
Sym uniform(Tracer& tracer, const Shape& sizes, DType dtype) {
  require(is_floating(dtype), "it needs a floating-point dtype, not {}", name_of(dtype));
  int digits = dtype == DType::kFloat64 ? 53 : 24;
  if (is_half(dtype)) digits = dtype == DType::kFloat16 ? 11 : 8;
  const Sym whole = top_bits(random_bits(tracer, sizes), digits);
  return whole.to(digits < 32 ? DType::kInt32 : DType::kInt64).to(computation_dtype(dtype)) *
         std::ldexp(1, -digits);
}

/// Normal numbers, by the Box-Muller transform.
Sym normal(Tracer& tracer, const Shape& sizes, DType dtype) {
  const Sym radius = sqrt(-2 * log(1 - uniform(tracer, sizes, computation_dtype(dtype))));
  const Sym angle = uniform(tracer, sizes, radius.dtype()) * (2 * std::numbers::pi);
  return radius * apply(ScalarOp::kCos, {angle});
}

Sym integers(Tracer& tracer, const Shape& sizes, int64_t low, int64_t high, DType dtype) {
  int64_t range = 0;
  require(low < high, "the lower bound must be less than the upper one");
  require(is_floating(dtype) || (low >= Scalar::lowest(dtype).integer() &&
                                 high - 1 <= Scalar::highest(dtype).integer()),
          "the range does not fit {}", name_of(dtype));
  require<Unsupported>(!__builtin_sub_overflow(high, low, &range), "the range is wider than 2^63");
  return top_bits(random_bits(tracer, sizes), 63) % Scalar(range) + Scalar(low);
}

Sym happens(const Sym& like, const Sym& probability) {
  require(is_floating(probability.dtype()) || probability.literal(),
          "the probabilities must be floats, not {}", name_of(probability.dtype()));
  const Sym chance = within(probability, 0, 1, "the probability must be between 0 and 1");
  const DType dtype = like.dtype() == DType::kFloat64 ? like.dtype() : DType::kFloat32;
  return uniform(like.tracer(), like.sizes(), dtype) < chance.to(dtype).expand(like.sizes());
}

template <auto distribution>
void add_distribution(Table& table, const std::string& name) {
  table.add(
      factory(name, "SymInt[] size"),
      [](Tracer& tracer, const Shape& sizes, FactoryOptions options) {
        const DType dtype = options.dtype.value_or(tracer.default_float);
        return distribution(tracer, sizes, dtype).copy(dtype, Layout::row_major(sizes));
      },
      kRandom);
  table.add(
      factory(name + "_like", "Tensor self", true),
      [](const Sym& x, FactoryOptions options, MemoryFormat format) {
        const DType dtype = options.dtype.value_or(x.dtype());
        return distribution(x.tracer(), x.sizes(), dtype)
            .copy(dtype, formatted(x.layout(), format));
      },
      kRandom);
}

Sym randint(Tracer& tracer, int64_t low, int64_t high, const Shape& sizes, FactoryOptions options) {
  const DType dtype = options.dtype.value_or(tracer.default_float);
  return integers(tracer, sizes, low, high, dtype).copy(dtype, Layout::row_major(sizes));
}

Sym randint_like(const Sym& x, int64_t low, int64_t high, FactoryOptions options,
                 MemoryFormat format) {
  const DType dtype = options.dtype.value_or(x.dtype());
  return integers(x.tracer(), x.sizes(), low, high, dtype)
      .copy(dtype, formatted(x.layout(), format));
}

/// The result and the mask of what was kept.
Arg drop_out(const Sym& x, double probability) {
  require(is_floating(x.dtype()), "it needs a floating-point tensor");
  const Sym kept = happens(x, x.tracer().literal(1 - probability));
  const Sym wide = x.widened();
  const Sym result = wide * where(kept, wide.like(probability == 1 ? 0 : 1 / (1 - probability)), 0);
  const Layout layout = preserved_layout(x.layout());
  return Arg::tuple({result.copy(x.dtype(), layout), kept.copy(DType::kBool, layout)});
}

/// The `Generator?` argument, which can only be None here.
constexpr std::string_view kGenerator = "*, Generator? generator=None) -> ";

}  // namespace

void add_random(Table& table) {
  add_distribution<uniform>(table, "rand");
  add_distribution<normal>(table, "randn");

  table.add(of_integers(factory("randint.low", "SymInt low, SymInt high, SymInt[] size")), randint,
            kRandom);
  table.add(
      of_integers(factory("randint", "SymInt high, SymInt[] size")),
      [](Tracer& tracer, int64_t high, const Shape& sizes, FactoryOptions options) {
        return randint(tracer, 0, high, sizes, options);
      },
      kRandom);
  table.add(factory("randint_like.low_dtype", "Tensor self, SymInt low, SymInt high", true),
            randint_like, kRandom);
  table.add(
      factory("randint_like", "Tensor self, SymInt high", true),
      [](const Sym& x, int64_t high, FactoryOptions options, MemoryFormat format) {
        return randint_like(x, 0, high, options, format);
      },
      kRandom);

  table.add(
      fmt::format("aten::bernoulli_.Tensor(Tensor(a!) self, Tensor p, {0}Tensor(a!) "
                  "aten::bernoulli_.float(Tensor(a!) self, float p=0.5, {0}Tensor(a!)",
                  kGenerator),
      [](const Sym& x, const Sym& probability) { return write(x, happens(x, probability)); },
      kRandom);
  table.add(
      fmt::format("aten::bernoulli(Tensor self, {}Tensor", kGenerator),
      [](const Sym& x) { return happens(x, x).copy(x.dtype(), Layout::row_major(x.sizes())); },
      kRandom);
  table.add(
      fmt::format("aten::bernoulli.Tensor(Tensor self, Tensor p, {}Tensor", kGenerator),
      [](const Sym& x, const Sym& probability) {
        return happens(x, probability).copy(x.dtype(), preserved_layout(x.layout()));
      },
      kRandom);
  table.add(
      fmt::format("aten::bernoulli.p(Tensor self, float p, {}Tensor", kGenerator),
      [](const Sym& x, const Sym& probability) {
        return happens(x, probability).copy(x.dtype(), Layout::row_major(x.sizes()));
      },
      kRandom);

  table.add(
      "aten::dropout(Tensor input, float p, bool train) -> Tensor",
      [](const Arg& x, double probability, bool train) {
        require(probability >= 0 && probability <= 1, "the probability must be between 0 and 1");
        if (!train || probability == 0 || x.tensor().layout().is_empty()) return x;
        if (probability == 1) return Arg(Eager{x.tensor()} * x.tensor().like(0));
        return drop_out(x.tensor(), probability).items()[0];
      },
      kRandom | kMayAlias);
  table.add(
      "aten::native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)",
      [](const Sym& x, double probability, std::optional<bool> train) {
        // Eager's shortcut gives the mask the dtype of an empty input.
        if (x.layout().is_empty()) return Arg::tuple({aten("clone", x), aten("clone", x)});
        if (train.value_or(true)) return drop_out(x, probability);
        const Layout layout = preserved_layout(x.layout());
        return Arg::tuple({x.copy(x.dtype(), layout), x.like(1).copy(DType::kBool, layout)});
      },
      kRandom);
}

}  // namespace fuseline::ops
