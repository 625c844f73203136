#include "fuseline/interp/interpreter.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "interp/evaluator.h"
#include "ir/arguments.h"
#include "ops/operator.h"
#include "ops/state.h"
#include "support/fork.h"
#include "support/interrupt.h"

namespace fuseline {
namespace {

using Args = std::vector<Arg>;

class Interpreter {
 public:
  explicit Interpreter(const Graph& graph, RunWatcher* watcher = nullptr)
      : values_(graph.value_count()), reads_(graph.value_count()), watcher_(watcher) {}

  Args to_args(const std::vector<Datum>& data) {
    return Arg::from(Tuple{data}, evaluator_).items();
  }

  Args run(const Block& block, const Args& inputs) {
    define(block.inputs(), inputs);
    for (const Node* node : block.nodes()) {
      throw_if_interrupted();
      Args arguments = read(*node);
      if (node->kind == kIf) {
        define(node->outputs(), run(*node->blocks()[is_true(arguments[0]) ? 0 : 1], {}));
      } else if (node->kind == kLoop) {
        define(node->outputs(), run_loop(*node->blocks()[0], arguments));
      } else {
        define(node->outputs(), call(*node, std::move(arguments)));
      }
    }
    return read(*block.tail());
  }

 private:
  static std::vector<Datum> to_data(const Args& args) {
    return mapped(args, interp::Evaluator::datum_of);
  }

  Args call(const Node& node, Args arguments) {
    if (!watcher_) return invoke(evaluator_, node, std::move(arguments));
    try {
      return invoke(evaluator_, node, arguments);
    } catch (const Unsupported&) {
      return to_args(watcher_->stand_in(node, to_data(arguments)));
    }
  }

  static bool is_true(const Arg& condition) { return condition.integer() != 0; }

  /// The arguments are the most iterations, the condition, and the carried values.
  Args run_loop(const Block& body, const Args& arguments) {
    const int64_t most = arguments[0].integer().constant_term();
    Args state(arguments.begin() + 1, arguments.end());
    for (int64_t iteration = 0; iteration < most && is_true(state[0]); ++iteration) {
      throw_if_interrupted();
      state[0] = iteration;
      state = run(body, state);
    }
    return {state.begin() + 1, state.end()};
  }

  void define(const std::vector<Value*>& values, const Args& results) {
    for (size_t index = 0; index < values.size(); ++index) {
      values_[values[index]->id()] = results[index];
      reads_[values[index]->id()] = 0;
      if (watcher_) watcher_->defined(*values[index], interp::Evaluator::datum_of(results[index]));
    }
  }

  /// A value is let go after its last use, if all its uses are in its own block.
  Args read(const Node& node) {
    Args arguments = mapped(node.inputs(), [&](const Value* value) {
      const bool is_last =
          node.owner() == value->node()->owner() && ++reads_[value->id()] == value->uses().size();
      return is_last ? std::exchange(values_[value->id()], {}) : values_[value->id()];
    });
    if (watcher_) watcher_->before(node, to_data(arguments));
    return arguments;
  }

  interp::Evaluator evaluator_;
  Args values_;
  std::vector<size_t> reads_;
  RunWatcher* watcher_;
};

/// The tensors among `args` and within them, as the same objects.
Args tensors_in(const Args& args) {
  Args tensors;
  for (const Arg& arg : args) {
    if (arg.is<Sym>()) tensors.push_back(arg);
    if (arg.is_sequence()) append(tensors, tensors_in(arg.items()));
  }
  return tensors;
}

}  // namespace

std::vector<Datum> interpret(const Graph& source, const std::vector<Datum>& arguments,
                             std::vector<ReshapedArgument>* reshaped) {
  const ForkGuard guard;
  source.lint();
  require_known_operators(source);
  const Graph graph = source.clone();
  if (writes(graph)) copy_state(graph, [](const Value*) { return true; });

  const std::vector<Tensor> constants = constants_of(graph);
  Interpreter interpreter(graph);
  const Args inputs = interpreter.to_args(conform_arguments(graph, arguments));
  const Args tensors = tensors_in(inputs);
  const Args outputs = interpreter.run(graph.body(), inputs);
  for (const Arg& tensor : tensors) {
    const Sym& now = tensor.tensor();
    if (reshaped && now.layout() != now.storage().layout)
      reshaped->push_back({now.storage().tensor, interp::Evaluator::tensor_of(now)});
  }
  return mapped(outputs, [&](const Arg& output) {
    return detached(interp::Evaluator::datum_of(output), constants);
  });
}

void watch(const Graph& graph, const std::vector<Datum>& arguments, RunWatcher& watcher) {
  Interpreter interpreter(graph, &watcher);
  interpreter.run(graph.body(), interpreter.to_args(conform_arguments(graph, arguments)));
}

}  // namespace fuseline
