// Normalisations.

#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

double epsilon_of(Operation& op) {
  op.ignore("stash_type");  // Statistics are always computed in 32 bits or more.
  return op.real("epsilon", 1e-5);
}

Term mean_along(const Term& x, const Dims& axes) { return aten("mean", x, axes, true); }

Dims trailing_axes(Operation& op) {
  const Term x = op.input(0);
  return count_from(x.wrap(op.integer("axis", -1)), x.rank());
}

Term batch_norm(Operation& op) {
  op.ignore("momentum");
  require<Unsupported>(!op.flag("training_mode"), "its training_mode is not supported");
  require<Unsupported>(op.flag("spatial", true), "it must be spatial");
  const Term x = op.input(0);
  const auto vector = [&](size_t index) { return cast(op.input(index), x.dtype()); };
  return aten("batch_norm", x, vector(1), vector(2), vector(3), vector(4), false, 0.0,
              epsilon_of(op), false);
}

Term layer_norm(Operation& op) {
  const Term x = op.input(0);
  const Terms sizes = sizes_of(x, trailing_axes(op).front());
  const Terms results = aten("native_layer_norm", x, sizes, Term(), Term(), epsilon_of(op)).items;
  const Facts facts = x.facts.without_sizes();
  const Term scaled = results[0].knowing(facts) * op.input(1);
  const Term bias = op.optional_input(2);
  const auto statistic = [&](size_t index) {
    return cast(results[index].knowing(facts), DType::kFloat32);
  };
  return Terms{bias.is_none() ? scaled : scaled + bias, statistic(1), statistic(2)};
}

Term rms_norm(Operation& op) {
  const Term x = op.input(0);
  return x * aten("rsqrt", mean_along(x * x, trailing_axes(op)) + epsilon_of(op)) * op.input(1);
}

/// Before operator set 21, there is a scale and a bias for each group, and not for each channel.
Term group_norm(Operation& op) {
  const Term x = op.input(0);
  const int64_t groups = op.integer("num_groups");
  const auto vector = [&](size_t index) {
    if (op.version() >= 21) return op.input(index);
    return aten("repeat_interleave", op.input(index), floordiv(size(x, 1), groups), 0);
  };
  return aten("group_norm", x, groups, vector(1), vector(2), epsilon_of(op));
}

Term lp_norm(Operation& op) {
  const Term x = op.input(0);
  const Term norm =
      aten("linalg_vector_norm", x, op.integer("p", 2), Dims{op.integer("axis", -1)}, true);
  return aten("where", aten("eq", norm, 0), 0, x / norm);
}

Term mean_variance_norm(Operation& op) {
  const Dims axes = op.integers("axes", {0, 2, 3});
  const Term centred = op.input(0) - mean_along(op.input(0), axes);
  return centred / (aten("sqrt", mean_along(centred * centred, axes)) + op.real("epsilon", 1e-9));
}

Term local_response_norm(Operation& op) {
  const Term x = op.input(0);
  const int64_t count = op.integer("size");
  require(count >= 1, "its size must be positive");
  Terms before(x.rank() - x.wrap(1), 0);
  Terms after = before;
  before[0] = (count - 1) / 2;
  after[0] = count / 2;
  const Term windows = aten("unfold", pad(x * x, before, after, 0), 1, count, 1);
  const Term energy =
      aten("sum", windows, Dims{-1}) * (op.real("alpha", 1e-4) / static_cast<double>(count));
  return x / aten("pow", energy + op.real("bias", 1), op.real("beta", 0.75));
}

}  // namespace

void add_vector_norms(Translations& table) {
  constexpr int kTraits = Translations::kKeepsType | Translations::kWidens;
  table.add("BatchNormalization", batch_norm, kTraits);
  table.add("LayerNormalization", layer_norm, Translations::kKeepsType);
  table.add("RMSNormalization", rms_norm, kTraits);
  table.add("GroupNormalization", group_norm, kTraits);
  table.add(
      "InstanceNormalization",
      [](Operation& op) {
        const Term x = op.input(0);
        return aten("group_norm", x, size(op.input(1), 0), op.input(1), op.input(2),
                    epsilon_of(op));
      },
      kTraits);
  table.add("LpNormalization", lp_norm, kTraits);
  table.add("MeanVarianceNormalization", mean_variance_norm, kTraits);
  table.add("LRN", local_response_norm, kTraits);
}

}  // namespace fuseline::onnx
