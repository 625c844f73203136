// A plan holds only where its guards do. So the sizes are covered a region at a time: compile at a
// point that no region holds yet, and look next where each of the new guards fails.

#include "aot/model.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <map>
#include <memory>

#include "aot/c_text.h"
#include "executor/lowering.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "passes/origin.h"
#include "tensor/bounded_sizes.h"
#include "tensor/buffer_pool.h"

namespace fuseline::aot {
namespace {

using Relation = Guard::Relation;
using Role = FlatGraph::Argument::Kind;

constexpr size_t kMostRegions = 128;

/// What a signature says, in terms of the dynamic sizes.
class SizeRegion {
 public:
  SizeRegion(const FlatGraph& flat, const Dims& point, const Shape& symbols = {},
             const std::vector<Arg>& patterns = {}) {
    Shape values(point.begin(), point.end());
    for (size_t index = 0; index < values.size(); ++index) {
      const auto found = std::ranges::find(symbols, IntExpr::symbol(flat.sizes[index].name));
      if (found != symbols.end()) values[index] = *found;
    }
    for (size_t place = 0; place < patterns.size(); ++place) {
      const auto [kind, index] = flat.arguments[place];
      if (kind == Role::kInt) values[index] = patterns[place].integer();
    }

    // Each value is a number, a symbol or a symbol's opposite. Ints may share a symbol.
    for (size_t index = 0; index < values.size(); ++index) {
      for (const IntExpr& symbol : values[index].symbols()) {
        const IntExpr::Range range = symbol.range();
        const IntExpr own =
            Coordinate{index, values[index] != symbol}.symbol(flat.sizes[index].identifier, range);
        if (!coordinates_.try_emplace(symbol.str(), own).second) continue;
        add({own - range.low, Relation::kNotNegative});
        if (range.high != INT64_MAX) add({range.high - own, Relation::kNotNegative});
      }
      add({flat.coordinate(index) - translate(values[index]), Relation::kZero});
    }
    if (!symbols.empty()) guards_ = symbols.front().atom()->guards.lock();
  }

  IntExpr translate(const IntExpr& expr) const {
    return expr.substitute([&](const Atom& atom) {
      const auto found = coordinates_.find(atom.name);
      require<Unsupported>(found != coordinates_.end(),
                           "the size {} does not follow from those of the inputs", atom.name);
      return found->second;
    });
  }

  Shape translate(const Shape& shape) const {
    return mapped(shape, [&](const IntExpr& size) { return translate(size); });
  }

  /// The conditions, with all that has been assumed so far.
  Conditions conditions() {
    for (size_t index = 0; guards_ && index < guards_->size(); ++index)
      add({translate((*guards_)[index].expr), (*guards_)[index].relation});
    return conditions_;
  }

 private:
  void add(const Guard& condition) {
    if (!condition.expr.is_constant() && !contains(conditions_, condition))
      conditions_.push_back(condition);
  }

  std::map<std::string, IntExpr> coordinates_;
  std::shared_ptr<std::vector<Guard>> guards_;
  Conditions conditions_;
};

/// Makes a port of each tensor among the results.
class OutputCollector {
 public:
  OutputCollector(const FlatGraph& flat, const SizeRegion& region, const Lowering& lowering)
      : names_(flat.output_names),
        region_(region),
        measured_(lowering.decomposer.measured_outputs) {
    collect(Arg::tuple(lowering.results), "", "");
  }

  std::vector<Port> ports;
  Dims measured_places;

 private:
  static std::string step(const std::string& path, const std::string& label) {
    return path.empty() ? label : path + "." + label;
  }

  /// `name` is empty until something on the way to `place` has one.
  void collect(const Arg& result, const std::string& place, std::string name) {
    if (const auto given = names_.find(place); given != names_.end()) name = given->second;
    if (result.is<Sym>()) return add(result.tensor(), place, name);
    require<Unsupported>(result.is_sequence() || result.is<None>(),
                         "C cannot be given the result {}", result.str());
    for (size_t index = 0; result.is_sequence() && index < result.items().size(); ++index) {
      const Arg& item = result.items()[index];
      const bool is_entry = result.kind() == Type::Kind::kDict;
      const bool has_key = is_entry && item.items().front().is<std::string>();
      const std::string number = std::to_string(index);
      collect(is_entry ? item.items().back() : item, step(place, number),
              has_key || !name.empty() ? step(name, has_key ? item.items().front().text() : number)
                                       : "");
    }
  }

