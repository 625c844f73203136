#include "passes/alias_analysis.h"

#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

/// The first two histories: that of what is never written, and one with every write.
constexpr uint32_t kUntouched = 0;
constexpr uint32_t kEveryWrite = 1;

/// A container with more written classes than this counts as reached by every write, which bounds
/// the cost of a question about it.
constexpr size_t kMostParts = 32;

constexpr uint32_t kEnd = UINT32_MAX;

}  // namespace

AliasAnalysis::AliasAnalysis(const Graph& graph)
    : flow_(graph), histories_(2), history_of_(graph.value_count()), is_read_(flow_.facts.size()) {
  if (flow_.writes.empty()) return;
  record_writes();
  for (const Value* container : flow_.containers) {
    if (flow_.facts[container->id()].is_exact) record_container(*container);
  }
}

void AliasAnalysis::record_writes() {
  std::vector<uint32_t> of_class(flow_.facts.size(), kUntouched);
  for (const MemoryFlow::Write& write : flow_.writes) {
    uint32_t& own = of_class[flow_.class_of(write.value)];
    if (own == kUntouched) {
      own = histories_.size();
      histories_.emplace_back();
    }
    for (const uint32_t index : {own, kEveryWrite}) {
      histories_[index].writes.push_back(write.position);
      if (write.resizes) histories_[index].resizes.push_back(write.position);
    }
  }
  for (uint32_t id = 0; id < history_of_.size(); ++id) {
    history_of_[id] = of_class[flow_.class_of(id)];
  }
}

void AliasAnalysis::record_container(const Value& container) {
  std::vector<uint32_t> parts;
  for (const Value* item : container.node()->inputs()) {
    const uint32_t index = history_of_[item->id()];
    if (!histories_[index].writes.empty()) parts.push_back(index);
    append(parts, histories_[index].parts);
  }
  if (parts.empty()) return;
  std::ranges::sort(parts);
  parts.erase(std::unique(parts.begin(), parts.end()), parts.end());
  if (parts.size() > kMostParts) parts = {kEveryWrite};
  history_of_[container.id()] = histories_.size();
  histories_.push_back({.parts = std::move(parts)});
}

bool AliasAnalysis::changes_within(const Value* value, Change change, uint32_t first,
                                   uint32_t last) const {
  const auto has_change = [&](uint32_t index) {
    const History& history = histories_[index];
    const auto& positions = change == Change::kWrite ? history.writes : history.resizes;
    const auto next = std::ranges::lower_bound(positions, first);
    return next != positions.end() && *next <= last;
  };
  const uint32_t own = history_of_[value->id()];
  return has_change(own) || any_of(histories_[own].parts, has_change);
}

bool AliasAnalysis::may_be_written(const Value* value) const {
  return knows(value) && history_of_[value->id()] != kUntouched;
}

bool AliasAnalysis::may_be_resized(const Value* value) const {
  return may_be_written(value) && changes_within(value, Change::kResize, 0, kEnd);
}

bool AliasAnalysis::may_change_later(const Value* value, Change change) const {
  if (!may_be_written(value)) return false;
  // A constant lives on from one call to the next, so what is written before it is also after it.
  uint32_t first = value->node()->kind == kConstant ? 0 : flow_.facts[value->id()].position + 1;
  for (const Block* block = value->node()->owner(); block->owner();
       block = block->owner()->owner()) {
    const auto loop = flow_.loops.find(block->owner());
    if (loop != flow_.loops.end()) first = std::min(first, loop->second.first);
  }
  return changes_within(value, change, first, kEnd);
}

bool AliasAnalysis::may_change_between(const Value* value, Change change, const Value* start,
                                       const Node& node) const {
  if (!may_be_written(value)) return false;
  if (!knows(start) || !knows(node.output())) return changes_within(value, change, 0, kEnd);

  // In a loop that `start` is outside of, what follows `node` comes before its next run.
  uint32_t last = flow_.facts[node.output()->id()].position - 1;
  for (const Block* block = node.owner(); block != start->node()->owner();
       block = block->owner()->owner()) {
    const auto loop = flow_.loops.find(block->owner());
    if (loop != flow_.loops.end()) last = loop->second.last;
  }
  return changes_within(value, change, flow_.facts[start->id()].position + 1, last);
}

bool AliasAnalysis::may_be_returned(const Value* value) const {
  return knows(value) && flow_.facts[value->id()].is_returned;
}

bool AliasAnalysis::only_computes(const Node& node) const {
  if (node.outputs().empty() || !node.blocks().empty()) return false;
  return knows(node.output()) ? flow_.facts[node.output()->id()].is_computed : !has_effects(node);
}

bool AliasAnalysis::is_pure(const Node& node) const {
  const auto is_written = [&](const Value* value) { return may_be_written(value); };
  return only_computes(node) && !any_of(node.inputs(), is_written) &&
         !any_of(node.outputs(), is_written);
}

bool AliasAnalysis::only_refers(const Node& node) const {
  const auto is_exact = [&](const Value* value) {
    return knows(value) && flow_.facts[value->id()].is_exact;
  };
  return is_exact(node.output()) ||
         (!node.inputs().empty() && is_exact(node.inputs()[0]) && opens_container(node));
}

void AliasAnalysis::merge(const Value* kept, const Value* replaced) {
  if (knows(kept) && may_be_returned(replaced)) flow_.facts[kept->id()].is_returned = true;
}

void AliasAnalysis::note_read(const Value* value) {
  if (!may_be_written(value)) return;
  std::vector<const Value*> pending{value};
  while (!pending.empty()) {
    const Value* read = pending.back();
    pending.pop_back();
    const uint32_t root = flow_.class_of(read->id());
    if (is_read_[root]) continue;
    is_read_[root] = true;
    if (flow_.facts[read->id()].is_exact) append(pending, read->node()->inputs());
  }
}

bool AliasAnalysis::is_read(const Value* value) {
  if (!knows(value)) return true;
  const uint32_t root = flow_.class_of(value->id());
  return is_read_[root] || flow_.facts[root].persists;
}

}  // namespace fuseline
