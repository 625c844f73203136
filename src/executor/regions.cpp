// See `regions.h`.

#include "executor/regions.h"

#include <set>
#include <unordered_map>
#include <unordered_set>

#include "executor/function.h"
#include "fuseline/support/ranges.h"
#include "ops/state.h"
#include "passes/identity.h"
#include "passes/memory_flow.h"
#include "support/fork.h"

namespace fuseline {
namespace {

using Kind = Type::Kind;

bool holds_container(const Type& type) {
  return type.is(Kind::kList) || type.is(Kind::kDict) || type.is(Kind::kUntyped) ||
         type.is(Kind::kOther) || any_of(type.elements(), holds_container);
}

/// Whether `test` holds for `node`, or for one within it.
bool any_within(const Node& node, const std::function<bool(const Node&)>& test) {
  return test(node) || any_of(node.blocks(), [&](const Block* block) {
           return any_of(block->all_nodes(), [&](const Node* inner) { return test(*inner); });
         });
}

bool is_lacking(const Node& node) {
  return node.kind != kConstant && node.kind != kIf && node.kind != kLoop && !is_known(node);
}

bool touches_opaque(const Node& node) {
  const auto is_opaque = [](const Value* value) { return value->type == Type::opaque(); };
  return any_of(node.inputs(), is_opaque) || any_of(node.outputs(), is_opaque);
}

bool makes_tensors(const Node& node) {
  return any_of(node.outputs(), [](const Value* output) { return output->type.holds_tensor(); });
}

bool is_tensor_work(const Node& node) {
  if (!node.blocks().empty() || node.kind == kConstant) return false;
  const Effects effects = effects_of(node);
  return (makes_tensors(node) && node.kind != kUninitialized && !effects.has(kMovesItems)) ||
         (effects.schema && writes_tensors(*effects.schema));
}

/// An operator that has got types reads nothing with these arguments.
bool reads_data(const Node& node) {
  const auto is_typed = [](const Value* value) {
    return value->type.details().layout().has_value();
  };
  return node.blocks().empty() && effects_of(node).has(kReadsData) &&
         (node.outputs().empty() || !all_of(node.outputs(), is_typed)) &&
         any_of(node.inputs(), [](const Value* input) { return input->type.holds_tensor(); });
}

}  // namespace

Regions::Regions(const Graph& graph, const Node* obstacle, ProgramContext& program,
                 Splitting splitting)
    : graph_(graph),
      obstacle_(obstacle),
      program_(program),
      splitting_(splitting),
      compares_tensors_(compares_tensors(graph)) {
  MemoryFlow flow(graph);
  std::set<uint32_t> written[2];
  for (const MemoryFlow::Write& write : flow.writes)
    written[write.is_of_container].insert(flow.class_of(write.value));
  for (uint32_t id = 0; id < graph.value_count(); ++id) {
    is_written_.push_back(written[0].contains(flow.class_of(id)));
    is_shared_.push_back(written[1].contains(flow.class_of(id)));
  }
  constants_ = constants_of(graph);
  steps_ = split(graph.body());
}

Regions::~Regions() = default;

/// A region gets copies of containers, so it may neither write one nor pass it on.
bool Regions::touches_shared_container(const Node& node) {
  const auto is_shared = [&](const Value* value) {
    return is_shared_[value->id()] && holds_container(value->type);
  };
  const Schema* schema = node.blocks().empty() ? effects_of(node).schema : nullptr;
  return any_of(node.outputs(), is_shared) ||
         (schema && schema->writes() && !writes_tensors(*schema));
}

bool Regions::must_stand_alone(const Node& node) {
  return &node == obstacle_ || splitting_ == Splitting::kEverywhere ||
         (compares_tensors_ && !node.blocks().empty()) || any_within(node, [&](const Node& inner) {
           return is_lacking(inner) || touches_opaque(inner) || reads_data(inner) ||
                  inner.kind == "prim::Print" || touches_shared_container(inner);
         });
}

Regions::Step Regions::step_for(const Node& node) {
  using enum Step::Kind;
  if (node.blocks().empty()) {
    if (is_lacking(node)) {
      if (splitting_ != Splitting::kEverywhere) program_.fallback->expect(node);
      return {Step::Kind::kForeign, &node};
    }
    const auto is_number = [](const Value* output) {
      return Type(Kind::kScalar).admits(output->type);
    };
    const bool is_compiled =
        (is_tensor_work(node) || (reads_data(node) && any_of(node.outputs(), is_number))) &&
        !touches_shared_container(node);
    return {is_compiled ? kOperator : kHost, &node};
  }
  const auto needs_host = [&](const Node& inner) {
    return compares_tensors_ || is_lacking(inner) || touches_shared_container(inner);
  };
  if (splitting_ == Splitting::kAtNodes && !any_within(node, needs_host)) {
    regions_.push_back(std::make_shared<Region>(outline({&node}, {}, Splitting::kInsideBlocks)));
    return {.kind = kRegion, .node = &node, .regions = {regions_.back()}};
  }
  Step step{kBlocks, &node};
  const Splitting outer = splitting_;
  if (outer == Splitting::kInsideBlocks) splitting_ = Splitting::kAtNodes;
  for (const Block* block : node.blocks()) step.blocks.push_back(split(*block));
  splitting_ = outer;
  return step;
}

std::vector<Regions::Step> Regions::split(const Block& block) {
  std::vector<Step> steps;
  std::vector<const Node*> pending;
  std::unordered_map<const Node*, size_t> places;
  const auto end_region = [&] {
    const auto has_work = [](const Node* node) {
      return any_within(
          *node, [](const Node& inner) { return is_tensor_work(inner) || inner.kind == kLoop; });
    };
    const bool is_compiled = any_of(pending, has_work);
    for (const Node* node : pending) {
      places[node] = steps.size();
      if (is_compiled) continue;
      steps.push_back({node->blocks().empty() ? Step::Kind::kHost : Step::Kind::kBlocks, node});
      for (const Block* inner : node->blocks()) steps.back().blocks.push_back(split(*inner));
    }
    if (is_compiled) {
      regions_.push_back(std::make_shared<Region>(outline(pending, {}, Splitting::kAtNodes)));
      steps.push_back({.kind = Step::Kind::kRegion, .regions = {regions_.back()}});
    }
    pending.clear();
  };
  for (const Node* node : block.nodes()) {
    if (node->kind == kConstant) continue;
    if (!must_stand_alone(*node)) {
      pending.push_back(node);
      continue;
    }
    end_region();
    places[node] = steps.size();
    steps.push_back(step_for(*node));
  }
  end_region();

  for (const auto& [node, place] : places) {
    for (const Value* value : node->outputs()) {
      size_t last = place;
      for (const Use& use : value->uses()) {
        const Node* user = use.user;
        while (user->owner() != &block) user = user->owner()->owner();
        last = std::max(last, user == block.tail() ? SIZE_MAX : places.at(user));
      }
      if (last != SIZE_MAX && value->type.holds_tensor()) steps[last].spent.push_back(value);
    }
  }
  return steps;
}

Regions::Region Regions::outline(const std::vector<const Node*>& nodes, std::optional<int> answers,
                                 Splitting splitting) const {
  Region region;
  Graph graph;
  std::unordered_map<const Value*, Value*> copies;
  Node* front = graph.body().append(graph.create_constant({}));

  // A weight goes along, so that the region can pack it. An input may be None, after an early exit.
  const auto outer = [&](const Value* value) {
    const Node& producer = *value->node();
    if (producer.kind == kConstant && !is_written_[value->id()]) {
      Node* constant = graph.create(kConstant, {}, {value->type})->insert_before(front);
      constant->attributes = producer.attributes;
      return constant->output();
    }
    region.inputs.push_back(value);
    const Type type = value->type.erased();
    return graph.add_input(type.admits(Kind::kNone) ? type : Type::optional(type), value->name);
  };
  Node* last = nullptr;
  for (const Node* node : nodes) last = graph.append_copy(*node, graph.body(), copies, outer);

  const std::unordered_set<const Node*> inside(nodes.begin(), nodes.end());
  const auto is_outside = [&](const Use& use) {
    const Node* user = use.user;
    while (user->owner() != nodes[0]->owner()) user = user->owner()->owner();
    return !inside.contains(user);
  };
  for (const Node* node : nodes) {
    for (const Value* value : node->outputs()) {
      if (!any_of(value->uses(), is_outside)) continue;
      region.outputs.push_back(value);
      graph.add_output(copies.at(value));
    }
  }

  if (answers) {
    last->attributes.push_back({std::string(kAnswers), Datum(*answers)});
    for (int index = 0; index < *answers; ++index) {
      last->add_input(graph.add_input(Kind::kInt, "answer"));
      graph.create(kSizeRange, {graph.inputs().back()})->insert_before(front);
    }
    for (Value* output : last->outputs()) output->type = {};
    graph.add_output(graph.add_result(last, {}, "question"));
  }
  region.function = std::make_unique<Function>(std::move(graph), program_, splitting);
  return region;
}

std::shared_ptr<const Regions::Region> Regions::region_with_answers(const Step& step,
                                                                    size_t answers) const {
  const ForkGuard guard;
  const std::lock_guard lock(mutex_);
  if (answers == step.regions.size()) {
    regions_.push_back(std::make_shared<Region>(outline({step.node}, answers, Splitting::kNever)));
    step.regions.push_back(regions_.back());
  }
  return step.regions[answers];
}

void Regions::add_stats(Stats& stats) const {
  const ForkGuard guard;
  const std::lock_guard lock(mutex_);
  for (const auto& region : regions_) {
    if (const PlanCache::Lease plan = region->function->last_plan()) plan->add_stats(stats);
  }
}

}  // namespace fuseline
