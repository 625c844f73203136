// Recurrent cells and layers. A layer projects its inputs of all steps in one matmul, so that a
// step is left with the matmul of the state, and the gates.

#include "ops/compose.h"
#include "ops/families/axes.h"

namespace fuseline::ops {
namespace {

using OptionalSym = std::optional<Sym>;

/// What a cell carries from step to step: its output, and for an LSTM also its memory.
using State = std::vector<Sym>;

/// A longer sequence, or one of a dynamic length, is a loop in the plan.
constexpr int64_t kMostUnrolledSteps = 8;

enum class Kind : uint8_t { kTanh, kRelu, kGru, kLstm };

constexpr int64_t count_gates(Kind kind) {
  return kind == Kind::kLstm ? 4 : (kind == Kind::kGru ? 3 : 1);
}

/// `x` times the transpose of `weight`, plus `bias`, in the dtype of the computation.
Sym project(const Sym& x, const Sym& weight, const OptionalSym& bias) {
  require(weight.rank() == 2, "a weight must have two dimensions");
  const Sym product = matmul(x, weight.transpose(0, 1));
  require(!bias || (bias->dtype() == x.dtype() && decide_equal(bias->sizes(), {weight.size(0)})),
          "a bias must have the input's dtype, and an element for each row of its weight");
  return bias ? product + bias->widened() : product;
}

struct Cell {
  Kind kind;
  Sym input_weight;
  Sym state_weight;
  OptionalSym input_bias;
  OptionalSym state_bias;
  OptionalSym output_weight;  ///< An LSTM may project its output.

  Sym project_input(const Sym& x) const {
    require(is_floating(x.dtype()), "it needs a floating-point tensor, not {}", name_of(x.dtype()));
    return project(x, input_weight, input_bias);
  }

  /// The next state, given one step's projected input as `[batch, gates * width]`.
  State step(const Sym& input, const State& state) const {
    const DType dtype = input_weight.dtype();
    const IntExpr width = state.back().size(-1);
    const Sym carried = project(state[0], state_weight, state_bias);
    const Shape sizes{input.size(0), width * count_gates(kind)};
    require(decide_equal(input.sizes(), sizes) && decide_equal(carried.sizes(), sizes) &&
                decide_equal(state.back().sizes(), {sizes[0], width}) &&
                state[0].dtype() == dtype && state.back().dtype() == dtype,
            "the input, the state and the weights do not suit each other");
    const auto part = [&](const Sym& gates, int64_t index) {
      return gates.narrow(1, width * index, width);
    };

    if (kind == Kind::kGru) {
      const Sym reset = sigmoid(part(carried, 0) + part(input, 0));
      const Sym keep = sigmoid(part(carried, 1) + part(input, 1));
      const Sym candidate = tanh(part(input, 2) + part(carried, 2) * reset);
      return {((state[0].widened() - candidate) * keep + candidate).to(dtype)};
    }
    const Sym gates = carried + input;
    if (kind != Kind::kLstm)
      return {(kind == Kind::kTanh ? tanh(gates) : larger(0, gates)).to(dtype)};

    const Sym memory = sigmoid(part(gates, 1)) * state[1].widened() +
                       sigmoid(part(gates, 0)) * tanh(part(gates, 2));
    const Sym output = (sigmoid(part(gates, 3)) * tanh(memory)).to(dtype);
    return {output_weight ? project(output, *output_weight, {}).to(dtype) : output,
            memory.to(dtype)};
  }
};

State state_of(const Arg& given, Kind kind) {
  if (kind != Kind::kLstm) return {given.tensor()};
  require(given.items().size() == 2, "an LSTM needs two tensors of state");
  return {given.items()[0].tensor(), given.items()[1].tensor()};
}

Arg as_results(const std::vector<Sym>& tensors) {
  return tensors.size() == 1 ? Arg(tensors[0]) : Arg::tuple({tensors.begin(), tensors.end()});
}

template <Kind kind>
Arg one_step(const Sym& x, const Arg& state, const Sym& input_weight, const Sym& state_weight,
             const OptionalSym& input_bias, const OptionalSym& state_bias) {
  const Cell cell{kind, input_weight, state_weight, input_bias, state_bias};
  return as_results(cell.step(cell.project_input(x), state_of(state, kind)));
}

/// Runs `cell` over `x`, which is `[steps, batch, features]`, writes each step's output into
/// `outputs`, and returns the last state. A sequence keeps its state where it is not `running`.
State sweep(const Cell& cell, const Sym& x, State state, const Sym& outputs, bool is_reversed,
            const OptionalSym& running) {
  const IntExpr steps = x.size(0);
  require(decide_less(0, steps), "the sequence must not be empty");
  const Sym inputs = cell.project_input(x);
  const auto advance = [&](const IntExpr& done) {
    const IntExpr time = is_reversed ? steps - 1 - done : done;
    State next = cell.step(slice_at(inputs, 0, time), state);
    for (size_t part = 0; running && part < state.size(); ++part)
      next[part] = where(slice_at(*running, 0, time).unsqueeze(1), next[part], state[part]);
    write(slice_at(outputs, 0, time), next[0]);
    return next;
  };
  if (steps.is_constant() && pin(steps) <= kMostUnrolledSteps) {
    for (int64_t done = 0; done < pin(steps); ++done) state = advance(done);
    return state;
  }

  for (Sym& part : state) {
    part = part.copy(part.dtype(), Layout::row_major(part.sizes()));
    part.storage().literal.reset();
  }
  x.tracer().loop(steps, [&](const IntExpr& done) {
    const State next = advance(done);
    for (size_t part = 0; part < state.size(); ++part) write(state[part], next[part]);
  });
  return state;
}

Sym room_for_outputs(const Sym& x, const IntExpr& width) {
  return x.like(0).copy(x.dtype(), Layout::row_major({x.size(0), x.size(1), width}));
}

/// Layers on top of each other, each of one or two cells.
struct Stack {
  Kind kind;
  std::vector<Sym> parameters;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool is_bidirectional;

