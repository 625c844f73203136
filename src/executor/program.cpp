#include "executor/program.h"

#include <atomic>
#include <chrono>
#include <mutex>

#include "executor/plan_cache.h"
#include "ir/arguments.h"
#include "ops/state.h"
#include "passes/alias_analysis.h"
#include "support/log.h"
#include "support/ranges.h"

namespace fuseline {
namespace {

/// Its vectors keep their memory from call to call.
thread_local Binding scratch;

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

}  // namespace

struct Program::State {
  void log_miss(const std::vector<Datum>& arguments) {
    if (!is_logging()) return;
    std::string reasons;
    plans.for_each([&](const Executable& plan) {
      reasons += "\n  a plan misses: " + plan.signature().mismatch(arguments);
    });
    log_line("compiling a plan" + reasons);
  }

  std::unique_ptr<Executable> compile(const std::vector<Datum>& arguments) {
    Variation seen = variation;
    seen.observe(arguments);
    std::string obstacle;
    std::unique_ptr<Executable> executable;
    try {
      executable = std::make_unique<Executable>(source, arguments, machine, seen);
    } catch (const InternalError&) {
      throw;
    } catch (const Error& error) {
      obstacle = error.what();
    }
    if (!executable) {
      // If the call is wrong, the error now has its numbers in place of symbols.
      executable = std::make_unique<Executable>(source, arguments, machine, Variation::fixed());
      log_line("the plan has fixed sizes, because of " + obstacle);
    }
    variation = std::move(seen);
    return executable;
  }

  PlanCache::Lease find_or_compile(const std::vector<Datum>& arguments, Binding& binding) {
    if (PlanCache::Lease found = plans.find(arguments, binding)) return found;
    const std::lock_guard lock(compiling);
    if (PlanCache::Lease found = plans.find(arguments, binding)) return found;

    log_miss(arguments);
    const auto start = std::chrono::steady_clock::now();
    std::unique_ptr<Executable> made = compile(arguments);
    compile_seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    ++compilations;
    if (!made->signature().match(arguments, binding)) {
      fail<InternalError>("a plan does not match the call that it was made for: {}",
                          made->signature().mismatch(arguments));
    }
    return plans.add(std::move(made));
  }

  /// Calls `use` with the plan for `arguments`.
  template <class Use>
  auto with_plan(const std::vector<Datum>& arguments, Use use) {
    Binding& binding = scratch;
    std::vector<Datum> conformed;
    PlanCache::Lease plan = plans.find(arguments, binding);
    if (!plan) {
      conformed = conform_arguments(source, arguments);
      plan = find_or_compile(conformed, binding);
    }
    arena_bytes.store(plan->arena_bytes(binding), std::memory_order_relaxed);
    return use(*plan, binding);
  }

  Graph source;
  codegen::Machine machine = codegen::Machine::host();
  int threads = 1;
  BufferPool arenas{0, SIZE_MAX / 2};

  std::mutex compiling;
  Variation variation;  ///< Needs the lock.
  PlanCache plans;
  std::atomic<int64_t> arena_bytes = 0;
  std::atomic<int64_t> compilations = 0;
  std::atomic<double> compile_seconds = 0;
};

Program::Program(const Graph& graph, const Options& options) : state_(std::make_unique<State>()) {
  state_->threads = options.threads ? *options.threads : runtime::default_thread_count();
  require(state_->threads >= 1, "the number of threads must be at least 1, not {}",
          state_->threads);
  state_->machine.target.threads = state_->threads;
  state_->machine.target.exact = options.exact;
  graph.lint();
  require_compilable(graph);
  state_->source = graph.clone();
  if (!options.shares_state && writes(graph)) {
    AliasAnalysis aliases(state_->source);
    copy_state(state_->source, [&](const Value* value) { return aliases.may_be_written(value); });
  }
}

Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

std::vector<Datum> Program::operator()(const std::vector<Datum>& arguments,
                                       const ChangeListener& listener) const {
  return state_->with_plan(arguments, [&](const Executable& executable, Binding& binding) {
    return executable.run(binding, state_->threads, state_->arenas, listener);
  });
}

void Program::prepare(const std::vector<Datum>& arguments) const {
  state_->with_plan(arguments, [](const Executable&, const Binding&) {});
}

bool Program::is_prepared(const std::vector<Datum>& arguments) const {
  return static_cast<bool>(state_->plans.find(arguments, scratch));
}

Graph Program::graph() const {
  const PlanCache::Lease last = state_->plans.last();
  Graph graph = (last ? last->graph() : state_->source).clone();
  // Else a pass on the copy would add guards to a plan that is in use.
  for (Value* input : graph.inputs()) input->type = unbound(input->type);
  return graph;
}

const Graph& Program::source() const { return state_->source; }

Stats Program::stats() const {
  const PlanCache::Lease last = state_->plans.last();
  return {last ? last->kernels() : 0, state_->arena_bytes, state_->compilations,
          state_->compile_seconds, last ? last->weight_bytes() : 0};
}

Profile Program::profile(const std::vector<Datum>& arguments, double seconds) const {
  return state_->with_plan(arguments, [&](const Executable& executable, const Binding& binding) {
    return executable.profile(binding, state_->machine, seconds);
  });
}

void Program::replay_passes(const std::vector<Datum>& arguments,
                            const passes::Watcher& watcher) const {
  state_->with_plan(arguments, [&](const Executable& executable, const Binding&) {
    const Graph& source = state_->source;
    const Lowering replayed(source, conform_arguments(source, arguments), state_->machine.target,
                            executable.signature().variation(), watcher);
  });
}

Program compile(const Graph& graph, const std::vector<Datum>& example_inputs,
                const Options& options) {
  Program program(graph, options);
  program.prepare(example_inputs);
  return program;
}

}  // namespace fuseline
