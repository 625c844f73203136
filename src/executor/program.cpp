#include "executor/program.h"

#include <atomic>
#include <chrono>
#include <mutex>

#include "executor/executable.h"
#include "ir/arguments.h"
#include "ops/state.h"
#include "passes/alias_analysis.h"
#include "support/ranges.h"

namespace fuseline {

struct Program::State {
  /// Plans form a list, newest first, that only grows. So calls can search it without a lock.
  struct Entry {
    Executable executable;
    Entry* older;
  };

  ~State() {
    for (const Entry* entry = newest; entry;) delete std::exchange(entry, entry->older);
  }

  const Executable* find(const std::vector<Datum>& arguments, Binding& binding) {
    const Executable* recent = last.load(std::memory_order_acquire);
    if (recent && recent->signature().match(arguments, binding)) return recent;
    for (const Entry* entry = newest; entry; entry = entry->older) {
      if (entry->executable.signature().match(arguments, binding)) return &entry->executable;
    }
    return nullptr;
  }

  const Executable* find_or_compile(const std::vector<Datum>& arguments, Binding& binding) {
    if (const Executable* found = find(arguments, binding)) return found;
    const std::lock_guard lock(compiling);
    if (const Executable* found = find(arguments, binding)) return found;

    const auto start = std::chrono::steady_clock::now();
    newest = new Entry{{source, arguments, machine}, newest};
    compile_seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    ++compilations;
    const Executable* made = find(arguments, binding);
    require<InternalError>(made != nullptr, "a plan does not match the call that it was made for");
    return made;
  }

  /// Calls `use` with the plan for `arguments`.
  template <class Use>
  auto with_plan(const std::vector<Datum>& arguments, Use use) {
    // Its vectors keep their memory from call to call.
    thread_local Binding binding;
    std::vector<Datum> conformed;
    const Executable* executable = find(arguments, binding);
    if (!executable || has_derived_sizes) {
      conformed = conform_arguments(source, arguments);
      executable = find_or_compile(conformed, binding);
    }
    last.store(executable, std::memory_order_release);
    arena_bytes.store(executable->arena_bytes(binding), std::memory_order_relaxed);
    return use(*executable, binding);
  }

  Graph source;
  codegen::Machine machine = codegen::Machine::host();
  int threads = 1;
  bool has_derived_sizes = false;
  BufferPool arenas{0, SIZE_MAX / 2};

  std::mutex compiling;
  std::atomic<Entry*> newest = nullptr;
  std::atomic<const Executable*> last = nullptr;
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

  // A signature does not see that a size such as `2*n` must follow its symbol.
  for (const Value* input : graph.inputs()) {
    for (const std::optional<IntExpr>& size :
         input->type.details().sizes.value_or(PartialShape())) {
      state_->has_derived_sizes |= size && !size->is_constant() && !size->atom();
    }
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

Graph Program::graph() const {
  const Executable* last = state_->last;
  return (last ? last->graph() : state_->source).clone();
}

Stats Program::stats() const {
  const Executable* last = state_->last;
  return {last ? last->kernels() : 0, state_->arena_bytes, state_->compilations,
          state_->compile_seconds};
}

Profile Program::profile(const std::vector<Datum>& arguments, double seconds) const {
  return state_->with_plan(arguments, [&](const Executable& executable, const Binding& binding) {
    return executable.profile(binding, state_->machine, seconds);
  });
}

void Program::replay_passes(const std::vector<Datum>& arguments,
                            const passes::Watcher& watcher) const {
  const Graph& source = state_->source;
  const Lowering replayed(source, conform_arguments(source, arguments), state_->machine.target,
                          watcher);
}

Program compile(const Graph& graph, const std::vector<Datum>& example_inputs,
                const Options& options) {
  Program program(graph, options);
  program.prepare(example_inputs);
  return program;
}

}  // namespace fuseline
