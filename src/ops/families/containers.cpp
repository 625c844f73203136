// Lists, tuples, optionals and exceptions.

#include "ops/table.h"

namespace fuseline::ops {
namespace {

Arg item_at(const Arg& sequence, int64_t index) {
  const auto size = std::ssize(sequence.items());
  require<ExecutionError>(index >= -size && index < size, "{}", index_error(index, size));
  return sequence.items()[index < 0 ? index + size : index];
}

bool is_same(const Arg& a, const Arg& b) {
  if (a.is<None>() || b.is<None>()) return a.is<None>() && b.is<None>();
  require<Unsupported>(a.is<bool>() && b.is<bool>(),
                       "only None and bools can be compared by identity");
  return a.integer() == b.integer();
}

int depth_of(const Arg& value) {
  int depth = 0;
  if (!value.is_sequence()) return depth;
  for (const Arg& item : value.items()) depth = std::max(depth, depth_of(item));
  return depth + 1;
}

Arg within_nesting(Arg container) {
  require(depth_of(container) <= kMaxNesting, "containers are nested more than {} deep",
          kMaxNesting);
  return container;
}

bool holds(const Arg& value, const Arg& list) {
  return value.is_sequence() &&
         (&value.items() == &list.items() ||
          any_of(value.items(), [&](const Arg& item) { return holds(item, list); }));
}

Arg append_item(const Arg& list, const Arg& item) {
  require(!holds(item, list), "a list cannot hold itself");
  within_nesting(Arg::list({item}));
  list.items().push_back(item);
  return list;
}

}  // namespace

void add_containers(Table& table) {
  table.add(
      "prim::ListConstruct(...) -> t[]",
      [](Invocation& call) { return within_nesting(Arg::list(call.arguments)); },
      kMayAlias | kReadsType);
  table.add(
      "prim::TupleConstruct(...) -> t",
      [](Invocation& call) { return within_nesting(Arg::tuple(call.arguments)); }, kMayAlias);
  table.add(
      "prim::ListUnpack(t[] list) -> ... prim::TupleUnpack(Any tup) -> ... "
      "prim::unchecked_cast(t x) -> t",
      [](const Arg& value) { return value; }, kMayAlias);
  table.add(
      "aten::__getitem__.t(t[](a) list, int idx) -> t(*) prim::TupleIndex(Any tup, int i) -> Any",
      item_at, kMayAlias);
  table.add("aten::len.t(t[] a) -> int",
            [](const Arg& list) { return static_cast<int64_t>(list.items().size()); });
  table.add("aten::append.t(t[](a!) self, t(c -> *) el) -> t[](a!)", append_item);
  table.add(
      "aten::add.t(t[] a, t[] b) -> t[]",
      [](const Arg& a, const Arg& b) {
        std::vector<Arg> items = a.items();
        append(items, b.items());
        return Arg::list(std::move(items));
      },
      kMayAlias);

  table.add("aten::__is__(t1 self, t2 obj) -> bool", is_same);
  table.add("aten::__isnot__(t1 self, t2 obj) -> bool",
            [](const Arg& a, const Arg& b) { return !is_same(a, b); });
  table.add("prim::Uninitialized() -> Any", [] { return Arg(); }, kHasEffect);
  table.add(
      "prim::RaiseException(str msg, str? cls=None) -> ()",
      [](const std::string& message) -> Arg { fail<ExecutionError>("{}", message); }, kHasEffect);
}

}  // namespace fuseline::ops
