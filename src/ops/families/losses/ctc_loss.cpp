// Connectionist temporal classification, by the forward algorithm. A path's states are the labels
// of the target, with a blank before, between and after them. In each step a path stays, moves on,
// or skips a blank between two labels that differ.

#include <cmath>

#include "ops/families/axes.h"
#include "ops/families/layers/standardization.h"
#include "ops/families/losses/losses.h"

namespace fuseline::ops {
namespace {

/// The number of steps in time, each of which becomes calls of its own in the plan.
int64_t count_time_steps(const IntExpr& length) {
  constexpr int64_t kMaxSteps = 1 << 14;
  const int64_t steps = pin(length);
  require(steps > 0, "the sequence must not be empty");
  require<Unsupported>(steps <= kMaxSteps, "a sequence may have at most {} steps", kMaxSteps);
  return steps;
}

using enum ScalarOp;

/// Lengths, which come as a list or as a tensor, as an int64 vector.
Sym lengths_of(const Arg& given, const Sym& scores) {
  Sym lengths = given.is<Sym>() ? given.tensor() : scores;
  if (!given.is<Sym>()) {
    const auto numbers = mapped(given.items(), [](const Arg& item) { return item.number(); });
    lengths = scores.tracer().constant(Tensor::from(DType::kInt64, {std::ssize(numbers)}, numbers));
  }
  require(is_integer(lengths.dtype()) && decide_equal(lengths.layout().numel(), scores.size(1)),
          "it needs a whole length for each of {} sequences", scores.size(1).str());
  return lengths.to(DType::kInt64).reshape({scores.size(1)});
}

/// How many labels each target is given room for.
IntExpr longest_target(const Sym& targets, const Arg& lengths, int64_t steps) {
  if (lengths.is<Sym>()) return targets.rank() == 2 ? targets.size(1) : min(targets.size(0), steps);
  int64_t longest = 0;
  for (const Arg& length : lengths.items()) longest = std::max(longest, length.number().integer());
  return longest;
}

/// The class of each state, as `[sequences, states]`. Those past a target's end are blanks.
Sym states_of(const Sym& targets, const Sym& lengths, const IntExpr& longest, int64_t blank) {
  require(is_integer(targets.dtype()) && (targets.rank() == 1 || targets.rank() == 2),
          "the targets must be integers, in one or two dimensions");
  Tracer& tracer = targets.tracer();
  const Shape sizes{lengths.size(0), longest * 2 + 1};
  if (targets.layout().is_empty()) return tracer.literal(blank).expand(sizes);

  const Sym state = tracer.iota(sizes[1]);
  const Sym label = binary(kShiftRight, state, 1);
  const Sym is_label = equal(state & 1, 1) & (label < lengths.unsqueeze(1));
  const auto labels = [&] {
    if (targets.rank() == 2) {
      require(decide_equal(targets.size(0), sizes[0]), "it needs a target for each sequence");
      return aten("gather", targets, 1, where(is_label, label, 0));
    }
    const Sym start = aten("cumsum", lengths, 0) - lengths;
    return pick(targets, 0, where(is_label, start.unsqueeze(1) + label, 0));
  };
  return where(is_label, labels().to(DType::kInt64), Scalar(blank));
}

Sym log_of_sum(const std::vector<Sym>& logarithms) {
  Sym largest = logarithms[0];
  for (const Sym& term : logarithms) largest = larger(term, largest);
  largest = where(equal(largest, -INFINITY), 0, largest);
  Sym sum = largest.like(0);
  for (const Sym& term : logarithms) sum = sum + exp(term - largest);
  return log(sum) + largest;
}

/// The logarithm of the chance of being in each state after 0, 1, ... steps, as `[steps + 1,
/// sequences, 2 + states]`. Two states that no path reaches come first.
Sym walk(const Sym& scores, const Sym& states, int64_t steps) {
  Tracer& tracer = scores.tracer();
  const IntExpr count = states.size(1);
  const Sym emitted = aten("gather", scores, 2, states.expand({steps, states.size(0), count}));
  const Sym earlier = padded(states, 1, 2, 0, states.like(-1)).narrow(1, 0, count);
  const Sym skip_cost = where(differ(states, earlier), scores.like(0), -INFINITY);

  const Layout layout = Layout::row_major({steps + 1, states.size(0), count + 2});
  const Sym chances = where(equal(tracer.iota(count + 2), 2), scores.like(0), -INFINITY)
                          .copy(scores.dtype(), layout);
  for (int64_t step = 0; step < steps; ++step) {
    const auto from = [&](int64_t back) {
      return slice_at(chances, 0, step).narrow(1, 2 - back, count);
    };
    write(slice_at(chances, 0, step + 1).narrow(1, 2, count),
          log_of_sum({from(0), from(1), from(2) + skip_cost}) + slice_at(emitted, 0, step));
  }
  return chances;
}

struct Paths {
  Sym losses;
  Sym chances;  ///< As `[sequences, steps, states]`.
  Sym target_lengths;
};

Paths paths_of(const Sym& given, const Sym& targets, const Arg& input_lengths,
               const Arg& target_lengths, int64_t blank) {
  require(given.rank() == 3 && !given.layout().is_empty(),
          "the input needs steps, sequences and classes");
  require(blank >= 0 && decide_less(blank, given.size(2)), "the blank must be one of the classes");
  const Sym scores = widened_float(given);
  const int64_t steps = count_time_steps(scores.size(0));
  const Sym lengths = lengths_of(target_lengths, scores);
  const IntExpr longest = longest_target(targets, target_lengths, steps);
  const Sym chances = walk(scores, states_of(targets, lengths, longest, blank), steps);

  // A path ends in the last label or in the blank after it.
  Tracer& tracer = scores.tracer();
  const Sym given_steps = lengths_of(input_lengths, scores);
  const Sym used = checked(given_steps, (given_steps < 0) | (given_steps > Scalar(steps)),
                           "an input's length must be from 0 to the number of steps");
  const Sym needed = targets.rank() == 2 ? lengths : summed(lengths, {0});
  const Sym labels = checked(lengths, (lengths < 0) | (needed > tracer.size(targets.size(-1))),
                             "the targets do not have these lengths");
  const Sym last = smaller(labels, tracer.size(longest)) * 2 + 2;
  const auto ending = [&](const Sym& state) {
    return aten("index", chances, std::vector{used, tracer.iota(scores.size(1)), state});
  };
  const Sym chance = log_of_sum({ending(last), ending(last - 1)});
  return {where(labels > used, INFINITY, -chance).to(given.dtype()),
          chances.narrow(0, 1, steps).narrow(2, 2, longest * 2 + 1).transpose(0, 1), lengths};
}

Sym ctc_loss(const Sym& scores, const Sym& targets, const Arg& input_lengths,
             const Arg& target_lengths, int64_t blank, int64_t reduction, bool zeroes_infinity) {
  const bool is_batch = scores.rank() != 2;
  const Paths paths = paths_of(is_batch ? scores : scores.unsqueeze(1), targets, input_lengths,
                               target_lengths, blank);
  Sym losses = paths.losses;
  if (zeroes_infinity) losses = where(equal(losses.widened(), INFINITY), 0, losses);
  if (reduction == kMeanLoss) losses = aten("div", losses, larger(paths.target_lengths, 1));
  return reduced_losses(is_batch ? losses : losses.drop({0}), reduction);
}

}  // namespace

void add_ctc_loss(Table& table) {
  const auto schema = [](std::string_view name, std::string_view lengths, std::string_view rest) {
    return fmt::format(
        "aten::{0}(Tensor log_probs, Tensor targets, {1} input_lengths, {1} target_lengths, "
        "int blank=0, {2} ",
        name, lengths, rest);
  };
  constexpr std::string_view kRest = "int reduction=1, bool zero_infinity=False) -> Tensor";
  table.add(schema("ctc_loss.IntList", "int[]", kRest) + schema("ctc_loss.Tensor", "Tensor", kRest),
            ctc_loss);
  table.add(schema("_ctc_loss", "int[]", "bool zero_infinity=False) -> (Tensor, Tensor)"),
            [](const Sym& scores, const Sym& targets, const Arg& input_lengths,
               const Arg& target_lengths, int64_t blank) {
              const Paths paths = paths_of(scores, targets, input_lengths, target_lengths, blank);
              const Layout layout = Layout::row_major(paths.chances.sizes());
              return Arg::tuple({paths.losses, paths.chances.copy(scores.dtype(), layout)});
            });
}

}  // namespace fuseline::ops
