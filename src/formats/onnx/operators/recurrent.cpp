// Recurrent layers. The input is projected for all steps at once, and a loop does the rest.

#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

using Activation = std::function<Term(const Term&)>;

/// The weights and the activations of one direction.
struct Cell {
  /// The part `number` of the gates' values.
  Term gate(const Term& all, int number) const {
    return slice(all, -1, width * number, width * (number + 1));
  }

  Term width;
  Term recurrence;       ///< It has a column for each gate's value.
  Term recurrence_bias;  ///< This and `peepholes` may be None.
  Term peepholes;
  std::vector<Activation> activations;
};

/// From the projected input of a step and the states, to the next states. The first is the output.
using CellStep = std::function<Terms(const Cell&, const Term& input, const Terms& states)>;

Term with_bias(const Term& x, const Term& bias) { return bias.is_none() ? x : x + bias; }

Term recur(const Cell& cell, const Term& hidden) {
  return with_bias(aten("matmul", hidden, cell.recurrence), cell.recurrence_bias);
}

Terms plain_step(const Cell& cell, const Term& input, const Terms& states) {
  return {cell.activations[0](input + recur(cell, states[0]))};
}

/// The gates are those of input, output, forgetting and the cell.
Terms lstm_step(const Cell& cell, const Term& input, const Terms& states, bool couples_gates) {
  const Term sums = input + recur(cell, states[0]);
  const auto opening = [&](int number, const Term& memory) {
    const Term sum = cell.gate(sums, number);
    return cell.activations[0](
        cell.peepholes.is_none() ? sum : sum + cell.gate(cell.peepholes, number) * memory);
  };
  const Term taken = opening(0, states[1]);
  const Term kept = couples_gates ? 1 - taken : opening(2, states[1]);
  const Term memory = kept * states[1] + taken * cell.activations[1](cell.gate(sums, 3));
  return {opening(1, memory) * cell.activations[2](memory), memory};
}

/// The gates are those of update, reset and the new state.
Terms gru_step(const Cell& cell, const Term& input, const Terms& states, bool resets_last) {
  const Term& hidden = states[0];
  const auto gates = [&](int first, int end) {
    Cell part = cell;
    for (Term* each : {&part.recurrence, &part.recurrence_bias}) {
      if (!each->is_none()) *each = slice(*each, -1, cell.width * first, cell.width * end);
    }
    return part;
  };
  const Term sums = recur(resets_last ? cell : gates(0, 2), hidden);
  const Term update = cell.activations[0](cell.gate(input, 0) + cell.gate(sums, 0));
  const Term reset = cell.activations[0](cell.gate(input, 1) + cell.gate(sums, 1));
  const Term recalled =
      resets_last ? reset * cell.gate(sums, 2) : recur(gates(2, 3), reset * hidden);
  return {(1 - update) * cell.activations[1](cell.gate(input, 2) + recalled) + update * hidden};
}

class RecurrentLayer {
 public:
  /// `usual` are the activations that one direction has by default.
  RecurrentLayer(Operation& op, int states, const std::vector<std::string_view>& usual,
                 CellStep step)
      : op_(op),
        step_(std::move(step)),
        states_(states),
        direction_(op.choice("direction", {"forward", "reverse", "bidirectional"})),
        directions_(direction_ == kBoth ? 2 : 1),
        is_batch_first_(op.flag("layout")),
        x_(time_first(op.input(0))) {
    op.ignore("hidden_size");
    std::vector<std::string_view> names = op.texts("activations");
    for (int index = 0; !op.has("activations") && index < directions_; ++index)
      append(names, usual);
    require(names.size() >= usual.size() * directions_, "it has too few activations");
    names.resize(usual.size() * directions_);
    alphas_ = op.reals("activation_alpha");
    betas_ = op.reals("activation_beta");
    activations_ = mapped(names, [&](std::string_view name) { return activation(name); });
  }

  Terms run() {
    std::vector<Terms> parts(1 + states_);
    for (int index = 0; index < directions_; ++index) {
      const Terms own = run_direction(index);
      for (size_t output = 0; output < parts.size(); ++output) parts[output].push_back(own[output]);
    }
    const Term steps = aten("stack", parts[0], 1).knowing(x_.dtype(), 4);
    Terms results{is_batch_first_ ? aten("permute", steps, Dims{2, 0, 1, 3}) : steps};
    for (int state = 1; state <= states_; ++state)
      results.push_back(time_first(aten("stack", parts[state], 0)));
    return results;
  }

 private:
  enum Direction : uint8_t { kForward, kReverse, kBoth };

