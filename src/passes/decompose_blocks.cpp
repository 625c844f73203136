// Branches and loops, as memory that their blocks write. See `ops/control.h`.
//
// That memory gets a copy, where the program may only have given a tensor another name. So each
// result remembers which memory it may stand for. If a write could tell the two apart, the program
// is not one plan. If it may stand for an input, a tag beside it says whether it does.

#include "fuseline/support/ranges.h"
#include "ops/control.h"
#include "ops/notation.h"
#include "ops/operator.h"
#include "ops/seed.h"
#include "passes/decompose.h"
#include "passes/effects.h"
#include "passes/node_builder.h"
#include "tensor/bounded_sizes.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

using passes::is_constant;

/// Whether nothing but the one use of `value` can reach its memory.
bool is_disposable(const Value& value, const Node& user) {
  const Node& producer = *value.node();
  if (value.uses().size() != 1 || producer.owner() != user.owner()) return false;
  const Effects effects = effects_of(producer);
  return effects.schema && !effects.has(kMayAlias) &&
         !any_of(effects.schema->results, [](const Parameter& result) { return result.aliased; });
}

}  // namespace

Node* Decomposer::append_control(std::string_view kind, const std::vector<Sym>& operands) {
  const auto inputs = mapped(operands, [&](const Sym& operand) { return value_of(operand); });
  Node* node = block_->append(primitives.create(kind, inputs));
  node->source = current_->source;
  has_control = true;
  return node;
}

IntExpr Decomposer::read_integer(const Sym& tensor) {
  IntExpr symbol = runtime_symbol(symbols_++);
  append_control(control::kRead, {tensor})->attributes = {{"size", symbol}};
  last_reader_ = outermost_;
  return symbol;
}

void Decomposer::raise(const std::string& message) {
  settle();
  append_control(control::kRaise, {})->attributes = {{"message", Datum(message)}};
}

void Decomposer::check(const Sym& condition, const std::string& message) {
  if (condition.literal() && condition.literal()->integer() != 0) return;
  settle();
  Node* branch = append_control(control::kIf, {condition});
  primitives.add_block(branch);
  within(*primitives.add_block(branch), [&] { raise(message + whereabouts(current_->source)); });
}

void Decomposer::loop(const IntExpr& count, const LoopBody& iteration,
                      const std::optional<Sym>& goes_on) {
  settle();
  // Sizes may depend on the counter, unless its loop has no bound.
  const bool is_bounded = !depends_on_run(count) || is_data_size(count);
  const IntExpr counter = is_bounded && count != 0 ? data_size(symbols_++, count - 1)
                                                   : runtime_symbol(symbols_++, count);
  Node* node = append_control(control::kLoop, goes_on ? std::vector{*goes_on} : std::vector<Sym>());
  node->attributes = {{"counter", counter}, {"iterations", count}};
  within(*primitives.add_block(node), [&] { iteration(counter); });
}

/// Makes all memory hold what has been written to it, and the seed count the draws so far.
void Decomposer::settle() {
  if (seed_ && draws > 0)
    store(*seed_, ops::operator+(
                      *seed_, Scalar(static_cast<int64_t>(kSeedStep * std::exchange(draws, 0)))));
  for (Written& memory : in_order_) flush(memory);
}

void Decomposer::within(Block& block, const std::function<void()>& fill) {
  Block* outer = std::exchange(block_, &block);
  auto known_sizes = std::exchange(sizes_read_, {});
  const int64_t start = clock_;
  fill();
  // A block's writes make no new version of the memory for the nodes after it.
  if (clock_ != start) known_sizes.clear();
  sizes_read_ = std::move(known_sizes);
  for (Written& memory : in_order_) {
    if (!is_outside(memory)) memory.held = nullptr;
  }
  settle();
  for (Written& memory : in_order_) {
    while (is_outside(memory) && memory.version->node()->owner() == block_) {
      memory.version = memory.version->node()->inputs()[0];
      if (memory.version->node()->kind == kView)
        memory.version = memory.version->node()->inputs()[0];
    }
  }
  std::erase_if(written_, [&](const auto& entry) { return !is_outside(*entry.second); });
  in_order_.remove_if([&](const Written& memory) { return !is_outside(memory); });
  block_ = outer;
}

