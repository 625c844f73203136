#include "fuseline/executor/program.h"

#include "executor/function.h"
#include "executor/variables.h"
#include "fuseline/support/ranges.h"
#include "ops/state.h"
#include "passes/alias_analysis.h"

namespace fuseline {
namespace {

/// `type`, with symbols that belong to no plan.
Type unbound(const Type& type) {
  if (type.is(Type::Kind::kTuple)) return Type::tuple(mapped(type.elements(), unbound));
  if (!type.is(Type::Kind::kTensor)) return type;
  TensorType details = type.details();
  for (std::optional<PartialShape>* shape : {&details.sizes, &details.strides}) {
    if (!*shape) continue;
    for (std::optional<IntExpr>& size : **shape) {
      if (size)
        size = size->substitute([](const Atom& atom) { return IntExpr::symbol(atom.name); });
    }
  }
  return Type::tensor(std::move(details));
}

Graph own_copy(const Graph& graph, const Options& options) {
  graph.lint();
  // What stands in a block may vanish when it is specialised.
  if (!options.fallback &&
      !any_of(graph.nodes(), [](const Node* node) { return !node->blocks().empty(); }))
    require_known_operators(graph);
  Graph copy = graph.clone();
  if (!options.shares_state && writes(graph)) {
    const AliasAnalysis aliases(copy);
    copy_state(copy, [&](const Value* value) { return aliases.may_be_written(value); });
  }
  return copy;
}

}  // namespace

struct Program::State {
  State(Graph graph, const Options& given)
      : context(given),
        options(given),
        observes_storage(fuseline::observes_storage(graph)),
        variables(graph),
        function(std::move(graph), context, Splitting::kAtNodes) {
    options.weights = context.backend.options.weights;
  }

  /// What runs a call with the plan that has been found for it.
  auto runner(CallContext& call) {
    return [&](const Executable& plan, Binding& binding, const std::vector<Datum>& arguments) {
      arena_bytes.store(plan.arena_bytes(binding), std::memory_order_relaxed);
      return plan.run(binding, arguments, call);
    };
  }

  std::vector<Datum> run(const std::vector<Datum>& given, CallContext call) {
    return function.run(given, call, runner(call));
  }

  /// Calls `use` with the plan for `given` and the variables, its binding, and all its arguments.
  template <class Use>
  auto with_plan(const std::vector<Datum>& given, Use use) {
    std::unique_lock lock(variables.mutex, std::defer_lock);
    if (!variables.empty()) lock.lock();
    const std::vector<Datum> all = variables.after(given);
    require<Unsupported>(!has_opaque(all),
                         "a call with tensors that only PyTorch can use has no plan");
    return function.with_plan(all, use);
  }

  ProgramContext context;
  Options options;
  bool observes_storage;
  Variables variables;
  Function function;
  std::atomic<int64_t> arena_bytes = 0;
};

Program::Program(const Graph& graph, const Options& options) {
  const ForkGuard guard;
  state_ = std::make_unique<State>(own_copy(graph, options), options);
}

Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

std::vector<Datum> Program::operator()(const std::vector<Datum>& arguments,
                                       const ChangeListener& listener) const {
  if (state_->variables.empty()) return state_->run(arguments, {listener});
  const std::lock_guard lock(state_->variables.mutex);
  std::vector<Datum> outputs = state_->run(state_->variables.after(arguments),
                                           {[&](const Tensor& before, const Tensor& now) {
                                             if (listener && belongs_to(before, arguments))
                                               listener(before, now);
                                           }});
  state_->variables.take_from(outputs, arguments);
  return outputs;
}

void Program::prepare(const std::vector<Datum>& arguments) const {
  if (has_opaque(arguments)) return;
  state_->with_plan(arguments,
                    [&](const Executable& plan, const Binding& binding, const std::vector<Datum>&) {
                      state_->arena_bytes = plan.arena_bytes(binding);
                    });
}

std::optional<std::vector<Datum>> Program::call_if_prepared(const std::vector<Datum>& arguments,
                                                            const ChangeListener& listener) const {
  if (!state_->variables.empty()) return std::nullopt;
  CallContext call{listener};
  return state_->function.with_existing_plan(arguments, state_->runner(call));
}

bool Program::observes_storage() const { return state_->observes_storage; }

Graph Program::source() const {
  const std::lock_guard lock(state_->variables.mutex);
  return state_->variables.empty() ? state_->function.source().clone()
                                   : state_->variables.present_graph();
}

Graph Program::graph() const {
  const PlanCache::Lease last = state_->function.last_plan();
  Graph graph = last ? last->graph().clone() : source();
  // Else a pass on the copy would add guards to a plan that is in use.
  for (Value* input : graph.inputs()) input->type = unbound(input->type);
  return graph;
}

const Options& Program::options() const { return state_->options; }

Stats Program::stats() const {
  Stats stats{0, state_->arena_bytes, state_->context.compilations, state_->context.seconds};
  if (const PlanCache::Lease last = state_->function.last_plan()) last->add_stats(stats);
  return stats;
}

Profile Program::profile(const std::vector<Datum>& arguments, double seconds) const {
  if (const Regions* regions = state_->function.for_opaque_values(arguments);
      regions && state_->variables.empty())
    return regions->profile(arguments, seconds);
  return state_->with_plan(arguments, [&](const Executable& plan, const Binding& binding,
                                          const std::vector<Datum>& all) {
    return plan.profile(binding, all, seconds);
  });
}

void Program::replay_passes(const std::vector<Datum>& arguments,
                            const passes::Watcher& watcher) const {
  state_->with_plan(arguments,
                    [&](const Executable& plan, const Binding&, const std::vector<Datum>& all) {
                      state_->function.replay(plan, all)(watcher);
                    });
}

Program compile(const Graph& graph, const std::vector<Datum>& example_inputs,
                const Options& options) {
  Program program(graph, options);
  program.prepare(example_inputs);
  return program;
}

}  // namespace fuseline
