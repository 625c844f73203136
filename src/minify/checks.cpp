#include "fuseline/minify/checks.h"

#include <cmath>

#include "executor/lowering.h"
#include "fuseline/interp/interpreter.h"
#include "fuseline/passes/passes.h"
#include "fuseline/passes/pipeline.h"
#include "inspect/observe.h"
#include "ir/arguments.h"
#include "minify/host.h"
#include "ops/operator.h"
#include "ops/seed.h"
#include "passes/decompose.h"
#include "passes/primitive_passes.h"
#include "tensor/guards.h"

namespace fuseline::minify {
namespace {

using Data = std::vector<Datum>;

/// `optimize` is all of those that are listed before it.
std::vector<passes::Pass<Graph>> with_own_passes(std::vector<passes::Pass<Graph>> all) {
  for (const passes::PassSummary& pass : passes::summaries()) {
    all.push_back(passes::named(pass.name));
    if (pass.name == "optimize") break;
  }
  return all;
}

bool has_nan(const Datum& datum) {
  bool found = false;
  for_each_leaf(datum, [&](const Datum& leaf, const std::string&) {
    if (leaf.is<double>()) found |= std::isnan(leaf.as<double>());
    if (!leaf.is<Tensor>()) return;
    found |=
        any_of(leaf.as<Tensor>().values(), [](const Scalar& x) { return std::isnan(x.real()); });
  });
  return found;
}

Verdict first_nan(const Case& example, InterpreterHost host) {
  if (any_of(givens(example), [](const Given& given) { return has_nan(given.leaf); }))
    return std::nullopt;
  Verdict verdict;
  host.on_result = [&](const Value& value, const Datum& contents) {
    if (!verdict && value.node()->kind != kConstant && has_nan(contents))
      verdict = fmt::format("the first NaN comes from {}", value.node()->kind);
  };
  host.trace(example.clone());
  return verdict;
}

/// Interprets the graph of primitives after `count` of its passes. Nothing unless the arguments are
/// plain enough to be its own.
std::optional<Observation> observe_primitives(const Graph& graph, const Data& inputs, size_t count,
                                              uint64_t seed) {
  const auto is_plain = [](const Datum& input) {
    return input.is<Tensor>() && Layout::of(input.as<Tensor>()).dense_order();
  };
  if (has_blocks(graph) || !all_of(inputs, is_plain) || shares_memory(inputs)) return std::nullopt;

  bool has_control = false;  // An operator may bring some, and the interpreter lacks it.
  const auto run = [&](Data memory) {
    Decomposer decomposer;
    const std::vector<Arg> results =
        decomposer.run(graph, mapped(memory, [&](const Datum& input) {
                         const auto& tensor = input.as<Tensor>();
                         return Arg(decomposer.tensor_input(tensor.dtype(), Layout::of(tensor)));
                       }));
    has_control = decomposer.has_control;
    if (has_control) return Data();
    for (size_t index = 0; index < count; ++index)
      passes::kPrimitivePasses[index].run(decomposer.primitives);
    if (decomposer.needs_seed())
      memory.emplace_back(Tensor::from(DType::kInt64, {}, {next_seed()}));
    append(memory, interpret(decomposer.primitives, memory));
    const auto view = [&](const Sym& result) {
      const Layout& layout = result.layout();
      return memory.at(decomposer.place_of(result))
          .as<Tensor>()
          .view(pin(layout.sizes), pin(layout.strides), pin(layout.offset));
    };
    const auto size = [](const IntExpr& value) { return pin(value); };
    return mapped(results, [&](const Arg& result) { return result.to_datum(view, size); });
  };
  Observation seen = observe(run, inputs, seed);
  return has_control ? std::nullopt : std::optional(std::move(seen));
}

/// Compiles up to a stage of the back end. What that leaves cannot be run, so it can only be blamed
/// for an error, a crash or a hang.
void compile_until(std::string_view stage, const Graph& graph, const Data& inputs,
                   const Options& options) {
  try {
    passes::run_until(stage, [&](const passes::Watcher& watcher) {
      Lowering(graph, conform_arguments(graph, inputs))
          .compile(Backend(options), codegen::Format::kObjectPerKernel, watcher);
    });
  } catch (const Undecided&) {
    return;  // A program would be split here, and not fail.
  }
}

/// What the case gives after the stages that `check` asks for.
Observation observe_stages(const Check& check, const Case& example) {
  Graph graph = example.graph.clone();
  const std::vector<passes::Pass<Graph>> all = with_own_passes(check.passes);
  const size_t count =
      std::min(check.stop_after.value_or(check.passes.size()), check.stages().size());
  for (size_t index = 0; index < std::min(count, all.size()); ++index) {
    // The compiler's passes see the arguments' types.
    for (size_t input = 0; index == check.passes.size() && input < example.inputs.size(); ++input) {
      if (example.inputs[input].is<Tensor>())
        graph.inputs()[input]->type = Type::of(example.inputs[input]);
    }
    all[index].run(graph);
    graph.lint();
  }

  const size_t primitive_passes = std::size(passes::kPrimitivePasses);
  if (count > all.size() + 1 + primitive_passes && !has_blocks(graph))
    compile_until(check.stages()[count - 1], graph, example.inputs, check.options);
  if (count > all.size()) {
    const size_t taken = std::min(count - all.size() - 1, primitive_passes);
    if (auto seen = observe_primitives(graph, example.inputs, taken, check.seed))
      return *std::move(seen);
  }
  if (check.stop_after || has_blocks(graph)) return observe(graph, example.inputs, check.seed);
  const Program program(graph, check.options);
  return observe([&](const Data& inputs) { return program(inputs); }, example.inputs, check.seed);
}

}  // namespace

Symptom find_symptom(std::string_view name) {
  const auto found = std::ranges::find(kSymptoms, name);
  require(found != kSymptoms.end(), "there is no test '{}'; the built-in ones are: {}", name,
          join(kSymptoms, std::identity()));
  return static_cast<Symptom>(found - kSymptoms.begin());
}

std::vector<std::string> Check::stages() const {
  auto names = mapped(with_own_passes(passes), [](const auto& pass) { return pass.name; });
  names.emplace_back("decompose");
  for (const passes::PrimitivePass& pass : passes::kPrimitivePasses)
    names.push_back(pass.name + std::string(contains(names, pass.name) ? " of primitives" : ""));
  names.insert(names.end(), std::begin(kBackendStages), std::end(kBackendStages));
  return names;
}

Verdict Check::operator()(const Case& example) const {
  if (symptom == Symptom::kNan) {
    InterpreterHost tracer = host ? *host : InterpreterHost();
    tracer.seed = seed;
    return first_nan(example, tracer);
  }
  std::optional<Observation> expected;
  try {
    if (symptom == Symptom::kMismatch) expected = observe(example.graph, example.inputs, seed);
  } catch (const Error&) {
    return std::nullopt;  // There is nothing to compare with.
  }
  try {
    const Observation actual = observe_stages(*this, example);
    const std::string difference = expected ? mismatch(actual, *expected) : "";
    if (difference.empty()) return std::nullopt;
    return "the results differ from the interpreter's\n  " + difference;
  } catch (const Error& error) {
    return fmt::format("error: {}", error.what());
  }
}

Test Check::narrowed(Test test) const {
  if (symptom == Symptom::kMismatch || symptom == Symptom::kNan) return test;
  const std::string start =
      symptom == Symptom::kException ? "error" : kSymptoms[static_cast<int>(symptom)];
  return [=](const std::vector<const Case*>& cases) {
    return mapped(test(cases), [&](const Verdict& verdict) {
      return verdict && verdict->starts_with(start) ? verdict : std::nullopt;
    });
  };
}

std::string Check::first_faulty_pass(const Case& example,
                                     const std::function<Test(const Check&)>& test_for) const {
  if (symptom == Symptom::kNan) return "";
  const std::vector<std::string> names = stages();
  Check partial = *this;
  for (size_t count = 0; count <= names.size(); ++count) {
    partial.stop_after = count;
    if (narrowed(test_for(partial))({&example})[0]) return count == 0 ? "" : names[count - 1];
  }
  return "the back end";
}

}  // namespace fuseline::minify
