// One call of a program that has been split. See `regions.h`.

#include <chrono>
#include <set>
#include <unordered_map>

#include "executor/function.h"
#include "executor/regions.h"
#include "fuseline/support/ranges.h"
#include "interp/evaluator.h"
#include "ops/state.h"
#include "passes/effects.h"
#include "support/fork.h"
#include "support/interrupt.h"

namespace fuseline {

class Regions::Call {
 public:
  Call(const Regions& regions, const std::vector<Datum>& arguments, CallContext& context)
      : regions_(regions), context_(context), values_(regions.graph_.value_count()) {
    for (size_t index = 0; index < arguments.size(); ++index) {
      values_[regions.graph_.inputs()[index]->id()] = arguments[index];
      if (context.listener) collect_tensors(arguments[index], arguments_);
    }
  }

  std::vector<Datum> run() {
    run(regions_.steps_);
    return mapped(regions_.graph_.outputs(), [&](const Value* output) {
      return detached(datum(output), regions_.constants_);
    });
  }

  /// If set, each region is also timed, and the state is left alone.
  Profile* profile = nullptr;
  double seconds = 0;

 private:
  /// Regions take and give data. The interpreter's form keeps the identity of containers.
  using Held = std::variant<std::monostate, Datum, Arg>;

  Held& held(const Value* value) {
    Held& place = values_[value->id()];
    if (place.index() != 0) return place;
    require(value->constant() != nullptr, "the constant %{} has no value", value->name);
    const bool is_state = profile && regions_.is_written_[value->id()];
    return place =
               is_state ? detached(*value->constant(), regions_.constants_) : *value->constant();
  }

  Datum datum(const Value* value) {
    const Held& place = held(value);
    const Datum* plain = std::get_if<Datum>(&place);
    return plain ? *plain : interp::Evaluator::datum_of(std::get<Arg>(place));
  }

  const Arg& arg(const Value* value) {
    Held& place = held(value);
    if (const Datum* plain = std::get_if<Datum>(&place)) place = Arg::from(*plain, evaluator_);
    return std::get<Arg>(place);
  }

  /// Both names must refer to one container from now on.
  Held passed(const Value* value) {
    return regions_.is_shared_[value->id()] ? Held(arg(value)) : held(value);
  }

  std::vector<Held> passed(const std::vector<Value*>& values, ptrdiff_t skipped = 0) {
    return mapped(std::vector(values.begin() + skipped, values.end()),
                  [&](const Value* value) { return passed(value); });
  }

  template <class Values, class Results>
  void define(const Values& values, Results results, size_t skipped = 0) {
    for (size_t index = 0; index < values.size(); ++index)
      values_[values[index]->id()] = std::move(results.at(index + skipped));
  }

  void run(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      switch (takes_opaque(step) ? Step::Kind::kForeign : step.kind) {
        case Step::Kind::kRegion:
          define(step.regions[0]->outputs, call(*step.regions[0], {}));
          break;
        case Step::Kind::kHost: interpret(*step.node); break;
        case Step::Kind::kOperator: run_operator(step); break;
        case Step::Kind::kForeign: fall_back(*step.node); break;
        case Step::Kind::kBlocks: step.node->kind == kIf ? run_if(step) : run_loop(step); break;
      }
      for (const Value* value : step.spent) values_[value->id()] = {};
    }
  }

  bool takes_opaque(const Step& step) {
    if (!regions_.program_.fallback ||
        (step.kind != Step::Kind::kHost && step.kind != Step::Kind::kOperator))
      return false;
    const auto is_opaque = [](const Arg& leaf) { return leaf.is<Opaque>(); };
    return !effects_of(*step.node).has(kMovesItems) &&
           any_of(step.node->inputs(), [&](const Value* input) {
             const Held& place = held(input);
             const Datum* plain = std::get_if<Datum>(&place);
             return plain ? has_opaque({*plain}) : std::get<Arg>(place).any_leaf(is_opaque);
           });
  }

  void run_if(const Step& step) {
    const size_t side = arg(step.node->inputs()[0]).integer() != 0 ? 0 : 1;
    run(step.blocks[side]);
    define(step.node->outputs(), passed(step.node->blocks()[side]->outputs()));
  }

  void run_loop(const Step& step) {
    const Block& body = *step.node->blocks()[0];
    const int64_t iterations = arg(step.node->inputs()[0]).integer().constant_term();
    bool goes_on = arg(step.node->inputs()[1]).integer() != 0;
    std::vector<Held> state = passed(step.node->inputs(), 1);
    for (int64_t iteration = 0; iteration < iterations && goes_on; ++iteration) {
      throw_if_interrupted();
      state[0] = Datum(iteration);
      define(body.inputs(), std::move(state));
      run(step.blocks[0]);
      goes_on = arg(body.outputs()[0]).integer() != 0;
      state = passed(body.outputs());
    }
    define(step.node->outputs(), std::move(state), 1);
  }

