// Dicts, which are sequences of pairs. A lookup takes linear time.

#include "ops/families/script/containers.h"
#include "ops/families/script/numbers.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

constexpr Traits kMovesEntries = kMayAlias | kMovesItems;

auto find_entry(const Arg& dict, const Arg& key) {
  return std::ranges::find_if(dict.items(),
                              [&](const Arg& pair) { return is_equal(pair.items()[0], key); });
}

bool has_key(const Arg& dict, const Arg& key) {
  return find_entry(dict, key) != dict.items().end();
}

Arg value_at(const Arg& dict, const Arg& key) {
  const auto found = find_entry(dict, key);
  require<ExecutionError>(found != dict.items().end(), "KeyError: {}", key.str());
  return found->items()[1];
}

Arg value_or(const Arg& dict, const Arg& key, Invocation& call) {
  if (has_key(dict, key)) return value_at(dict, key);
  return call.arguments.size() > 2 ? call.arguments[2] : Arg();
}

Arg set_item(const Arg& dict, const Arg& key, const Arg& value) {
  const Arg pair = Arg::tuple({key, admitted(dict, value)});
  if (const auto found = find_entry(dict, key); found != dict.items().end()) {
    *found = pair;
  } else {
    dict.items().push_back(pair);
  }
  return dict;
}

Arg update(const Arg& dict, const Arg& pairs) {
  // A key that is not known must stop this before anything has changed.
  const Arg result = Arg::container(Type::Kind::kDict, dict.items());
  for (const Arg& pair : pairs.items())
    set_item(result, pair.items().at(0), admitted(dict, pair.items().at(1)));
  dict.items() = result.items();
  return dict;
}

Arg pop(const Arg& dict, const Arg& key, Invocation& call) {
  if (call.arguments.size() > 2 && !has_key(dict, key)) return call.arguments[2];
  Arg value = value_at(dict, key);
  dict.items().erase(find_entry(dict, key));
  return value;
}

Arg empty_dict() { return Arg::container(Type::Kind::kDict, {}); }

Arg construct(Invocation& call) {
  require(call.arguments.size() % 2 == 0, "it needs a value for each key");
  Arg dict = empty_dict();
  for (size_t index = 0; index < call.arguments.size(); index += 2)
    set_item(dict, call.arguments[index], call.arguments[index + 1]);
  return dict;
}

template <size_t index>
Arg column(const Arg& dict) {
  return Arg::list(mapped(dict.items(), [](const Arg& pair) { return pair.items()[index]; }));
}

}  // namespace

void add_dicts(Table& table) {
  table.add("prim::DictConstruct(...) -> Dict(Any, t)", construct, kMovesEntries | kReadsType);
  table.add("aten::dict() -> Dict(Any, t)", empty_dict, kReadsType);
  table.add(
      "aten::dict.pairs(t[] inputs) -> Dict(Any, v) aten::dict.dict(Dict(Any, t)(a) self) -> "
      "Dict(Any, "
      "t)",
      [](const Arg& pairs) { return update(empty_dict(), pairs); }, kMovesEntries);

  table.add("aten::__getitem__.dict(Dict(Any, t) self, k key) -> t(*)", value_at, kMovesEntries);
  table.add(
      "aten::get.dict(Dict(Any, t) self, k key) -> t(*)? "
      "aten::get.or_default(Dict(Any, t) self, k key, t default_value) -> t(*)",
      value_or, kMovesEntries);
  table.add("aten::__contains__.dict(Dict(Any, t) dict, k key) -> bool", has_key, kMovesItems);
  table.add("aten::keys.dict(Dict(Any, t) self) -> k[](*)", column<0>, kMovesEntries);
  table.add("aten::values.dict(Dict(Any, t) self) -> t[](*)", column<1>, kMovesEntries);
  table.add(
      "aten::items.dict(Dict(Any, t) self) -> ((k, t)[])",
      [](const Arg& dict) { return Arg::list(dict.items()); }, kMovesEntries);

  table.add("aten::_set_item.dict(Dict(Any, t)(a!) l, k(b -> *) idx, t(c -> *) v) -> ()", set_item,
            kMovesItems);
  table.add("aten::update.dict(Dict(Any, t)(a!) self, Dict(Any, t) to_add) -> ()", update,
            kMovesItems);
  table.add(
      "aten::setdefault.dict(Dict(Any, t)(a!) self, k(b -> *) key, t(c -> *) default_value) -> "
      "t(*)",
      [](const Arg& dict, const Arg& key, const Arg& value) {
        return value_at(has_key(dict, key) ? dict : set_item(dict, key, value), key);
      },
      kMovesEntries);
  table.add(
      "aten::pop.dict(Dict(Any, t)(a!) self, k key) -> t(*) "
      "aten::pop.or_default(Dict(Any, t)(a!) self, k key, t default_value) -> t(*) "
      "aten::Delete.dict(Dict(Any, t)(a!) self, k key) -> ()",
      pop, kMovesEntries);
}

}  // namespace fuseline::ops
