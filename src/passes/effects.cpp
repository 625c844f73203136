#include "passes/effects.h"

#include <unordered_map>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

/// Null if `text` is not a schema that we can read.
const Schema* parsed(const std::string& text) {
  thread_local std::unordered_map<std::string, std::vector<Schema>> cache;
  const auto [place, is_new] = cache.try_emplace(text);
  try {
    if (is_new) place->second = parse_schemas(text);
  } catch (const Error&) {
    return nullptr;
  }
  return place->second.size() == 1 ? &place->second.front() : nullptr;
}

const Schema* carried_schema(const Node& node) {
  const Attribute* attribute = node.find_attribute("schema");
  const Datum* text = attribute ? std::get_if<Datum>(&attribute->value) : nullptr;
  const Schema* schema =
      text && text->is<std::string>() ? parsed(text->as<std::string>()) : nullptr;
  const bool fits =
      schema && (schema->variadic || node.inputs().size() <= schema->arguments.size());
  return fits ? schema : nullptr;
}

/// A type variable or `Any` says nothing of where a value comes from.
bool is_open(const Type& type) {
  return type.is(Type::Kind::kOther) || type.is(Type::Kind::kUntyped) ||
         any_of(type.elements(), is_open);
}

Traits implied_traits(const Schema& schema) {
  if (schema.results.empty() && !schema.variadic_results) {
    return schema.writes() ? kNoTraits : kHasEffect;  // There is no other reason to call it.
  }
  const auto has_open_type = [](const Parameter& result) { return is_open(result.type); };
  return schema.variadic_results || any_of(schema.results, has_open_type) ? kMayAlias : kNoTraits;
}

Traits carried_traits(const Node& node) {
  constexpr std::pair<std::string_view, Traits> kFlags[] = {
      {"random", kRandom}, {"resizes", kResizes}, {"aliases", kMayAlias}};
  Traits traits = kNoTraits;
  for (const Attribute& attribute : node.attributes) {
    const Datum* value = std::get_if<Datum>(&attribute.value);
    for (const auto& [name, trait] : kFlags) {
      if (attribute.name == name && !(value && value->identical(0))) traits = traits | trait;
    }
  }
  return traits;
}

}  // namespace

Effects effects_of(const Node& node) {
  if (const Operator* op = find_operator(node)) {
    return {&op->schema, op->traits | carried_traits(node)};
  }
  const Schema* schema = carried_schema(node);
  if (!schema) return {};
  return {schema, kReadsType | implied_traits(*schema) | carried_traits(node)};
}

bool has_effects(const Node& node) {
  if (node.kind == kConstant) return false;
  if (node.kind != kIf && node.kind != kLoop) {
    return !node.blocks().empty() || !effects_of(node).is_pure();
  }
  return any_of(node.blocks(), [](const Block* block) {
    return any_of(block->nodes(), [](const Node* inner) { return has_effects(*inner); });
  });
}

}  // namespace fuseline
