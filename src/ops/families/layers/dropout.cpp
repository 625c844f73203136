// Layers that draw random numbers while they train, beyond plain dropout.

#include <cmath>

#include "ops/compose.h"
#include "ops/families/checks.h"
#include "ops/families/layers/standardization.h"

namespace fuseline::ops {
namespace {

/// Drops elements, or `by_channel` whole channels. One that `keeps_moments` sets them to SELU's
/// least value, and then restores the mean and the variance.
template <bool by_channel, bool keeps_moments>
Arg dropout(const Arg& self, double probability, bool trains) {
  require(probability >= 0 && probability <= 1, "the probability must be between 0 and 1");
  const Sym& x = self.tensor();
  if (!trains || probability == 0 || x.layout().is_empty()) return self;
  if (probability == 1) return Eager{x} * x.like(0);

  Shape sizes = x.sizes();
  if (by_channel) {
    require(x.rank() >= 2, "the input needs at least two dimensions");
    std::fill(sizes.begin() + 2, sizes.end(), 1);
  }
  const Sym wide = widened_float(x);
  const Sym is_kept =
      aten("bernoulli", x.tracer().literal(false).expand(sizes), 1 - probability, Arg());
  if (!keeps_moments)
    return (wide * where(is_kept, wide.like(1 / (1 - probability)), 0)).to(x.dtype());

  constexpr double kSaturation = 1.7580993408473766;
  const double gain =
      1 / std::sqrt((kSaturation * kSaturation * probability + 1) * (1 - probability));
  const double shift = kSaturation * gain * probability;
  return (wide * where(is_kept, wide.like(gain), 0) +
          where(is_kept, wide.like(shift), shift - kSaturation * gain))
      .to(x.dtype());
}

/// Declares the form of `name` that writes its input, if it trains.
void add_in_place_dropout(Table& table, const std::string& name) {
  table.add(name + "_(Tensor(a!) self, float p, bool train) -> Tensor(a!)",
            [](Invocation& call, const Sym& x) {
              const std::string& kind = call.node.kind;
              const size_t start = kind.find("::") + 2;
              const Sym result = call_aten(call.tracer, kind.substr(start, kind.size() - start - 1),
                                           call.arguments)
                                     .tensor();
              return result.shares_storage(x) ? x : write(x, result);
            });
  table.mark_draws(name + "_", "train");
}

template <bool by_channel, bool keeps_moments>
void add_dropout_form(Table& table, const std::string& name) {
  table.add(name + "(Tensor input, float p, bool train) -> Tensor",
            dropout<by_channel, keeps_moments>, kMayAlias);
  table.mark_draws(name, "train");
  add_in_place_dropout(table, name);
}

/// A leaky ReLU whose slopes are drawn, and written to `noise`. In evaluation they are their mean.
Sym random_relu(const Sym& x, const std::optional<Sym>& noise, double low, double high,
                bool trains) {
  require(low <= high, "the lower bound is above the upper one");
  if (!trains) return aten("leaky_relu", x, (low + high) / 2).contiguous();
  require_kernel(x.dtype() != DType::kFloat16, x.dtype());
  const Sym wide = widened_float(x);
  for (const double bound : {low, high}) fitting(x.tracer().literal(bound), wide.dtype());
  const Sym slope = where(wide <= 0, aten("rand_like", wide) * (high - low) + low, 1);
  if (noise) write(*noise, slope);
  return (wide * slope).to(x.dtype()).contiguous();
}

void add_random_relu(Table& table) {
  constexpr std::string_view kBounds =
      "Scalar lower=0.125, Scalar upper=0.3333333333333333, bool training=False, "
      "Generator? generator=None) -> ";
  table.add(fmt::format("aten::rrelu(Tensor self, {}Tensor", kBounds),
            [](const Sym& x, double low, double high, bool trains) {
              return random_relu(x, {}, low, high, trains);
            });
  table.add(fmt::format("aten::rrelu_with_noise(Tensor self, Tensor(b!) noise, {}Tensor", kBounds),
            random_relu);
  table.add(fmt::format("aten::rrelu_with_noise_functional(Tensor self, Tensor noise, {}"
                        "(Tensor, Tensor noise_out)",
                        kBounds),
            [](const Sym& x, const Sym& noise, double low, double high, bool trains) {
              const Sym drawn = aten("clone", noise);
              return Arg::tuple({random_relu(x, drawn, low, high, trains), drawn});
            });
  table.add_in_place("aten::rrelu");
  table.add_in_place("aten::rrelu_with_noise");
  for (const char* ending : {"", "_", "_with_noise", "_with_noise_", "_with_noise_functional"})
    table.mark_draws(std::string("aten::rrelu") + ending, "training");
}

}  // namespace

void add_dropout(Table& table) {
  add_in_place_dropout(table, "aten::dropout");
  add_dropout_form<true, false>(table, "aten::feature_dropout");
  add_dropout_form<false, true>(table, "aten::alpha_dropout");
  add_dropout_form<true, true>(table, "aten::feature_alpha_dropout");
  add_random_relu(table);
}

}  // namespace fuseline::ops
