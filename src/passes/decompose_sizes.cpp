// Sizes that depend on the data, within one plan. See `tensor/bounded_sizes.h`.

#include "fuseline/support/ranges.h"
#include "ops/control.h"
#include "ops/table.h"
#include "passes/decompose.h"
#include "passes/identity.h"

namespace fuseline {
namespace {

/// Whether two values are computed alike from the same memory, as far as `depth` steps show.
bool is_computed_alike(const Value* a, const Value* b, int depth) {
  if (a == b) return true;
  const Node& first = *a->node();
  const Node& second = *b->node();
  const bool is_pure =
      first.kind.starts_with("fl::") && !control::is_control(first.kind) && !is_write(first);
  const auto are_alike = [&](const Value* x, const Value* y) {
    return is_computed_alike(x, y, depth - 1);
  };
  return depth > 0 && is_pure && first.kind == second.kind && a->type == b->type &&
         std::ranges::equal(first.attributes, second.attributes, &Attribute::identical) &&
         std::ranges::equal(first.inputs(), second.inputs(), are_alike);
}

}  // namespace

IntExpr Decomposer::read_bounded(const Sym& tensor, const IntExpr& most) {
  // Tensors that one mask selects from must be known to have one size.
  constexpr int kMostSteps = 8;
  const Value* count = value_of(tensor);
  for (const auto& [earlier, size] : sizes_read_) {
    if (is_computed_alike(earlier, count, kMostSteps)) return size;
  }
  const IntExpr size = data_size(symbols_++, most);
  append_control(control::kRead, {tensor})->attributes = {{"size", size}};
  last_reader_ = outermost_;
  has_data_sizes_ = true;
  return sizes_read_.emplace_back(count, size).second;
}

void Decomposer::require_bounded(const Layout& layout) {
  const auto is_free = [](const IntExpr& size) {
    return depends_on_run(size) && !is_data_size(size);
  };
  require<Undecided>(!any_of(layout.sizes, is_free) && !any_of(layout.strides, is_free),
                     "a size depends on the data, or on the iteration");
  if (has_data_size(layout.sizes)) check_sizes(greatest_size(layout.sizes));
}

/// Fusion splits loops where the parts of a cat meet, and must know which parts there are.
Value* Decomposer::join_by_writes(int64_t dim, const std::vector<Sym>& parts,
                                  const Storage& result) {
  const Sym whole = empty(result.dtype, result.layout);
  IntExpr start;
  for (const Sym& part : parts) {
    ops::write(whole.narrow(dim, start, part.size(dim)), part);
    start += part.size(dim);
  }
  return whole.storage().value;
}

/// What `reshape` and the like copy in general, they may view if a size is 1.
void Decomposer::note_possible_view(const Node& node) {
  if (!copies_if_needed(node) || !current_inputs_[0].is<Sym>()) return;
  const Sym& source = current_inputs_[0].tensor();
  const Sym& result = values_[node.output()->id()].tensor();
  if (has_data_size(source.sizes()) && result.dtype() == source.dtype() &&
      !result.shares_storage(source))
    possible_aliases_.push_back(
        {result.storage().value, source.storage().value, loop_start_.value_or(clock_), outermost_});
}

void Decomposer::measure(const Args& results) {
  Shape wanted =
      mapped(primitives.outputs(), [](const Value* output) { return layout_of(*output).numel(); });
  Arg::tuple(results).any_leaf([&](const Arg& leaf) {
    if (!leaf.is<Sym>()) return false;
    const Layout& layout = leaf.tensor().layout();
    for (const Shape& numbers : {layout.sizes, layout.strides, Shape{layout.offset}})
      fuseline::append(wanted, numbers);
    return false;
  });
  for (const IntExpr& number : wanted) {
    const auto is_it = [&](const auto& entry) { return entry.first == number; };
    if (depends_on_run(number) && !any_of(measured_outputs, is_it))
      measured_outputs.emplace_back(number, add_output(size(number).copy(DType::kInt64, {})));
  }
}

}  // namespace fuseline
