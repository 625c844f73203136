// One call of a program that has been split. See `regions.h`.

#include <set>

#include "executor/function.h"
#include "executor/regions.h"
#include "interp/evaluator.h"
#include "ops/seed.h"
#include "ops/state.h"
#include "support/fork.h"
#include "support/interrupt.h"
#include "support/ranges.h"

namespace fuseline {

class Regions::Call {
 public:
  Call(const Regions& regions, const std::vector<Datum>& arguments, const ChangeListener& listener)
      : regions_(regions), listener_(listener), values_(regions.graph_.value_count()) {
    for (size_t index = 0; index < arguments.size(); ++index) {
      values_[regions.graph_.inputs()[index]->id()] = arguments[index];
      if (listener) collect_tensors(arguments[index], arguments_);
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
      switch (takes_foreign(step) ? Step::Kind::kForeign : step.kind) {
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

  bool takes_foreign(const Step& step) {
    if (!regions_.compiler_.fallback ||
        (step.kind != Step::Kind::kHost && step.kind != Step::Kind::kOperator))
      return false;
    const auto is_handle = [](const Arg& leaf) {
      return leaf.is<Sym>() && leaf.tensor().sizes().size() > kMaxRank;
    };
    return !effects_of(*step.node).has(kMovesItems) &&
           any_of(step.node->inputs(), [&](const Value* input) {
             const Held& place = held(input);
             const Datum* plain = std::get_if<Datum>(&place);
             return plain ? has_foreign({*plain}) : std::get<Arg>(place).any_leaf(is_handle);
           });
  }

  void run_if(const Step& step) {
    const size_t side = arg(step.node->inputs()[0]).integer() != 0 ? 0 : 1;
    run(step.blocks[side]);
    define(step.node->outputs(), passed(step.node->blocks()[side]->outputs()));
  }

  void run_loop(const Step& step) {
    const Block& body = *step.node->blocks()[0];
    const int64_t trips = arg(step.node->inputs()[0]).integer().constant_term();
    bool goes_on = arg(step.node->inputs()[1]).integer() != 0;
    std::vector<Held> state = passed(step.node->inputs(), 1);
    for (int64_t trip = 0; trip < trips && goes_on; ++trip) {
      throw_if_interrupted();
      state[0] = Datum(trip);
      define(body.inputs(), std::move(state));
      run(step.blocks[0]);
      goes_on = arg(body.outputs()[0]).integer() != 0;
      state = passed(body.outputs());
    }
    define(step.node->outputs(), std::move(state), 1);
  }

  std::vector<Datum> call(const Region& region, const std::vector<Datum>& answers) {
    const ChangeListener listen = [&](const Tensor& before, const Tensor& now) {
      note_change(region, before, now);
    };
    auto given = mapped(region.inputs, [&](const Value* input) { return datum(input); });
    append(given, answers);
    if (const Regions* stepwise = region.function->stepwise(given))
      return stepwise->run(given, listen);
    return region.function->with_plan(
        given, [&](const Executable& plan, Binding& binding, const std::vector<Datum>& arguments) {
          if (profile && timed_.insert(&region).second) {
            append(profile->kernels, plan.profile(binding, arguments, seconds).kernels);
          }
          return plan.run(binding, arguments, listen);
        });
  }

  void note_change(const Region& region, const Tensor& before, const Tensor& now) {
    const auto is_before = [&](const Tensor& other) { return other.is_same_object(before); };
    for (const Tensor& argument : arguments_) {
      if (argument.owner() == before.owner())
        listener_(argument, is_before(argument) ? now : argument);
    }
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
      if (!regions_.compiler_.fallback) throw;
      fall_back(node);
    }
  }

  void fall_back(const Node& node) {
    const auto arguments = mapped(node.inputs(), [&](const Value* input) { return datum(input); });
    define(node.outputs(), regions_.compiler_.fallback->run(node, arguments));
  }

  const Regions& regions_;
  const ChangeListener& listener_;
  const SeedSequence seeds_;
  interp::Evaluator evaluator_;
  std::vector<Held> values_;
  std::vector<Tensor> arguments_;  ///< The caller's, if it listens.
  std::set<const Region*> timed_;
};

std::vector<Datum> Regions::run(const std::vector<Datum>& arguments,
                                const ChangeListener& listener) const {
  return Call(*this, arguments, listener).run();
}

Profile Regions::profile(const std::vector<Datum>& arguments, double seconds) const {
  const auto copy = [](const Datum& leaf) {
    return leaf.is<Tensor>() ? Datum(leaf.as<Tensor>().clone()) : leaf;
  };
  const FixedSeed seed(0);
  const ChangeListener nobody;
  Profile profile{.graph = std::make_shared<Graph>(graph_.clone())};
  Call call(*this, *map_leaves(Tuple{arguments}, copy).items(), nobody);
  call.profile = &profile;
  {
    const ForkGuard guard;
    const std::lock_guard lock(mutex_);
    call.seconds = seconds / static_cast<double>(regions_.size() + 1);
  }
  call.run();
  // Their places are in the regions' own graphs.
  for (KernelProfile& kernel : profile.kernels) {
    for (SourceOperator& source : kernel.operators) source.place = -1;
  }
  return profile;
}

}  // namespace fuseline