  void add(const Sym& tensor, const std::string& place, const std::string& name) {
    Port& port =
        ports.emplace_back(Port{"output" + place, identifiers_.make("out", place), tensor.dtype(),
                                region_.translate(greatest_size(tensor.sizes()))});
    if (!name.empty()) {
      port.name = name;
      port.numbered = std::exchange(port.identifier, identifiers_.make("out", name));
    }
    for (const IntExpr& size : tensor.sizes()) {
      const auto found = std::ranges::find(measured_, size, &std::pair<IntExpr, int>::first);
      port.is_bound.push_back(found != measured_.end());
      measured_places.push_back(found == measured_.end() ? -1 : found - measured_.begin());
    }
  }

  const std::map<std::string, std::string>& names_;
  const SizeRegion& region_;
  const std::vector<std::pair<IntExpr, int>>& measured_;
  Identifiers identifiers_;
};

std::vector<Failure> failures_of(const backend::Plan& plan) {
  std::vector<Failure> failures;
  for (int step = 0; step < std::ssize(plan.steps); ++step) {
    int number = 0;
    for (const backend::CheckMessage& check : plan.steps[step].checks) {
      failures.push_back(
          {step + 1, number++, check.complaint.empty(),
           fmt::format("{}: {}", Origin::parse(check.operation).operation, check.complaint),
           check.whereabouts});
    }
  }
  for (const std::string& message : plan.raises) {
    const auto status = static_cast<int>(plan.steps.size() + (&message - plan.raises.data()) + 1);
    failures.push_back({status, 0, false, message, ""});
  }
  return failures;
}

class Coverer {
 public:
  Coverer(BuiltModel& model, size_t machine, const Backend& backend, const std::string& name)
      : model_(model),
        flat_(model.flat),
        machine_(machine),
        backend_(backend),
        name_(name),
        box_(mapped(flat_.sizes, [](const DynamicSize& size) { return size.range; })) {}

  void cover() {
    for (Port& input : flat_.inputs) widen(input, input.sizes, {});
    const Dims typical = mapped(flat_.sizes, [](const DynamicSize& size) { return size.typical; });
    for (std::deque<Conditions> gaps(1); !gaps.empty(); gaps.pop_front()) {
      Conditions gap = gaps.front();
      const Finding finding = find_point(box_, gap, typical);
      model_.is_complete &= finding.is_certain;
      if (!finding.point) continue;
      for (const Guard& condition : region_of(*finding.point)) {
        if (contains(gap, condition)) continue;
        gaps.emplace_back(gap).push_back(opposite(condition));
        gap.push_back(condition);
      }
    }
    if (model_.variants.empty()) std::rethrow_exception(first_refusal_);
  }

 private:
  /// A compilation that has ended, with or without code.
  struct Attempt {
    std::optional<SizeRegion> region;
    std::unique_ptr<Lowering> lowering;
    backend::Plan plan;
    Variant variant;

    std::exception_ptr error;
    std::string message;
    bool is_unsupported = false;
  };

  Conditions region_of(const Dims& point) {
    for (const Conditions& region : regions_) {
      if (hold_at(region, point)) return region;
    }
    require<Unsupported>(
        regions_.size() < kMostRegions,
        "the model needs more than {} plans for its sizes, the next for {}; narrow "
        "their bounds, or fix some of them",
        kMostRegions, flat_.describe(point));
    regions_.push_back(compile(point));
    require<InternalError>(hold_at(regions_.back(), point), "a plan does not hold for its own {}",
                           flat_.describe(point));
    return regions_.back();
  }

  Conditions compile(const Dims& point) {
    Attempt general = attempt(point, {});
    if (!general.error) return accept(general, point);

    // As in a `Program`, what does not work with dynamic sizes may with fixed ones.
    Attempt fixed = attempt(point, Variation::fixed());
    if (!fixed.error) return accept(fixed, point);
    if (fixed.is_unsupported && !contains(point, 0)) std::rethrow_exception(fixed.error);

    // The guards that led to the failure hold wherever it happens in the same way.
    if (!first_refusal_) first_refusal_ = fixed.error;
    SizeRegion region =
        general.region && !general.is_unsupported ? *general.region : SizeRegion(flat_, point);
    return model_.refusals.emplace_back(Refusal{region.conditions(), fixed.message}).conditions;
  }

