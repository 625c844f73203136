#include "passes/residual.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"

namespace fuseline::passes {
namespace {

const void* identity_of(const Arg& leaf) {
  if (leaf.is<Sym>()) return &leaf.tensor();
  return leaf.is<Element>() ? &leaf.element().storage() : &leaf.real().traced.value().storage();
}

/// The declared type says more of a container that is empty, or holds None.
Type container_type(const Arg& known, const Type& declared) {
  const Type& plain = declared.is(Type::Kind::kOptional) ? declared.element() : declared;
  const Type found = known.erased_type();
  if (plain.kind() == known.kind() && plain.admits(found)) return plain.erased();
  const auto is_alike = [&](const Arg& item) { return found.element().admits(item.erased_type()); };
  return !found.is(Type::Kind::kList) || all_of(known.items(), is_alike) ? found : Type::list({});
}

}  // namespace

Residual::Within::Within(Residual& residual, Scope& scope) : residual_(residual) {
  scope.outer = std::exchange(residual.scope_, &scope);
}

Node* Residual::place(Node* node) const {
  return node->insert_before(position ? position : scope_->block->tail());
}

Node* Residual::add(std::string_view kind, const std::vector<Value*>& inputs,
                    const std::vector<Type>& types) const {
  return place(graph_.create(kind, inputs, types));
}

Node* Residual::copy(const Node& model, const std::vector<Value*>& inputs) const {
  Node* node = add(model.kind, inputs, {});
  node->attributes = model.attributes;
  node->source = model.source;
  return node;
}

std::pair<Residual::Scope::Entry*, bool> Residual::entry_of(const Arg& tensor) const {
  for (Scope* scope = scope_; scope; scope = scope->outer) {
    const auto found = scope->objects.find(identity_of(tensor));
    if (found != scope->objects.end()) return {&found->second, scope == scope_};
  }
  return {};
}

Value* Residual::find(const Arg& leaf) const {
  if (leaf.is<Unknown>()) {
    const Scope* scope = scope_;
    while (scope && scope->block != leaf.unknown()->node()->owner()) scope = scope->outer;
    return scope ? leaf.unknown() : nullptr;
  }
  if (!leaf.is<IntExpr>()) {
    const Scope::Entry* entry = entry_of(leaf).first;
    return entry ? entry->value : nullptr;
  }
  for (const Scope* scope = scope_; scope; scope = scope->outer) {
    const auto found = scope->integers.find(leaf.integer());
    if (found != scope->integers.end()) return found->second;
  }
  return nullptr;
}

bool Residual::has(const Arg& known) const {
  return !known.any_leaf([&](const Arg& leaf) { return !leaf.is_constant() && !find(leaf); });
}

void Residual::bind(const Arg& known, Value* value) {
  if (has(known)) return;
  if (known.is<IntExpr>()) {
    scope_->integers.emplace(known.integer(), value);
  } else if (!known.is_sequence()) {
    scope_->objects.emplace(identity_of(known), Scope::Entry{value, known});
  } else {
    if (known.kind() == Type::Kind::kDict) {
      const Type pair = element_type(known.erased_type(), 0);
      value = add("aten::items", {value}, {Type::list(pair)})->output();
    }
    const Node* unpack = add(known.is_tuple() ? "prim::TupleUnpack" : "prim::ListUnpack", {value},
                             mapped(known.items(), [](const Arg& item) { return item.type(); }));
    for (size_t index = 0; index < known.items().size(); ++index)
      bind(known.items()[index], unpack->outputs()[index]);
  }
}

Value* Residual::value_of(const Arg& known, const Type& declared, bool will_be_written) {
  if (!known.is_sequence() && !known.is_constant()) {
    Value* value = find(known);
    require<InternalError>(value != nullptr, "{} has no value in the graph", known.str());
    return value;
  }
  if (known.is<None>() && !declared.admits(Type::Kind::kNone))
    return add(kUninitialized, {}, {declared.erased()})->output();
  if (!known.is_sequence()) return place(graph_.create_constant(known.constant()))->output();

  const Type type = container_type(known, declared);
  const auto is_typed = [](const Type& part) { return !part.is(Type::Kind::kUntyped); };
  if (known.is_constant() && !will_be_written && all_of(type.elements(), is_typed)) {
    Value* value = place(graph_.create_constant(known.constant()))->output();
    value->type = type;
    return value;
  }
  std::vector<Value*> items;
  for (size_t index = 0; index < known.items().size(); ++index) {
    const Arg& item = known.items()[index];
    if (known.kind() != Type::Kind::kDict) {
      items.push_back(value_of(item, element_type(type, index), will_be_written));
      continue;
    }
    for (const size_t part : {0, 1})
      items.push_back(value_of(item.items()[part], type.elements()[part], will_be_written));
  }
  const std::string_view kind = known.is_tuple() ? "prim::TupleConstruct" : kListConstruct;
  return add(known.kind() == Type::Kind::kDict ? "prim::DictConstruct" : kind, items, {type})
      ->output();
}

}  // namespace fuseline::passes
