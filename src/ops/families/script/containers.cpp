// Lists, tuples, optionals and exceptions.

#include "ops/families/script/containers.h"

#include <set>

#include "fuseline/ir/parser.h"
#include "ir/literal_parser.h"
#include "ops/compose.h"
#include "ops/families/script/numbers.h"
#include "ops/state.h"

namespace fuseline::ops {
namespace {

using Items = std::vector<Arg>;
using Bound = std::optional<int64_t>;

/// What only moves items may return them, and so alias its arguments.
constexpr Traits kMoves = kMayAlias | kMovesItems;
constexpr int64_t kMostItems = 1 << 26;

Items::iterator place_in(const Arg& sequence, int64_t index) {
  const auto size = std::ssize(sequence.items());
  require<ExecutionError>(index >= -size && index < size, "{}", index_error(index, size));
  return sequence.items().begin() + (index < 0 ? index + size : index);
}

Items::iterator find_item(const Arg& list, const Arg& wanted) {
  return std::ranges::find_if(list.items(),
                              [&](const Arg& item) { return is_equal(item, wanted); });
}

Items::iterator require_item(const Arg& list, const Arg& wanted) {
  const auto found = find_item(list, wanted);
  require<ExecutionError>(found != list.items().end(), "{} is not in the list", wanted.str());
  return found;
}

bool is_none(const Arg& value) {
  using enum Type::Kind;
  const Type::Kind kind = value.kind();
  require<Undecided>(kind != kOptional && kind != kUntyped && kind != kOther,
                     "whether it is None depends on the data");
  return kind == kNone;
}

bool is_same(const Arg& a, const Arg& b) {
  if (is_none(a) || is_none(b)) return is_none(a) && is_none(b);
  if (a.kind() == Type::Kind::kBool && b.kind() == a.kind()) return a.integer() == b.integer();
  require<Undecided>(!a.is<Unknown>() && !b.is<Unknown>(), "which value it is depends on the data");
  if (a.is_sequence() && b.is_sequence() && !a.is_tuple()) return &a.items() == &b.items();
  require<Unsupported>(a.is<Sym>() && b.is<Sym>(),
                       "only None, bools, tensors, lists and dicts can be compared by identity");

  const Sym& x = a.tensor();
  const Sym& y = b.tensor();
  if (x.object != y.object || x.sizes() != y.sizes() || x.layout().strides != y.layout().strides)
    return false;
  if (x.shares_storage(y)) return x.layout().offset == y.layout().offset;
  // Tensors that come from outside have no number, and are told apart by their owners.
  return x.storage().tensor.is_same_object(y.storage().tensor);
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

bool leads_to(const Arg& value, const Arg& container) {
  return value.is_sequence() &&
         (&value.items() == &container.items() ||
          any_of(value.items(), [&](const Arg& item) { return leads_to(item, container); }));
}

Arg extend(const Arg& list, const Arg& more) {
  require<ExecutionError>(std::ssize(list.items()) + std::ssize(more.items()) <= kMostItems,
                          "a list can hold at most {} items", kMostItems);
  for (const Arg& item : Items(more.items())) list.items().push_back(admitted(list, item));
  return list;
}

Arg repeated_list(const Arg& list, int64_t times) {
  const Items& items = list.items();
  require<ExecutionError>(items.empty() || times <= kMostItems / std::ssize(items),
                          "a list can hold at most {} items", kMostItems);
  Items result;
  for (; times > 0 && !items.empty(); --times) append(result, items);
  return Arg::list(std::move(result));
}

Arg slice_list(const Arg& list, Bound start, Bound end, Bound step) {
  const Items& items = list.items();
  return Arg::list(mapped(slice_positions(std::ssize(items), start, end, step),
                          [&](int64_t position) { return items[position]; }));
}

Arg sorted(const Arg& list, bool is_reversed) {
  std::multiset<Arg, std::function<bool(const Arg&, const Arg&)>> items(
      [&](const Arg& a, const Arg& b) { return is_reversed ? is_less(b, a) : is_less(a, b); });
  items.insert(list.items().begin(), list.items().end());
  return Arg::list({items.begin(), items.end()});
}

bool is_true(const Arg& item) {
  return item.is<std::string>() ? !item.text().empty() : !is_equal(item, false);
}

void add_list_writes(Table& table) {
  table.add(
      "aten::append.t(t[](a!) self, t(c -> *) el) -> t[](a!)",
      [](const Arg& list, const Arg& item) { return extend(list, Arg::list({item})); },
      kMovesItems);
  table.add(
      "aten::extend.t(t[](a!) self, t[] other) -> () aten::add_.t(t[](a!) self, t[] b) -> t[](a!)",
      extend, kMoves);
  table.add(
      "aten::_set_item.t(t[](a!) l, int idx, t(b -> *) el) -> t[](a!)",
      [](const Arg& list, int64_t index, const Arg& item) {
        *place_in(list, index) = admitted(list, item);
        return list;
      },
      kMovesItems);
  table.add(
      "aten::insert.t(t[](a!) self, int idx, t(b -> *) el) -> ()",
      [](const Arg& list, int64_t index, const Arg& item) {
        Items& items = list.items();
        const int64_t size = std::ssize(items);
        items.insert(items.begin() + std::clamp<int64_t>(index < 0 ? index + size : index, 0, size),
                     admitted(list, item));
        return Arg();
      },
      kMovesItems);
  table.add(
      "aten::pop.t(t[](a!) self, int idx=-1) -> t(*) aten::Delete.t(t[](a!) self, int idx) -> ()",
      [](const Arg& list, int64_t index) {
        const auto place = place_in(list, index);
        Arg item = *place;
        list.items().erase(place);
        return item;
      },
      kMoves);
  table.add(
      "aten::clear.t(t[](a!) self) -> () aten::clear.dict(Dict(Any, t)(a!) self) -> ()",
      [](const Arg& container) {
        container.items().clear();
        return Arg();
      },
      kMovesItems);
  table.add(
      "aten::reverse.t(t[](a!) self) -> ()",
      [](const Arg& list) {
        std::ranges::reverse(list.items());
        return Arg();
      },
      kMovesItems);
  table.add(
      "aten::mul_.t(t[](a!) l, int n) -> t[](a!)",
      [](const Arg& list, int64_t times) {
        list.items() = repeated_list(list, times).items();
        return list;
      },
      kMovesItems);
  table.add("aten::remove.t(t[](a!) self, t el) -> ()", [](const Arg& list, const Arg& item) {
    list.items().erase(require_item(list, item));
    return Arg();
  });
  table.add("aten::sort.t(t[](a!) self, bool reverse=False) -> ()",
            [](const Arg& list, bool is_reversed) {
              list.items() = sorted(list, is_reversed).items();
              return Arg();
            });
}

void add_list_reads(Table& table) {
  table.add(
      "aten::__getitem__.t(t[](a) list, int idx) -> t(*) prim::TupleIndex(Any tup, int i) -> Any",
      [](const Arg& sequence, int64_t index) { return *place_in(sequence, index); }, kMoves);
  table.add(
      "aten::len.t(t[] a) -> int aten::len.dict(Dict(Any, t) self) -> int",
      [](const Arg& container) { return int64_t{std::ssize(container.items())}; }, kMovesItems);
  table.add(
      "aten::list.t(t[] l) -> t[] aten::copy.t(t[](a) self) -> t[] "
      "aten::copy.dict(Dict(Any, t)(a) self) -> Dict(Any, t)",
      [](const Arg& container) { return Arg::container(container.kind(), container.items()); },
      kMoves);
  table.add(
      "aten::add.t(t[] a, t[] b) -> t[]",
      [](const Arg& a, const Arg& b) { return extend(Arg::list(a.items()), b); }, kMoves);
  table.add("aten::mul.left_t(t[] l, int n) -> t[]", repeated_list, kMoves);
  table.add(
      "aten::mul.right_(int n, t[] l) -> t[]",
      [](int64_t times, const Arg& list) { return repeated_list(list, times); }, kMoves);
  table.add("aten::slice.t(t[] l, int? start=None, int? end=None, int step=1) -> t[]", slice_list,
            kMoves);

  table.add("aten::__contains__.list(t[] l, t item) -> bool", [](const Arg& list, const Arg& item) {
    return find_item(list, item) != list.items().end();
  });
  table.add("aten::index.list(t[] self, t el) -> int", [](const Arg& list, const Arg& item) {
    return int64_t{require_item(list, item) - list.items().begin()};
  });
  table.add("aten::count.list(t[] self, t el) -> int", [](const Arg& list, const Arg& wanted) {
    return int64_t{std::ranges::count_if(list.items(),
                                         [&](const Arg& item) { return is_equal(item, wanted); })};
  });
  table.add("aten::sorted.t(t[](a) self) -> t[]",
            [](const Arg& list) { return sorted(list, false); });
  table.add("aten::any.list(t[] self) -> bool",
            [](const Arg& list) { return any_of(list.items(), is_true); });
  table.add("aten::all.list(t[] self) -> bool",
            [](const Arg& list) { return all_of(list.items(), is_true); });
  table.add(
      "aten::sum.list(Scalar[] self) -> Scalar",
      [](Invocation& call, const Arg& list) {
        const Type& type = call.node.outputs().at(0)->type;
        Arg total = type.is(Type::Kind::kFloat) ? Arg(0.0) : Arg(int64_t{0});
        for (const Arg& item : list.items()) total = call_aten(call.tracer, "add", {total, item});
        return total;
      },
      kReadsType);
  table.add("prim::rangelist(int n) -> int[]", [](int64_t count) {
    Arg list = repeated_list(Arg::list({Arg()}), count);
    for (int64_t index = 0; index < count; ++index) list.items()[index] = index;
    return list;
  });
}

}  // namespace

const Arg& admitted(const Arg& container, const Arg& item) {
  require(!leads_to(item, container), "a container cannot hold itself");
  require(depth_of(item) < kMaxNesting, "containers are nested more than {} deep", kMaxNesting);
  return item;
}

std::string raised_text(const std::string& message, const std::string& kind) {
  return kind.empty() ? message : kind.substr(kind.rfind('.') + 1) + ": " + message;
}

Dims slice_positions(int64_t length, Bound start, Bound end, Bound given_step) {
  require<ExecutionError>(given_step != 0, "a slice's step cannot be zero");
  const int64_t step = std::clamp(given_step.value_or(1), -length - 1, length + 1);
  const int64_t before = step < 0 ? -1 : 0;
  const auto within = [&](int64_t index) {
    return std::clamp(index < 0 ? index + length : index, before, length + before);
  };
  const int64_t last = within(end.value_or(step < 0 ? INT64_MIN : INT64_MAX));
  Dims positions;
  for (int64_t position = within(start.value_or(step < 0 ? INT64_MAX : 0));
       step < 0 ? position > last : position < last; position += step)
    positions.push_back(position);
  return positions;
}

void add_containers(Table& table) {
  table.add(
      "prim::ListConstruct(...) -> t[]",
      [](Invocation& call) { return within_nesting(Arg::list(call.arguments)); },
      kMoves | kReadsType);
  table.add(
      "prim::TupleConstruct(...) -> t",
      [](Invocation& call) { return within_nesting(Arg::tuple(call.arguments)); }, kMoves);
  table.add(
      "prim::ListUnpack(t[] list) -> ... prim::TupleUnpack(Any tup) -> ... "
      "prim::unchecked_cast(t x) -> t prim::unchecked_unwrap_optional(t(a)? optional) -> t(a)",
      [](const Arg& value) { return value; }, kMoves);
  table.add(
      "aten::_unwrap_optional(t(a)? optional) -> t(a)",
      [](const Arg& value) {
        require<ExecutionError>(!is_none(value), "Unwrapping null optional");
        return value;
      },
      kMoves);
  add_list_reads(table);
  add_list_writes(table);

  table.add("aten::__is__(t1 self, t2 obj) -> bool", is_same, kMovesItems);
  table.add(
      "aten::__isnot__(t1 self, t2 obj) -> bool",
      [](const Arg& a, const Arg& b) { return !is_same(a, b); }, kMovesItems);
  table.add(
      fmt::format("{}(t initial) -> t {}(t value) -> ()", kGetState, kSetState),
      [](Tracer& tracer, const Arg& value) {
        require<Unsupported>(
            tracer.has_data(),
            "an attribute that is assigned needs a Program; write to a buffer in place instead");
        return value;
      },
      kMayAlias | kHasEffect);
  table.add("prim::isinstance(t value, str types) -> bool", [](const Arg& value,
                                                               const std::string& text) {
    Scanner scanner(text, "a tuple of types");
    return any_of(parse_type(scanner).elements(), [&](const Type& type) {
      if (type.str() == "list") return value.kind() == Type::Kind::kList;
      if (type.str() == "tuple") return value.kind() == Type::Kind::kTuple;
      if (type.str() == "dict") return value.kind() == Type::Kind::kDict;
      require<Unsupported>(!type.is(Type::Kind::kOther), "{} cannot be asked for", type.str());
      return type.admits(value.erased_type());
    });
  });
  table.add("prim::Uninitialized() -> Any", [] { return Arg(); }, kReadsType);
  table.add(
      "prim::RaiseException(str msg, str? cls=None) -> ()",
      [](const std::string& message, const std::optional<std::string>& kind) -> Arg {
        fail<ExecutionError>("{}", raised_text(message, kind.value_or("")));
      },
      kHasEffect);
}

}  // namespace fuseline::ops