/// A write that is the plan's own doing. `value` must not be the memory of another.
void Decomposer::store(const Sym& target, const Sym& value) {
  write({Primitive::Kind::kWrite}, {target.stored(), value.stored()});
}

Sym Decomposer::empty(DType dtype, const Layout& layout) {
  Value* value =
      primitives.add_result(append_control(control::kEmpty, {}), stored_type(dtype, layout));
  return Sym({.tracer = this, .dtype = dtype, .layout = layout, .value = value});
}

/// `result` is the name that `value` has after its loop.
Decomposer::Slot Decomposer::slot_for(const Value& value, const Value& result) {
  const Type& type = value.type;
  if (type.is(Type::Kind::kInt)) return {Type::Kind::kInt, empty(DType::kInt64, {})};
  if (type.is(Type::Kind::kBool)) return {Type::Kind::kBool, empty(DType::kBool, {})};
  if (type.is(Type::Kind::kFloat)) return {Type::Kind::kFloat, empty(DType::kFloat64, {})};
  const std::optional<Layout> layout = type.details().layout();
  require<Undecided>(layout && type.details().dtype(),
                     "%{} has no type that is the same on all paths", value.name);
  require<Undecided>(layout->dense_order().has_value(), "%{} has gaps or repeats", value.name);
  // A copy would hide whether a complex tensor is a conjugate, or an input's parts.
  require<Undecided>(!is_complex(dtype_of(value)) || copies_results ||
                         !(aliases_->may_be_returned(&value) || aliases_->may_be_returned(&result)),
                     "%{} is complex, and may be returned", value.name);
  Slot slot{Type::Kind::kTensor, empty(dtype_of(value), *layout)};
  SlotAliases& entry = slot_aliases_[slot.memory.storage().value];
  entry.node = outermost_;
  if (!copies_results && (aliases_->may_be_returned(&value) || aliases_->may_be_returned(&result)))
    entry.tag = empty(DType::kInt64, {});
  return slot;
}

Arg Decomposer::contents(const Slot& slot) {
  if (slot.kind == Type::Kind::kInt) return read_integer(slot.memory);
  if (slot.kind == Type::Kind::kBool) return Element{slot.memory};
  return slot.kind == Type::Kind::kFloat ? Arg(Real{.traced = slot.memory, .from_data = true})
                                         : Arg(slot.memory);
}

Sym Decomposer::tag_of(const Sym& tensor) {
  const Value* memory = tensor.storage().value;
  const IntExpr offset = tensor.layout().offset * kTagBase;
  if (memory->node() == primitives.body().head()) {
    require<Undecided>(places_.at(memory) < kTagBase, "there are too many inputs");
    return size(offset + places_.at(memory));
  }
  const auto entry = slot_aliases_.find(memory);
  const std::optional<Sym> tag = entry == slot_aliases_.end() ? std::nullopt : entry->second.tag;
  if (!tag) return literal(int64_t{-1});
  using namespace ops;  // NOLINT(google-build-using-namespace)
  return offset == 0 ? *tag : where(*tag < 0, *tag, *tag + size(offset));
}