  int64_t directions() const { return is_bidirectional ? 2 : 1; }

  Cell cell(int64_t index) const {
    const int64_t usual = has_biases ? 4 : 2;
    const int64_t each = std::ssize(parameters) / (layers * directions());
    require(each * layers * directions() == std::ssize(parameters) &&
                (each == usual || (kind == Kind::kLstm && each == usual + 1)),
            "{} weights do not suit {} layers", parameters.size(), layers);
    const auto own = parameters.begin() + index * each;
    const auto optional = [&](bool is_there, int64_t place) {
      return is_there ? OptionalSym(own[place]) : std::nullopt;
    };
    return {kind,
            own[0],
            own[1],
            optional(has_biases, 2),
            optional(has_biases, 3),
            optional(each > usual, usual)};
  }

  /// The outputs of the last layer, and then the last states of all cells.
  std::vector<Sym> run(Sym x, const State& first, const OptionalSym& running) const {
    require(x.rank() == 3 && layers > 0 && layers <= std::ssize(parameters),
            "it needs an input of three dimensions, and weights for at least one layer");
    for (const Sym& part : first) {
      require(part.rank() == 3 && decide_equal(part.size(0), layers * directions()),
              "it needs a matrix of state for each of {} cells", layers * directions());
    }

    const IntExpr width = first[0].size(2);
    std::vector<std::vector<Sym>> last(first.size());
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer > 0 && dropout != 0) x = aten("dropout", x, dropout, true);
      const Sym outputs = room_for_outputs(x, width * directions());
      for (int64_t direction = 0; direction < directions(); ++direction) {
        const int64_t index = layer * directions() + direction;
        const State state =
            sweep(cell(index), x,
                  mapped(first, [&](const Sym& part) { return slice_at(part, 0, index); }),
                  outputs.narrow(2, width * direction, width), direction == 1, running);
        for (size_t part = 0; part < state.size(); ++part)
          last[part].push_back(state[part].unsqueeze(0));
      }
      x = outputs;
    }

    std::vector<Sym> results{x};
    for (const std::vector<Sym>& parts : last) results.push_back(concatenate(parts, 0));
    return results;
  }
};

template <Kind kind>
Arg over_batch(const Sym& x, const Arg& state, const std::vector<Sym>& parameters, bool has_biases,
               int64_t layers, double dropout, bool trains, bool is_bidirectional,
               bool has_batch_first) {
  const Stack stack{kind, parameters, has_biases, layers, trains ? dropout : 0, is_bidirectional};
  const auto turned = [&](const Sym& y) { return has_batch_first ? y.transpose(0, 1) : y; };
  std::vector<Sym> results = stack.run(turned(x), state_of(state, kind), {});
  results[0] = turned(results[0]);
  return as_results(results);
}