  Term time_first(const Term& x) const { return is_batch_first_ ? aten("transpose", x, 0, 1) : x; }

  /// The lists of parameters have one for each activation that takes it.
  static double next(std::vector<float>& parameters, double otherwise) {
    if (parameters.empty()) return otherwise;
    const double first = parameters.front();
    parameters.erase(parameters.begin());
    return first;
  }

  Activation activation(std::string_view name) {
    using X = const Term&;
    if (name == "Sigmoid") return [](X x) { return aten("sigmoid", x); };
    if (name == "Tanh") return [](X x) { return aten("tanh", x); };
    if (name == "Relu") return [](X x) { return aten("relu", x); };
    require<Unsupported>(name == "HardSigmoid", "its activation '{}' is not supported", name);
    return [alpha = next(alphas_, 0.2), beta = next(betas_, 0.5)](X x) {
      return aten("clamp", x * alpha + beta, 0, 1);
    };
  }

  Term part_of(size_t input, int direction) {
    const Term all = op_.optional_input(input);
    return all.is_none() ? all : select(all, 0, direction);
  }

  /// Returns the outputs of all steps, and then the last states.
  Terms run_direction(int index) {
    const Term recurrence = aten("t", select(op_.input(2), 0, index));
    const size_t count = activations_.size() / directions_;
    Cell cell{size(recurrence, 0),
              recurrence,
              Term(),
              states_ > 1 ? part_of(7, index) : Term(),
              {activations_.begin() + index * count, activations_.begin() + (index + 1) * count}};
    Term inputs = aten("matmul", x_, aten("t", select(op_.input(1), 0, index)));
    if (const Term biases = part_of(3, index); !biases.is_none()) {
      inputs = inputs + slice(biases, 0, 0, size(recurrence, 1));
      cell.recurrence_bias = slice(biases, 0, size(recurrence, 1), INT64_MAX);
    }
    Terms first;
    for (int state = 0; state < states_; ++state) {
      const Term given = op_.optional_input(5 + state);
      first.push_back(given.is_none() ? full(Terms{size(x_, 1), cell.width}, 0, x_.dtype())
                                      : aten("contiguous", select(time_first(given), 0, index)));
    }
    return run_steps(cell, inputs, first, direction_ == kReverse || index == 1);
  }

  /// Past its length, a sequence keeps its states and gives zeros.
  Terms run_steps(const Cell& cell, const Term& inputs, const Terms& first, bool is_reversed) {
    const Term steps = size(x_, 0);
    const Term lengths = op_.optional_input(4);
    const Term outputs = sequence_of({});
    const Terms last = NodeEmitter::current().loop(
        steps, true, first, [&](const Term& count, const Terms& states) {
          const Term time = is_reversed ? steps - 1 - count : count;
          Terms next = step_(cell, select(inputs, 0, time), states);
          Term output = next[0];
          if (!lengths.is_none()) {
            const Term is_live = aten("unsqueeze", aten("gt", lengths, time), 1);
            output = aten("where", is_live, output, 0);
            for (int state = 0; state < states_; ++state)
              next[state] = aten("where", is_live, next[state], states[state]);
          }
          with_effect("append", outputs, output);
          return joined({true}, next);
        });
    const Term stacked = aten("stack", outputs, 0).knowing(x_.dtype(), 3);
    return joined({is_reversed ? aten("flip", stacked, Dims{0}) : stacked}, last);
  }

  Operation& op_;
  CellStep step_;
  int states_;
  int64_t direction_;
  int directions_;
  bool is_batch_first_;
  Term x_;
  std::vector<float> alphas_;
  std::vector<float> betas_;
  std::vector<Activation> activations_;
};

Term lstm(Operation& op) {
  const auto step = [couples = op.flag("input_forget")](const auto&... operands) {
    return lstm_step(operands..., couples);
  };
  return RecurrentLayer(op, 2, {"Sigmoid", "Tanh", "Tanh"}, step).run();
}

Term gru(Operation& op) {
  const auto step = [resets_last = op.flag("linear_before_reset")](const auto&... operands) {
    return gru_step(operands..., resets_last);
  };
  return RecurrentLayer(op, 1, {"Sigmoid", "Tanh"}, step).run();
}

}  // namespace

void add_recurrent(Translations& table) {
  table.add(
      "RNN", [](Operation& op) { return RecurrentLayer(op, 1, {"Tanh"}, plain_step).run(); },
      Translations::kWidens);
  table.add("LSTM", lstm, Translations::kWidens);
  table.add("GRU", gru, Translations::kWidens);
}

}  // namespace fuseline::onnx
