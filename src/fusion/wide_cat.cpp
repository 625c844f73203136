// A cat of more parts than a nest has pieces is stored by one nest for each group of parts, since
// LLVM's time grows faster than a kernel's size. See `fuser.h`.

#include "fuseline/support/ranges.h"
#include "fusion/fuser.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// Where parts have dynamic sizes, an address has a term for each part of its group.
constexpr size_t kMaxDynamicParts = 8;

/// These runtime symbols are numbered past any that a program has.
IntExpr own_symbol(int64_t number) { return runtime_symbol((size_t{1} << 32) + number); }

}  // namespace

void Fuser::place_wide_cat(const Node& node, int64_t dim) {
  const int buffer = buffer_of(node.output());
  for (const ElementUse& use : facts(node.output()).uses) load(use, buffer);

  // A sum of many dynamic sizes is computed once, by the plan, and not in each address.
  const Layout whole = layout_of(*node.output());
  const bool has_long_sums = whole.sizes[dim].terms().size() > kMaxDynamicParts;
  Layout window = whole;
  Nest::Assignments first_assignments{{own_symbol(0), 0}};
  for (int64_t other = 0; other < whole.rank(); ++other) {
    if (whole.strides[other].terms().size() <= kMaxDynamicParts) continue;
    window.strides[other] = own_symbol(1 + other);
    first_assignments.emplace_back(window.strides[other], whole.strides[other]);
  }

  // The order leaves out dimensions of size 1, which may stand anywhere.
  Dims order = whole.dense_order().value();
  for (int64_t other = 0; other < whole.rank(); ++other) {
    if (!contains(order, other)) order.push_back(other);
  }

  const size_t group = has_long_sums ? kMaxDynamicParts : kMaxPieces;
  IntExpr start = whole.sizes[dim];
  Nest* following = nullptr;
  for (std::span<Value* const> rest = node.inputs(); !rest.empty();) {
    const auto parts = rest.last((rest.size() - 1) % group + 1);
    rest = rest.first(rest.size() - parts.size());
    window.sizes[dim] = 0;
    for (const Value* part : parts) window.sizes[dim] += layout_of(*part).sizes[dim];
    if (window.is_surely_empty()) continue;
    start = has_long_sums ? own_symbol(0) : start - window.sizes[dim];
    window.offset = start * window.strides[dim];
    if (has_long_sums && following) following->assignments = {{start, start + window.sizes[dim]}};

    const int index = start_nest(Layout::dense(window.sizes, order));
    const ElementUse use = placeholder(index, dtype_of(*node.output()));
    Draft& draft = drafts_[index];
    draft.nest.nodes.push_back(&node);
    draft.nest.stores.push_back({buffer, window.address(draft.coordinates), use.expr});
    Expr choice = choose_part(parts, dim, draft.coordinates, use);
    choice.dtype = dtype_of(*node.output());
    draft.nest.exprs[use.expr] = std::move(choice);
    following = &draft.nest;
  }
  if (has_long_sums && following) following->assignments = std::move(first_assignments);
}

}  // namespace fuseline::backend
