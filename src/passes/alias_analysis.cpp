#include "passes/alias_analysis.h"

#include <numeric>
#include <unordered_map>

#include "ops/operator.h"
#include "support/ranges.h"

namespace fuseline {
namespace {

bool is_mutable(const Type& type) {
  return type.is(Type::Kind::kList) || type.is(Type::Kind::kOther) || type.holds_tensor() ||
         any_of(type.elements(), is_mutable);
}

bool is_control_flow(const Node& node) { return node.kind == kIf || node.kind == kLoop; }

}  // namespace

AliasAnalysis::AliasAnalysis(const Graph& graph)
    : parents_(graph.value_count()), flags_(graph.value_count()) {
  std::iota(parents_.begin(), parents_.end(), 0);
  const Value* input = nullptr;
  merge_all(graph.inputs(), input);

  const Value* unknown = nullptr;
  std::unordered_map<const void*, const Value*> constants;
  for (const Node* node : graph.body().all_nodes()) {
    if (node->kind != kConstant) {
      analyze(*node, unknown);
    } else if (const Datum* value = node->output()->constant(); value && value->is<Tensor>()) {
      merge_all(node->outputs(), constants[value->as<Tensor>().owner().get()]);
    }
  }
  for (const Value* output : graph.outputs()) mark(output, kReturned);
}

void AliasAnalysis::analyze(const Node& node, const Value*& unknown) {
  if (is_control_flow(node)) {
    // The carried values come last in each list.
    const auto merge_carried = [&](const std::vector<Value*>& values) {
      for (ptrdiff_t back = 1; back <= std::ssize(node.outputs()); ++back) {
        merge(node.outputs().end()[-back], values.end()[-back]);
      }
    };
    for (const Block* block : node.blocks()) merge_carried(block->outputs());
    if (node.kind == kLoop) merge_carried(node.inputs());
    if (node.kind == kLoop) merge_carried(node.blocks()[0]->inputs());
    return;
  }

  const Operator* op = find_operator(node);
  if (!op) {
    merge_all(node.inputs(), unknown);
    merge_all(node.outputs(), unknown);
    for (const Block* block : node.blocks()) {
      merge_all(block->inputs(), unknown);
      merge_all(block->outputs(), unknown);
    }
    if (unknown) mark(unknown, kWritten | kResized);
    return;
  }

  const Value* shared = nullptr;
  for (size_t index = 0; index < node.inputs().size(); ++index) {
    Value* value = node.inputs()[index];
    const Parameter* parameter =
        index < op->schema.arguments.size() ? &op->schema.arguments[index] : nullptr;
    if (op->has(kMayAlias) || (parameter && parameter->aliased)) merge_all({value}, shared);
    if (parameter && parameter->written) {
      mark(value, parameter->type.is(Type::Kind::kList) ? kWritten | kResized : kWritten);
    }
  }
  if (shared) merge_all(node.outputs(), shared);
}

size_t AliasAnalysis::find(size_t id) {
  while (parents_[id] != id) id = parents_[id] = parents_[parents_[id]];
  return id;
}

bool AliasAnalysis::has(const Value* value, Flag flag) {
  return value->id() < parents_.size() && (flags_[find(value->id())] & flag) != 0;
}

void AliasAnalysis::mark(const Value* value, int flags) {
  if (is_mutable(value->type)) flags_[find(value->id())] |= flags;
}

void AliasAnalysis::merge(const Value* a, const Value* b) {
  if (!is_mutable(a->type) || !is_mutable(b->type)) return;
  const size_t kept = find(a->id());
  const size_t joined = find(b->id());
  parents_[joined] = kept;
  flags_[kept] |= flags_[joined];
}

void AliasAnalysis::merge_all(const std::vector<Value*>& values, const Value*& representative) {
  for (const Value* value : values) {
    if (!is_mutable(value->type)) continue;
    if (!representative) representative = value;
    merge(representative, value);
  }
}

bool AliasAnalysis::is_pure(const Node& node) {
  const auto is_written = [&](const Value* value) { return may_be_written(value); };
  return node.blocks().empty() && !has_effects(node) && !any_of(node.inputs(), is_written) &&
         !any_of(node.outputs(), is_written);
}

bool has_effects(const Node& node) {
  if (node.kind == kConstant) return false;
  if (is_control_flow(node)) {
    return any_of(node.blocks(), [](const Block* block) {
      return any_of(block->nodes(), [](const Node* inner) { return has_effects(*inner); });
    });
  }
  const Operator* op = find_operator(node);
  return !op || op->has(kHasEffect) || op->schema.writes();
}

}  // namespace fuseline