/// Packed sequences have `counts` rows in each step. They are padded to a whole batch, so that no
/// size depends on the counts.
template <Kind kind>
Arg over_packed(const Sym& rows, const Sym& counts, const Arg& given_state,
                const std::vector<Sym>& parameters, bool has_biases, int64_t layers, double dropout,
                bool trains, bool is_bidirectional) {
  require(rows.rank() == 2 && counts.rank() == 1 && counts.dtype() == DType::kInt64,
          "it needs a matrix of rows, and an int64 vector of batch sizes");
  const Stack stack{kind, parameters, has_biases, layers, trains ? dropout : 0, is_bidirectional};
  const State state = state_of(given_state, kind);
  Tracer& tracer = rows.tracer();
  const Sym sequence = tracer.iota(state[0].size(1));
  const Sym running = sequence < counts.unsqueeze(1);
  const Sym row = (aten("cumsum", counts, 0) - counts).unsqueeze(1) + sequence;
  std::vector<Sym> results = stack.run(pick(rows, 0, where(running, row, 0)), state, running);

  // The padding goes to a row past the end.
  const Layout layout = Layout::row_major({rows.size(0) + 1, results[0].size(2)});
  const std::vector places{where(running, row, tracer.size(rows.size(0)))};
  results[0] = aten("index_put_", rows.like(0).copy(rows.dtype(), layout), places, results[0])
                   .narrow(0, 0, rows.size(0));
  return as_results(results);
}

/// One direction of one layer, as PyTorch's decompositions write an LSTM on a CPU.
Arg one_lstm_layer(Invocation& call, const Sym& x, const Sym& input_weight, const Sym& state_weight,
                   const Sym& input_bias, const Sym& state_bias, const Sym& output,
                   const Sym& memory, bool is_reversed, const Dims& counts, int64_t mode,
                   const IntExpr& width, const Arg& /*layers*/, bool has_biases) {
  require<Unsupported>(mode == 2 && counts.empty() && call.arguments.back().integer() == 0,
                       "only an LSTM that neither trains nor is packed is supported");
  require(x.rank() == 3, "the input needs three dimensions");
  Cell cell{Kind::kLstm, input_weight, state_weight, input_bias, state_bias};
  if (!has_biases) cell.input_bias = cell.state_bias = std::nullopt;
  const Shape sizes{x.size(1), width};
  const Sym outputs = room_for_outputs(x, width);
  const State last =
      sweep(cell, x, {output.reshape(sizes), memory.reshape(sizes)}, outputs, is_reversed, {});
  return Arg::tuple({outputs, last[0].reshape(output.sizes()), last[1].reshape(memory.sizes()),
                     x.like(0).copy(DType::kUInt8, Layout::row_major({0}))});
}

template <Kind kind>
void add_kind(Table& table, const std::string& name) {
  const bool is_lstm = kind == Kind::kLstm;
  const std::string_view state = is_lstm ? "Tensor[] hx" : "Tensor hx";
  table.add(fmt::format("{}_cell(Tensor input, {}, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, "
                        "Tensor? b_hh=None) -> {}",
                        name, state, is_lstm ? "(Tensor, Tensor)" : "Tensor"),
            one_step<kind>);

  const auto layers = [&](std::string_view start, std::string_view end) {
    return fmt::format(
        "{}.{}, {}, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, "
        "bool bidirectional{}) -> (Tensor, Tensor{})",
        name, start, state, end, is_lstm ? ", Tensor" : "");
  };
  table.add(layers("input(Tensor input", ", bool batch_first"), over_batch<kind>);
  table.add(layers("data(Tensor data, Tensor batch_sizes", ""), over_packed<kind>);
  table.mark_draws(name, "dropout");
}

}  // namespace

void add_recurrent(Table& table) {
  add_kind<Kind::kTanh>(table, "aten::rnn_tanh");
  add_kind<Kind::kRelu>(table, "aten::rnn_relu");
  add_kind<Kind::kGru>(table, "aten::gru");
  add_kind<Kind::kLstm>(table, "aten::lstm");
  table.add(
      "aten::mkldnn_rnn_layer(Tensor input, Tensor weight0, Tensor weight1, Tensor weight2, "
      "Tensor weight3, Tensor hx_, Tensor cx_, bool reverse, int[] batch_sizes, int mode, "
      "int hidden_size, int num_layers, bool has_biases, bool bidirectional, bool batch_first, "
      "bool train) -> (Tensor, Tensor, Tensor, Tensor)",
      one_lstm_layer);
}

}  // namespace fuseline::ops