  Attempt attempt(const Dims& point, const Variation& variation) const {
    Attempt made;
    try {
      generate(made, point, variation);
    } catch (const InternalError&) {
      throw;
    } catch (const OutOfMemory&) {
      throw;
    } catch (Error& error) {
      if (!point.empty()) error.add_context(fmt::format("with {}: ", flat_.describe(point)));
      made.error = std::current_exception();
      made.message = error.what();
      made.is_unsupported = dynamic_cast<const Unsupported*>(&error) != nullptr;
    }
    return made;
  }

  void generate(Attempt& made, const Dims& point, const Variation& variation) const {
    made.lowering = std::make_unique<Lowering>(
        flat_.graph, conform_arguments(flat_.graph, flat_.arguments_at(point)), variation);
    Lowering& lowering = *made.lowering;
    lowering.decomposer.copies_results = true;
    made.region.emplace(flat_, point, lowering.signature.symbols(), lowering.signature.patterns());

    Variant& variant = made.variant;
    variant.machine = machine_;
    variant.entry_name = fmt::format("{}_private_plan{}", name_, model_.variants.size());
    auto [plan, code] =
        lowering.compile(backend_, codegen::Format::kObject, {}, variant.entry_name);
    require<Unsupported>(lowering.decomposer.pinned_floats() == 0,
                         "the code depends on the value of a float input; build that in, with "
                         "--input NAME=VALUE or example_inputs");
    variant.symbols = made.region->translate(lowering.signature.symbols());
    variant.object = std::move(code);
    variant.conditions = made.region->conditions();
    variant.needs_seed = lowering.decomposer.needs_seed();
    variant.constants = plan.constants;
    variant.failures = failures_of(plan);
    made.plan = std::move(plan);
  }

  Conditions accept(Attempt& made, const Dims& point) {
    const Lowering& lowering = *made.lowering;
    Variant& variant = made.variant;
    const OutputCollector collected(flat_, *made.region, lowering);
    const std::vector<Port>& outputs = collected.ports;
    variant.measured_count = std::ssize(lowering.decomposer.measured_outputs);
    variant.measured_places = collected.measured_places;
    if (model_.variants.empty()) {
      model_.outputs = outputs;
      model_.first_point = point;
    }
    const auto kind_of = [](const Port& port) { return std::pair(port.name, port.dtype); };
    require<Unsupported>(mapped(outputs, kind_of) == mapped(model_.outputs, kind_of),
                         "the number or the dtypes of the results depend on the sizes");
    for (size_t index = 0; index < outputs.size(); ++index) {
      widen(model_.outputs[index], outputs[index].sizes, variant.conditions);
      variant.output_sizes.push_back(outputs[index].sizes);
    }

    for (size_t place = 0; place < flat_.arguments.size(); ++place) {
      const Arg& pattern = lowering.signature.patterns()[place];
      const auto [kind, index] = flat_.arguments[place];
      if (kind == Role::kPort && pattern.is<Sym>())
        flat_.inputs[index].is_written |= lowering.decomposer.is_written(pattern.tensor());
    }
    model_.scratch_bytes = std::max(model_.scratch_bytes, made.plan.scratch_bytes);
    model_.arena_bytes = std::max(
        model_.arena_bytes, at_most(made.region->translate(made.plan.arena_bytes),
                                    variant.conditions, "the memory for intermediate results"));
    return model_.variants.emplace_back(std::move(variant)).conditions;
  }

  int64_t at_most(const IntExpr& count, const Conditions& conditions, const std::string& of) const {
    const int64_t most = upper_bound(count, box_, conditions);
    require(most <= kMaxElements, "{} may pass 2^48; lower the bounds of the sizes", of);
    return most;
  }

  void widen(Port& port, const Shape& sizes, const Conditions& conditions) const {
    port.most_elements = std::max(port.most_elements,
                                  at_most(product(sizes), conditions, "the size of " + port.name));
  }

  BuiltModel& model_;
  FlatGraph& flat_;
  size_t machine_;
  const Backend& backend_;
  const std::string& name_;
  const Box box_;
  std::vector<Conditions> regions_;
  std::exception_ptr first_refusal_;
};

}  // namespace

BuiltModel::BuiltModel(FlatGraph graph, const std::vector<Backend>& backends,
                       const std::string& name)
    : flat(std::move(graph)) {
  for (size_t machine = 0; machine < backends.size(); ++machine) {
    refusals.clear();  // Each back end meets the same.
    Coverer(*this, machine, backends[machine], name).cover();
  }
}

}  // namespace fuseline::aot
