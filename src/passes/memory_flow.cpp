#include "passes/memory_flow.h"

#include "fuseline/support/ranges.h"
#include "ops/state.h"
#include "passes/identity.h"

namespace fuseline {
namespace {

constexpr std::string_view kUnpacks[] = {"prim::ListUnpack", "prim::TupleUnpack"};
constexpr std::string_view kIndexes[] = {"prim::TupleIndex", "aten::__getitem__"};

bool may_hold_tensor(const Type& type) {
  return type.is(Type::Kind::kTensor) || type.is(Type::Kind::kUntyped) ||
         type.is(Type::Kind::kOther) || any_of(type.elements(), may_hold_tensor);
}

bool is_mutable(const Type& type) {
  return type.is(Type::Kind::kList) || type.is(Type::Kind::kDict) || may_hold_tensor(type) ||
         any_of(type.elements(), is_mutable);
}

bool is_tensor(const Type& type) {
  return (type.is(Type::Kind::kOptional) ? type.element() : type).is(Type::Kind::kTensor);
}

/// The items that `node` takes from a container of `items`; none if that cannot be told.
std::vector<Value*> taken_items(const Node& node, const std::vector<Value*>& items) {
  if (contains(kUnpacks, node.kind)) return items;
  const Datum* index = node.inputs().size() == 2 ? node.inputs()[1]->constant() : nullptr;
  if (!index || !index->is<int64_t>()) return {};
  const int64_t place = index->as<int64_t>() + (index->as<int64_t>() < 0 ? std::ssize(items) : 0);
  if (place < 0 || place >= std::ssize(items)) return {};
  return {items[place]};
}

}  // namespace

bool builds_container(const Node& node) {
  return (node.kind == kListConstruct || node.kind == kTupleConstruct) && node.blocks().empty();
}

bool opens_container(const Node& node) {
  return !node.inputs().empty() && (contains(kUnpacks, node.kind) || contains(kIndexes, node.kind));
}

MemoryFlow::MemoryFlow(const Graph& graph)
    : facts(graph.value_count() + 1), outside_(graph.value_count()) {
  for (uint32_t id = 0; id < facts.size(); ++id) facts[id].parent = id;
  facts[outside_].persists = true;
  define(*graph.body().head());
  join_outside(graph.inputs());
  visit(graph.body());
  find_returned(graph);
}

uint32_t MemoryFlow::class_of(uint32_t id) {
  while (facts[id].parent != id) id = facts[id].parent = facts[facts[id].parent].parent;
  return id;
}

void MemoryFlow::visit(const Block& block) {
  for (const Node* node : block.nodes()) {
    ++position_;
    define(*node);
    if (!node->blocks().empty()) {
      visit_blocks(*node);
    } else if (node->kind == kConstant) {
      visit_constant(*node->output());
    } else if (const Effects effects = effects_of(*node); !effects.schema) {
      visit_unknown(*node);
    } else {
      const bool is_pure = effects.is_pure();
      for (const Value* output : node->outputs()) facts[output->id()].is_computed = is_pure;
      if (!effects.has(kMayAlias) || !visit_container(*node)) visit_operator(*node, effects);
    }
  }
}

void MemoryFlow::visit_blocks(const Node& node) {
  const uint32_t first = position_;
  const bool is_known = node.kind == kIf || node.kind == kLoop;
  if (!is_known) visit_unknown(node);
  for (const Block* block : node.blocks()) {
    define(*block->head());
    visit(*block);
    if (!is_known) join_outside(block->inputs());
    if (!is_known) join_outside(block->outputs());
  }
  ++position_;
  if (node.kind != kIf) loops[&node] = {first, position_};
  if (!is_known) return visit_unknown(node);

  // The carried values come last in each list.
  const auto carry = [&](const std::vector<Value*>& to, const std::vector<Value*>& from) {
    for (ptrdiff_t back = 1; back <= std::ssize(node.outputs()); ++back) {
      derive(to.end()[-back], from.end()[-back]);
    }
  };
  for (const Block* block : node.blocks()) carry(node.outputs(), block->outputs());
  if (node.kind == kLoop) {
    const Block& body = *node.blocks()[0];
    carry(node.outputs(), node.inputs());
    carry(body.inputs(), node.inputs());
    carry(body.inputs(), body.outputs());
  }
}

void MemoryFlow::visit_constant(const Value& value) {
  Facts& own = facts[value.id()];
  own.is_computed = own.persists = true;
  if (!own.is_mutable) return;
  const Datum* datum = value.constant();
  if (!datum) return unite(outside_, value.id());

  std::vector<Tensor> tensors;
  collect_tensors(*datum, tensors);
  for (const Tensor& tensor : tensors) {
    unite(constants_.try_emplace(tensor.owner().get(), value.id()).first->second, value.id());
  }
}

void MemoryFlow::visit_unknown(const Node& node) {
  join_outside(node.inputs());
  join_outside(node.outputs());
  facts[class_of(outside_)].stores = true;
  writes.push_back({outside_, position_, true});
}

bool MemoryFlow::visit_container(const Node& node) {
  if (builds_container(node)) {
    Facts& own = facts[node.output()->id()];
    own.is_exact = true;
    containers.push_back(node.output());
    for (const Value* item : node.inputs()) {
      if (facts[item->id()].is_mutable) sources_.emplace_back(node.output()->id(), item->id());
    }
    return true;
  }

  if (!opens_container(node) || !facts[node.inputs()[0]->id()].is_exact) return false;
  const std::vector<Value*> items = taken_items(node, node.inputs()[0]->node()->inputs());
  if (items.size() != node.outputs().size()) return false;
  for (size_t index = 0; index < items.size(); ++index) derive(node.outputs()[index], items[index]);
  return true;
}

void MemoryFlow::visit_operator(const Node& node, const Effects& effects) {
  if (compares_tensors(node)) append(compared_, node.inputs());
  const std::vector<Parameter>& parameters = effects.schema->arguments;
  const auto is_aliased = [](const Parameter& parameter) { return parameter.aliased; };
  const bool has_marks = any_of(parameters, is_aliased);
  const bool is_from_anywhere = !has_marks && any_of(effects.schema->results, is_aliased);
  if (!has_marks && !is_from_anywhere && !effects.has(kMayAlias)) return;
  if (is_from_anywhere) join_outside(node.outputs());

  // One result stands for all, which keeps the links linear in number.
  const Value* first = nullptr;
  bool are_tensors = true;
  for (const Value* output : node.outputs()) {
    if (!facts[output->id()].is_mutable) continue;
    if (first) derive(output, first);
    if (!first) first = output;
    are_tensors &= is_tensor(output->type);
  }

  for (size_t index = 0; index < node.inputs().size(); ++index) {
    const Value* input = node.inputs()[index];
    const bool is_declared = index < parameters.size();
    const bool is_shared =
        effects.has(kMayAlias) || is_from_anywhere || (is_declared && parameters[index].aliased);
    if (first && is_shared && (!are_tensors || may_hold_tensor(input->type))) derive(first, input);
    if (is_declared && parameters[index].written) visit_write(node, index, effects);
  }
}

void MemoryFlow::visit_write(const Node& node, size_t index, const Effects& effects) {
  const Value* written = node.inputs()[index];
  if (!facts[written->id()].is_mutable) return;
  collapse(written);

  // A container may take in the other arguments, as may a tensor whose metadata changes (`set_`).
  // A written argument after the first is an `out`, which is resized to fit.
  const bool is_container = !is_tensor(effects.schema->arguments[index].type);
  const bool is_restructured = is_container || effects.has(kResizes);
  writes.push_back(
      {written->id(), position_, is_restructured || index > 0, !writes_tensors(*effects.schema)});
  if (!is_restructured) return;
  for (const Value* other : node.inputs()) {
    if (other == written || !(is_container ? is_mutable : may_hold_tensor)(other->type)) continue;
    derive(written, other);
    facts[class_of(written->id())].stores = true;
  }
}

void MemoryFlow::define(const Node& node) {
  for (const Value* value : node.outputs()) {
    facts[value->id()].position = position_;
    facts[value->id()].is_mutable = is_mutable(value->type);
  }
}

void MemoryFlow::unite(uint32_t a, uint32_t b) {
  // The older stays the root, so that a chain of views is flat.
  const auto [kept, joined] = std::minmax({class_of(a), class_of(b)});
  facts[joined].parent = kept;
  facts[kept].persists |= facts[joined].persists;
  facts[kept].stores |= facts[joined].stores;
}

void MemoryFlow::collapse(const Value* value) {
  if (!facts[value->id()].is_exact) return;
  std::vector<const Value*> pending{value};
  while (!pending.empty()) {
    const Value* container = pending.back();
    pending.pop_back();
    if (!facts[container->id()].is_exact) continue;
    facts[container->id()].is_exact = false;
    for (const Value* item : container->node()->inputs()) {
      if (!facts[item->id()].is_mutable) continue;
      unite(container->id(), item->id());
      pending.push_back(item);
    }
  }
}

void MemoryFlow::join_outside(const std::vector<Value*>& values) {
  for (const Value* value : values) {
    if (!facts[value->id()].is_mutable) continue;
    collapse(value);
    unite(outside_, value->id());
  }
}

void MemoryFlow::derive(const Value* result, const Value* source) {
  if (!facts[result->id()].is_mutable || !facts[source->id()].is_mutable) return;
  collapse(source);
  unite(result->id(), source->id());
  sources_.emplace_back(result->id(), source->id());
}

void MemoryFlow::find_returned(const Graph& graph) {
  std::vector<uint32_t> pending;
  const auto reach = [&](uint32_t id) {
    if (!facts[id].is_returned) pending.push_back(id);
    facts[id].is_returned = true;
  };
  for (const Value* output : graph.outputs()) {
    if (facts[output->id()].is_mutable) reach(output->id());
  }
  // Like the caller, `is` can tell two equal tensors from one.
  for (const Value* operand : compared_) reach(operand->id());

  // Where writes store references, any member of a class may come to hold any other.
  for (uint32_t id = 0; id < facts.size(); ++id) {
    const uint32_t root = class_of(id);
    if (!facts[root].stores) continue;
    sources_.insert(sources_.end(), {{id, root}, {root, id}});
    if (facts[root].persists) reach(id);
  }

  // Each result's sources, as a list linked through `next`.
  std::vector<uint32_t> first(facts.size());
  std::vector<uint32_t> next(sources_.size());
  for (uint32_t link = 0; link < sources_.size(); ++link) {
    next[link] = std::exchange(first[sources_[link].first], link + 1);
  }
  while (!pending.empty()) {
    uint32_t link = first[pending.back()];
    pending.pop_back();
    for (; link != 0; link = next[link - 1]) reach(sources_[link - 1].second);
  }
}

}  // namespace fuseline
