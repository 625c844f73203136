#include "loops/arena.h"

#include <algorithm>

#include "target/target.h"

namespace fuseline::backend {
namespace {

struct Allocation {
  IntExpr offset;
  IntExpr bytes;
  int last;
};

IntExpr padded(const IntExpr& bytes) { return ceil_div(bytes, kAlignment) * kAlignment; }

/// The lowest gap that fits. `live` is sorted by offset.
IntExpr first_fit(std::vector<Allocation>& live, const Lifetime& buffer) {
  std::erase_if(live, [&](const Allocation& block) { return block.last < buffer.first; });
  const IntExpr bytes = padded(buffer.bytes);
  IntExpr offset;
  auto next = live.begin();
  for (; next != live.end() && !provably_at_most(offset + bytes, next->offset); ++next) {
    offset = next->offset + next->bytes;
  }
  return live.insert(next, {offset, bytes, buffer.last})->offset;
}

/// A free slot that is large enough for all sizes, or else a new one at `end`.
IntExpr reuse_slot(std::vector<Allocation>& slots, const Lifetime& buffer, IntExpr& end) {
  auto slot = std::find_if(slots.begin(), slots.end(), [&](const Allocation& block) {
    return block.last < buffer.first && provably_at_most(buffer.bytes, block.bytes);
  });
  if (slot == slots.end()) {
    slot = slots.insert(slot, {end, buffer.bytes, 0});
    end += padded(buffer.bytes);
  }
  slot->last = buffer.last;
  return slot->offset;
}

}  // namespace

ArenaLayout plan_arena(const std::vector<Lifetime>& buffers) {
  ArenaLayout layout{Shape(buffers.size()), 0};
  std::vector<Allocation> live;
  for (size_t index = 0; index < buffers.size(); ++index) {
    if (!buffers[index].bytes.is_constant()) continue;
    layout.offsets[index] = first_fit(live, buffers[index]);
    layout.bytes = max(layout.bytes, layout.offsets[index] + padded(buffers[index].bytes));
  }

  // Sizes that are known only at run time come after all the others.
  std::vector<Allocation> slots;
  for (size_t index = 0; index < buffers.size(); ++index) {
    if (!buffers[index].bytes.is_constant())
      layout.offsets[index] = reuse_slot(slots, buffers[index], layout.bytes);
  }
  return layout;
}

}  // namespace fuseline::backend