  std::vector<Datum> call(const Region& region, const std::vector<Datum>& answers) {
    CallContext inner{
        [&](const Tensor& before, const Tensor& now) { note_change(region, before, now); },
        context_.seed};
    auto given = mapped(region.inputs, [&](const Value* input) { return datum(input); });
    append(given, answers);
    const auto run_plan = [&](const Executable& plan, Binding& binding,
                              const std::vector<Datum>& arguments) {
      if (profile && timed_.insert(&region).second) {
        append(profile->kernels, plan.profile(binding, arguments, seconds).kernels);
        profile->regions.push_back(region.function->replay(plan, arguments));
      }
      return plan.run(binding, arguments, inner);
    };
    std::vector<Datum> results = region.function->run(given, inner, run_plan);
    context_.seed = inner.seed;
    return results;
  }

  /// Tells the caller of each of its tensors that lies in the memory of `before`.
  void announce(const Tensor& before, const Tensor& now) const {
    for (const Tensor& argument : arguments_) {
      if (argument.owner() == before.owner())
        context_.listener(argument, argument.is_same_object(before) ? now : argument);
    }
  }

  void note_change(const Region& region, const Tensor& before, const Tensor& now) {
    const auto is_before = [&](const Tensor& other) { return other.is_same_object(before); };
    announce(before, now);
    if (is_before(now)) return;
    for (const Value* input : region.inputs) {
      if (arg(input).is<Sym>() && is_before(datum(input).as<Tensor>()))
        arg(input).reshape_in_place(evaluator_.constant(now));
    }
  }

  void interpret(const Node& node) {
    define(node.outputs(), invoke(evaluator_, node, mapped(node.inputs(), [&](const Value* input) {
                                    return arg(input);
                                  })));
  }

  void run_operator(const Step& step) {
    const Node& node = *step.node;
    const auto is_one_number = [&](const Value* value) {
      return value->type.is(Type::Kind::kTensor) && arg(value).is<Sym>() &&
             arg(value).tensor().layout().numel() == 1;
    };
    const bool only_reads = node.inputs().size() == 1 && node.outputs().size() == 1 &&
                            !node.output()->type.holds_tensor();
    if (only_reads && is_one_number(node.inputs()[0])) return interpret(node);
    try {
      for (std::vector<Datum> answers;;) {
        const std::shared_ptr<const Region> region =
            regions_.region_with_answers(step, answers.size());
        std::vector<Datum> results = call(*region, answers);
        if (results.back().is<None>()) return define(region->outputs, std::move(results));
        answers.emplace_back(results.back().as<Tensor>().at(0).integer());
      }
    } catch (const Undecided&) {
      interpret(node);
    } catch (const Unsupported&) {
      if (!regions_.program_.fallback) throw;
      fall_back(node);
    }
  }

  void fall_back(const Node& node) {
    const auto arguments = mapped(node.inputs(), [&](const Value* input) { return datum(input); });
    const Schema* schema = effects_of(node).schema;
    std::vector<Tensor> written;
    for (size_t index = 0; schema && index < std::min(arguments.size(), schema->arguments.size());
         ++index) {
      if (schema->arguments[index].written) collect_tensors(arguments[index], written);
    }
    for (const Tensor& tensor : written) announce(tensor, tensor);

    const auto start = std::chrono::steady_clock::now();
    define(node.outputs(), regions_.program_.fallback->run(node, arguments));
    if (!profile || !timed_.insert(&node).second) return;
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    profile->kernels.push_back({kForeignSchedule, {SourceOperator::of(node)}, taken.count()});
  }

  const Regions& regions_;
  CallContext& context_;
  interp::Evaluator evaluator_;
  std::vector<Held> values_;
  std::vector<Tensor> arguments_;  ///< The caller's, if it listens.
  std::set<const void*> timed_;    ///< Regions, and nodes of the fallback.
};

std::vector<Datum> Regions::run(const std::vector<Datum>& arguments, CallContext& context) const {
  return Call(*this, arguments, context).run();
}

Profile Regions::profile(const std::vector<Datum>& arguments, double seconds) const {
  const auto copy = [](const Datum& leaf) {
    return leaf.is<Tensor>() ? Datum(leaf.as<Tensor>().clone()) : leaf;
  };
  CallContext context{.seed = 0};
  Profile profile{.graph = std::make_shared<Graph>(graph_.clone())};
  Call call(*this, *map_leaves(Tuple{arguments}, copy).items(), context);
  call.profile = &profile;
  {
    const ForkGuard guard;
    const std::lock_guard lock(mutex_);
    call.seconds = seconds / static_cast<double>(regions_.size() + 1);
  }
  call.run();

  // Each region has a graph of its own, whose values have the names that they have in the whole.
  std::unordered_map<std::string, int> places;
  const std::vector<Node*> nodes = graph_.body().all_nodes();
  for (int place = 0; place < std::ssize(nodes); ++place) {
    for (const Value* output : nodes[place]->outputs()) places.try_emplace(output->name, place);
  }
  places[""] = -1;
  for (KernelProfile& kernel : profile.kernels) {
    for (SourceOperator& source : kernel.operators)
      source.place = places.try_emplace(source.result, -1).first->second;
  }
  return profile;
}

}  // namespace fuseline