/// Copies `values` to `slots`, all at once. Returns for each what memory it may now stand for.
std::vector<Decomposer::Memories> Decomposer::fill(const std::vector<Slot>& slots,
                                                   const Args& values,
                                                   const std::vector<bool>& are_disposable) {
  std::vector<std::pair<Sym, Sym>> writes;
  std::vector<Memories> sources(slots.size());
  std::map<const Value*, const Value*> first_takers;
  for (size_t index = 0; index < slots.size(); ++index) {
    const Sym& memory = slots[index].memory;
    if (values[index].is<None>()) continue;
    const Sym value = values[index].as_tensor(*this);
    require<Undecided>(values[index].kind() == slots[index].kind &&
                           value.dtype() == memory.dtype() &&
                           decide_equal(value.sizes(), memory.sizes()),
                       "a value has not the same type on all paths");
    if (!value.shares_storage(memory) || value.layout() != memory.layout())
      writes.emplace_back(memory, value.copy(memory.dtype(), memory.layout()));
    if (slots[index].kind != Type::Kind::kTensor) continue;

    if (const std::optional<Sym> tag = slot_aliases_.at(memory.storage().value).tag)
      writes.emplace_back(*tag, tag_of(value).copy(DType::kInt64, {}));
    const Value* source = value.storage().value;
    if (const auto entry = slot_aliases_.find(source); entry != slot_aliases_.end())
      sources[index] = entry->second.memories;
    const bool is_spent = are_disposable.empty() ? source->node()->owner() == block_ &&
                                                       source->node()->kind != kConstant
                                                 : are_disposable[index];
    if (!is_spent) sources[index].insert(source);
    if (const auto [taker, is_first] = first_takers.try_emplace(source, memory.storage().value);
        !is_first)
      sources[index].insert(taker->second);
  }
  for (const auto& [memory, value] : writes) store(memory, value);
  return sources;
}

void Decomposer::note_aliases(const Slot& slot, const Memories& memories) {
  const Value* own = slot.memory.storage().value;
  for (const Value* memory : memories) {
    if (memory == own) continue;
    slot_aliases_.at(own).memories.insert(memory);
    possible_aliases_.push_back({own, memory, loop_start_.value_or(clock_), outermost_});
  }
}

void Decomposer::run_if(const Node& node) {
  const Sym condition = read(node.inputs())[0].as_tensor(*this);
  const auto slots =
      mapped(node.outputs(), [&](const Value* output) { return slot_for(*output, *output); });
  settle();
  Node* branch = append_control(control::kIf, {condition});
  std::vector<Memories> sources[2];
  for (const size_t side : {0, 1}) {
    const Block& block = *node.blocks()[side];
    within(*primitives.add_block(branch), [&] {
      if (run(block)) sources[side] = fill(slots, read(block.outputs()));
    });
  }
  for (const std::vector<Memories>& side : sources) {
    for (size_t index = 0; index < side.size(); ++index) note_aliases(slots[index], side[index]);
  }
  current_ = &node;
  define(node.outputs(), mapped(slots, [&](const Slot& slot) { return contents(slot); }));
}

