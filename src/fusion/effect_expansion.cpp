// Writes, scans, sorts and Fourier transforms, whose order matters. See `fuser.h`.
//
// A write happens in place, in a nest at its own position, and its result is the next version of
// the same buffer. So nothing that reads the old version may be moved past it.

#include "fuseline/support/ranges.h"
#include "fusion/fuser.h"
#include "tensor/guards.h"

namespace fuseline::backend {

void Fuser::place_write(const Node& node, const Primitive& primitive) {
  const Value* target = node.inputs()[0];
  const Layout source = layout_of(*node.inputs()[1]);
  const Layout window = leading_dims(layout_of(*target), source.rank());
  const bool is_indexed = node.inputs().size() > 2;
  const Layout layout = is_indexed ? Layout::row_major(window.sizes) : elementwise_layout({window});

  const int index = start_nest(layout);
  Draft& draft = drafts_[index];
  const ElementUse use{index, -1, draft.address(), estimated_points(draft.nest.axes), 0};
  Store store{require_memory(index, target), window.address(draft.coordinates),
              require_element(use, node.inputs()[1], source.address(draft.coordinates))};
  facts(target).overwriter = index;
  draft.nest.nodes.push_back(&node);

  if (is_indexed) {
    // Points may meet in one element only along axes that the indices alone tell apart.
    Shape rows = draft.nest.axes;
    std::erase_if(rows, [&](const IntExpr& axis) { return !store.address.depends_on(axis); });
    draft.nest.row_axes = rows;
    store.offset = {indexed_offset(node, primitive, use, layout, 2)};
  }
  if (primitive.op != ScalarOp::kCast) {
    const DType dtype = dtype_of(*target);
    const DType wide = computation_dtype(dtype);
    const auto cast = [&](int value, DType to) {
      return add(use, {.kind = Expr::Kind::kApply, .dtype = to, .operands = {value}});
    };
    const int before = add(use, {.kind = Expr::Kind::kLoad,
                                 .dtype = dtype,
                                 .operands = store.offset,
                                 .index = store.address,
                                 .buffer = store.buffer});
    ScalarOp op = primitive.op;
    if (dtype == DType::kBool && op == ScalarOp::kAdd) op = ScalarOp::kOr;
    if (dtype == DType::kBool && op == ScalarOp::kMul) op = ScalarOp::kAnd;
    const int combined = add(use, {.kind = Expr::Kind::kApply,
                                   .dtype = wide,
                                   .op = op,
                                   .operands = {cast(before, wide), cast(store.value, wide)}});
    store.value = cast(combined, dtype);
  }
  draft.nest.stores.push_back(store);
}

/// A sort goes from memory to memory, in a nest of its own over the rows.
void Fuser::place_sort(const Node& node, const Primitive& primitive) {
  const int buffer = buffer_of(node.output());
  for (const ElementUse& use : facts(node.output()).uses) load(use, buffer);

  const int64_t dim = primitive.dims[0];
  const Layout keys = layout_of(*node.inputs()[0]);
  const Layout positions = layout_of(*node.output());
  Shape rows = positions.sizes;
  rows[dim] = 1;
  const int index = start_nest(Layout::row_major(rows));
  Draft& draft = drafts_[index];
  draft.nest.nodes.push_back(&node);
  draft.nest.row_axes = draft.nest.axes;
  draft.nest.sorting = {
      primitive.method,
      {require_memory(index, node.inputs()[0]), keys.address(draft.coordinates), keys.strides[dim]},
      {buffer, positions.address(draft.coordinates), positions.strides[dim]},
      keys.sizes[dim],
      positions.sizes[dim]};
}

/// A Fourier transform also goes from memory to memory. It can still share its tiles with its
/// neighbours in a group.
void Fuser::place_fourier(const Node& node, const Primitive& primitive) {
  const int buffer = buffer_of(node.output());
  for (const ElementUse& use : facts(node.output()).uses) load(use, buffer);

  const Layout from = layout_of(*node.inputs()[0]);
  const Layout to = layout_of(*node.output());
  const int index = start_nest(Layout::row_major({to.sizes[0], to.sizes[1]}));
  Draft& draft = drafts_[index];
  const auto side = [](const Layout& layout) {
    return Fourier::Side{IntExpr::variable("number", layout.sizes[2]),
                         IntExpr::variable("part", layout.sizes[3]), pin(layout.sizes[2]),
                         static_cast<int>(pin(layout.sizes[3]))};
  };
  const auto address = [&](const Layout& layout, const Fourier::Side& within) {
    return layout.address({draft.coordinates[0], draft.coordinates[1], within.number, within.part});
  };
  const Fourier fourier{pin(primitive.size), static_cast<int>(primitive.dims[0]),
                        primitive.literal.real(), side(from), side(to)};
  const int input = draft.nest.add({.kind = Expr::Kind::kLoad,
                                    .dtype = dtype_of(*node.output()),
                                    .index = address(from, fourier.input),
                                    .buffer = require_memory(index, node.inputs()[0])});
  draft.nest.stores.push_back({buffer, address(to, fourier.output), input});
  draft.nest.nodes.push_back(&node);
  draft.nest.row_axes = draft.nest.axes;
  draft.nest.fourier = fourier;
}

/// In the write's own nest, an element may still be read just before it is replaced.
bool Fuser::would_read_too_late(const Node& node, const Primitive& primitive,
                                const ElementUse& use) {
  return any_of(node.inputs(), [&](const Value* operand) {
    const int overwriter = facts(operand).overwriter;
    if (use.nest != overwriter) return use.nest < overwriter;
    const Store& store = drafts_[overwriter].nest.stores.front();
    return primitive.kind != Primitive::Kind::kMap || !store.offset.empty() ||
           operand_address(node, operand, use) != store.address;
  });
}

/// A scan runs in the loop that stores, so its nest must meet it there alone, and in order. An
/// indexed write may walk that very axis in order already.
bool Fuser::can_scan(const Node& node, int64_t dim, const ElementUse& use) const {
  const Draft& draft = drafts_[use.nest];
  if (!is_met_in_order(node, use)) return false;
  Shape rows = draft.nest.axes;
  std::erase(rows, draft.coordinates[dim]);
  return !draft.nest.row_axes || (draft.nest.row_axes == rows && !draft.nest.has_passes());
}

bool Fuser::is_met_in_order(const Node& node, const ElementUse& use) const {
  const Draft& draft = drafts_[use.nest];
  return !draft.nest.gemm && draft.layout == layout_of(*node.output()) &&
         use.address == draft.address();
}

Expr Fuser::expand_scan(const Node& node, const Primitive& primitive, const ElementUse& use) {
  Draft& draft = drafts_[use.nest];
  const IntExpr& axis = draft.coordinates[primitive.dims[0]];
  const int element =
      require_element(use, node.inputs()[0], operand_address(node, node.inputs()[0], use));
  if (axis.is_constant()) return {.kind = Expr::Kind::kApply, .operands = {element}};
  std::erase(draft.nest.row_axes.emplace(draft.nest.axes), axis);
  return {.kind = Expr::Kind::kScan, .op = primitive.op, .operands = {element}, .axes = {axis}};
}

}  // namespace fuseline::backend
