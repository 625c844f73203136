// A primitive's element at an address, as expressions and uses of its operands. See `fuser.h`.

#include "fuseline/support/ranges.h"
#include "fusion/fuser.h"
#include "tensor/guards.h"

namespace fuseline::backend {

Layout leading_dims(const Layout& layout, int64_t count) {
  return {{layout.sizes.begin(), layout.sizes.begin() + count},
          {layout.strides.begin(), layout.strides.begin() + count},
          layout.offset};
}

bool Fuser::UseOrder::operator()(const Key& a, const Key& b) const {
  const auto& [a_nest, a_value, a_address] = a;
  const auto& [b_nest, b_value, b_address] = b;
  if (a_nest != b_nest || a_value != b_value)
    return std::tie(a_nest, a_value) < std::tie(b_nest, b_value);
  return a_address.compare(b_address) < 0;
}

int Fuser::require_element(const ElementUse& consumer, const Value* operand,
                           const IntExpr& address) {
  std::vector<ElementUse>& uses = facts(operand).uses;
  const auto [place, is_new] =
      use_places_.try_emplace({consumer.nest, root_of(operand)->id(), address}, uses.size());
  if (is_new)
    uses.push_back({consumer.nest, add(consumer, {.dtype = dtype_of(*operand)}), address, 0, 0});
  ElementUse& use = uses[place->second];
  use.runs = std::max(use.runs, consumer.runs);
  use.depth = std::max(use.depth, consumer.depth + 1);
  return use.expr;
}

int Fuser::require_memory(int nest, const Value* operand) {
  facts(operand).first_reader = std::max(facts(operand).first_reader, nest);
  return buffer_of(operand);
}

int Fuser::add(const ElementUse& use, Expr expr) {
  return drafts_[use.nest].nest.add(std::move(expr));
}

IntExpr Fuser::operand_address(const Node& node, const Value* operand, const ElementUse& use) {
  const Layout source = layout_of(*operand);
  return source.rank() == 0 ? source.offset
                            : layout_of(*node.output()).translate(use.address, source);
}

void Fuser::expand(const Node& node, const Primitive& primitive, ElementUse use) {
  use.runs = count_runs(node, use);
  drafts_[use.nest].nest.nodes.push_back(&node);

  Expr expr;
  if (const std::optional<Reduction> reduction = as_reduction(node, primitive)) {
    expr = expand_reduction(*reduction, use);
  } else if (primitive.kind == Primitive::Kind::kMap) {
    expr = {.kind = Expr::Kind::kApply, .op = primitive.op, .origin = &node};
    for (const Value* operand : node.inputs()) {
      expr.operands.push_back(require_element(use, operand, operand_address(node, operand, use)));
    }
    drafts_[use.nest].operations += 1 + info(primitive.op).cost / 8;
  } else if (primitive.kind == Primitive::Kind::kScan) {
    expr = expand_scan(node, primitive, use);
  } else if (primitive.kind == Primitive::Kind::kSegmentSum) {
    expr = expand_segment_sum(node, use);
  } else if (primitive.kind == Primitive::Kind::kRotate) {
    expr = expand_rotation(node, use);
  } else if (primitive.kind == Primitive::Kind::kGather) {
    expr = expand_gather(node, primitive, use);
  } else if (primitive.kind == Primitive::Kind::kCat) {
    const int64_t dim = primitive.dims[0];
    expr = can_clamp(node, dim, use) ? expand_padding(node, dim, use) : expand_cat(node, dim, use);
  } else if (primitive.kind == Primitive::Kind::kMatmul) {
    expr = expand_gemm(node, use);
  } else if (primitive.kind == Primitive::Kind::kConvolution) {
    expr = expand_convolution(node, primitive, use);
  } else if (primitive.kind == Primitive::Kind::kLiteral) {
    expr = {.kind = Expr::Kind::kLiteral, .literal = primitive.literal};
  } else {
    expr = {.kind = Expr::Kind::kIndex,
            .index = primitive.kind == Primitive::Kind::kSize ? primitive.size : use.address};
  }
  expr.dtype = dtype_of(*node.output());
  drafts_[use.nest].nest.exprs[use.expr] = std::move(expr);
}

/// How far the indices, which are the inputs from `first` on, move an element of the first input.
int Fuser::indexed_offset(const Node& node, const Primitive& primitive, const ElementUse& use,
                          const Layout& layout, size_t first) {
  const Layout source = layout_of(*node.inputs()[0]);
  const auto add_index = [&](Expr expr) {
    expr.dtype = DType::kInt64;
    return add(use, std::move(expr));
  };

  int offset = -1;
  for (int64_t dim = layout.rank(); dim < source.rank(); ++dim) {
    const Value* index = node.inputs()[first + dim - layout.rank()];
    const int given = require_element(use, index, layout.translate(use.address, layout_of(*index)));
    const int position = add_index({.kind = Expr::Kind::kChecked,
                                    .operands = {given},
                                    .index = source.sizes[dim],
                                    .wraps = primitive.wraps,
                                    .origin = &node});
    const int stride = add_index({.kind = Expr::Kind::kIndex, .index = source.strides[dim]});
    const int step = add_index(
        {.kind = Expr::Kind::kApply, .op = ScalarOp::kMul, .operands = {position, stride}});
    offset =
        offset < 0
            ? step
            : add_index(
                  {.kind = Expr::Kind::kApply, .op = ScalarOp::kAdd, .operands = {offset, step}});
    drafts_[use.nest].operations += 4;
  }
  return offset;
}

Expr Fuser::expand_gather(const Node& node, const Primitive& primitive, const ElementUse& use) {
  const Layout layout = layout_of(*node.output());
  const Layout source = layout_of(*node.inputs()[0]);
  return {.kind = Expr::Kind::kLoad,
          .operands = {indexed_offset(node, primitive, use, layout, 1)},
          .index = layout.translate(use.address, leading_dims(source, layout.rank())),
          .buffer = require_memory(use.nest, node.inputs()[0])};
}

Shape Fuser::coordinates_of(const Layout& layout, const ElementUse& use) const {
  const Draft& draft = drafts_[use.nest];
  const bool is_own = layout == draft.layout && use.address == draft.address();
  return is_own ? draft.coordinates : layout.coordinates(use.address);
}

/// The loop variable that `coordinate` is, but for a constant, and where it lies on its axis.
std::optional<Fuser::Interval> Fuser::interval_of(const ElementUse& use,
                                                  const IntExpr& coordinate) const {
  const IntExpr variable = coordinate - coordinate.constant_term();
  if (!variable.atom() || variable.atom()->kind != Atom::Kind::kVariable) return std::nullopt;
  for (const Interval& interval : drafts_[use.nest].intervals) {
    if (interval.variable == variable) return interval;
  }
  return Interval{variable, variable, 0};
}

bool Fuser::can_split(const Node& node, int64_t dim, const ElementUse& use) const {
  const Draft& draft = drafts_[use.nest];
  const Layout layout = layout_of(*node.output());
  const IntExpr coordinate = coordinates_of(layout, use)[dim];
  const auto is_constant = [](const IntExpr& size) { return size.is_constant(); };
  if (coordinate.is_constant()) return layout.sizes[dim].is_constant();

  const std::optional<Interval> interval = interval_of(use, coordinate);
  if (!interval || depends_on_run(interval->axis.extent()) || draft.nest.gemm ||
      draft.pieces * std::ssize(node.inputs()) > kMaxPieces)
    return false;
  if (layout.sizes[dim].is_constant())
    return all_of(draft.nest.boundaries(interval->axis), is_constant);
  return coordinate == interval->axis && coordinate.extent() == layout.sizes[dim] &&
         !draft.nest.has_cuts(coordinate);
}

Expr Fuser::expand_cat(const Node& node, int64_t dim, const ElementUse& use) {
  return choose_part(node.inputs(), dim, coordinates_of(layout_of(*node.output()), use), use);
}

/// The element at `coordinates` of `parts` side by side.
Expr Fuser::choose_part(std::span<Value* const> parts, int64_t dim, const Shape& coordinates,
                        const ElementUse& use) {
  Draft& draft = drafts_[use.nest];
  const IntExpr shift = coordinates[dim].constant_term();
  const std::optional<Interval> whole = interval_of(use, coordinates[dim]);
  const IntExpr extent = whole ? whole->variable.extent() : 1;

  Expr choice{.kind = Expr::Kind::kChoice, .index = whole ? whole->axis : 0};
  IntExpr end = -shift;
  for (const Value* part : parts) {
    // The part lies at `[start, end)` of the variable, whose values are `[0, extent)`.
    const Layout source = layout_of(*part);
    const IntExpr start = std::exchange(end, end + source.sizes[dim]);
    const IntExpr first = decide_less(start, 0) ? 0 : start;
    const IntExpr length = (decide_less(extent, end) ? extent : end) - first;
    if (!decide_less(0, length)) continue;

    Shape position = coordinates;
    position[dim] += -shift - start;
    IntExpr address = source.address(position);
    if (whole && length != extent) {
      address = address.substitute(
          whole->variable,
          first + interval_variable(draft, whole->axis, whole->start + first, length));
    }
    ElementUse share = use;
    share.runs *= static_cast<double>(estimate(length)) / static_cast<double>(estimate(extent));
    choice.operands.push_back(require_element(share, part, address));
    choice.cuts.push_back(whole ? whole->start + first : 0);
  }
  if (choice.operands.size() == 1) return {.kind = Expr::Kind::kApply, .operands = choice.operands};
  draft.pieces *= std::ssize(choice.operands);
  return choice;
}

IntExpr Fuser::interval_variable(Draft& draft, const IntExpr& axis, const IntExpr& start,
                                 const IntExpr& length) {
  if (length == 1) return 0;
  for (const Interval& interval : draft.intervals) {
    if (interval.axis == axis && interval.start == start && interval.variable.extent() == length) {
      return interval.variable;
    }
  }
  return draft.intervals.emplace_back(Interval{IntExpr::variable("interval", length), axis, start})
      .variable;
}

}  // namespace fuseline::backend