void Decomposer::run_loop(const Node& node) {
  const Block& body = *node.blocks()[0];
  const Args arguments = read(node.inputs());
  const IntExpr iterations = arguments[0].integer();
  const bool is_counted =
      is_constant(node.inputs()[1], true) && is_constant(body.outputs()[0], true);
  const bool runs_once = is_constant(node.inputs()[1], true) && !depends_on_run(iterations) &&
                         decide_less(0, iterations);

  // The condition, unless it always holds, is carried like the rest.
  const ptrdiff_t skipped = is_counted ? 1 : 0;
  const std::vector<Value*> firsts(node.inputs().begin() + 1 + skipped, node.inputs().end());
  const std::vector<Value*> nexts(body.outputs().begin() + skipped, body.outputs().end());
  std::vector<Slot> slots;
  if (!is_counted) slots.push_back({Type::Kind::kBool, empty(DType::kBool, {})});
  for (size_t index = 1; index < body.inputs().size(); ++index)
    slots.push_back(slot_for(*body.inputs()[index], *node.outputs()[index - 1]));
  const auto carried = [&] {
    return mapped(std::vector(slots.begin() + 1 - skipped, slots.end()),
                  [&](const Slot& slot) { return contents(slot); });
  };

  const std::optional<int64_t> outer_start =
      std::exchange(loop_start_, loop_start_.value_or(clock_));
  const auto at_first =
      fill(slots, read(firsts),
           mapped(firsts, [&](const Value* first) { return is_disposable(*first, node); }));
  for (size_t index = 0; index < slots.size(); ++index) note_aliases(slots[index], at_first[index]);
  forget_literals(node);
  settle();

  const IntExpr counter = runtime_symbol(symbols_++, iterations);
  Node* loop = append_control(control::kLoop,
                              is_counted ? std::vector<Sym>() : std::vector{slots[0].memory});
  loop->attributes = {{"counter", counter}, {"iterations", iterations}};
  std::vector<Memories> at_last(slots.size());
  sizes_read_.clear();
  within(*primitives.add_block(loop), [&] {
    Args inputs{counter};
    fuseline::append(inputs, carried());
    define(body.inputs(), inputs);
    if (run(body)) at_last = fill(slots, read(nexts));
  });

  // What stands for one carried value may, some iterations later, stand for any other's.
  Memories all;
  for (const auto& sources : {at_first, at_last}) {
    for (const Memories& memories : sources) all.insert(memories.begin(), memories.end());
  }
  for (size_t index = 0; index < slots.size(); ++index) {
    const Value* own = slots[index].memory.storage().value;
    const auto is_passed = [&](const Slot& other) {
      return &other != &slots[index] && at_last[index].contains(other.memory.storage().value);
    };
    if (runs_once && slots[index].kind == Type::Kind::kTensor)
      slot_aliases_.at(own).memories.clear();
    note_aliases(slots[index], any_of(slots, is_passed) ? all : at_last[index]);
  }
  loop_start_ = outer_start;
  current_ = &node;
  last_reader_ = outermost_;
  define(node.outputs(), carried());
}

/// An iteration may read what an earlier one has written.
void Decomposer::forget_literals(const Node& loop) {
  for (const Node* node : loop.blocks()[0]->all_nodes()) {
    for (const Value* input : node->inputs()) {
      if (!aliases_->may_be_written(input)) continue;
      values_[input->id()].any_leaf([](const Arg& leaf) {
        if (leaf.is<Sym>()) leaf.tensor().storage().literal.reset();
        return false;
      });
    }
  }
}

void Decomposer::require_unseen_copies(const Args& results) {
  const auto is_written_since = [&](const Value* memory, int64_t time) {
    const auto last = last_writes_.find(memory);
    return last != last_writes_.end() && last->second >= time;
  };
  for (const PossibleAlias& alias : possible_aliases_) {
    outermost_ = alias.node;
    require<Undecided>(!is_written_since(alias.copy, alias.since) &&
                           !is_written_since(alias.original, alias.since),
                       "a tensor that is written may or may not be another, by the path taken");
  }
  if (copies_results || slot_aliases_.empty()) return;

  std::map<const Value*, const Value*> holders;
  const auto visit = [&](const Arg& leaf) {
    if (!leaf.is<Sym>()) return false;
    const Value* own = leaf.tensor().storage().value;
    const auto entry = slot_aliases_.find(own);
    Memories memories = entry == slot_aliases_.end() ? Memories() : entry->second.memories;
    memories.insert(own);
    return any_of(memories, [&](const Value* memory) {
      if (memory->node() == primitives.body().head() || memory->node()->kind == kConstant)
        return false;
      const Value* holder = holders.try_emplace(memory, own).first->second;
      if (holder != own)
        outermost_ = slot_aliases_.at(entry == slot_aliases_.end() ? holder : own).node;
      return holder != own;
    });
  };
  require<Undecided>(!Arg::tuple(results).any_leaf(visit),
                     "two results may or may not be one tensor, by the path taken");
}

}  // namespace fuseline
