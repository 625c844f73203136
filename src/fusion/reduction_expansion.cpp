// What gives a nest rows: a rotation, a sum of segments, and a reduction that is neither unrolled
// nor made in two stages. See `fuser.h`.

#include <numeric>

#include "fuseline/support/ranges.h"
#include "fusion/fuser.h"
#include "target/target.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

constexpr int64_t kMaxUnrolled = 4;

/// Work of this many elements should be shared among threads, for which it needs this many rows.
constexpr int64_t kLargeWork = 1 << 16;
constexpr int64_t kEnoughRows = 8;

/// Rows of this length are cut unless there are enough of them for the largest machine. A row that
/// is read again, as by a norm, is an exception: cut up, it would take twice the traffic with
/// memory.
constexpr int64_t kLongRow = 1 << 16;

/// The elements that one task of a first stage reduces. It is fixed, so that results do not depend
/// on the number of threads.
constexpr int64_t kChunkElements = 1 << 14;

/// A reduction across rows takes about this many neighbouring results at once.
constexpr int64_t kColumnsPerTask = 64;

/// Whether `rows` items are too few for work on `elements` elements. Cutting a row changes the
/// order of its sum, so the number of cores has no say in it.
bool has_too_few_rows(double rows, double elements, bool are_revisited) {
  if (rows < kEnoughRows) return elements >= kLargeWork;
  return !are_revisited && rows < kEnoughItems && elements >= rows * kLongRow;
}

}  // namespace

std::optional<Fuser::Reduction> Fuser::as_reduction(const Node& node, const Primitive& primitive) {
  const bool is_gemm = primitive.kind == Primitive::Kind::kMatmul;
  if ((!is_gemm && primitive.kind != Primitive::Kind::kReduce) || node.inputs().size() > 2)
    return std::nullopt;
  Reduction reduction{is_gemm ? ScalarOp::kAdd : primitive.op,
                      dtype_of(*node.output()),
                      layout_of(*node.output()),
                      {node.inputs().begin(), node.inputs().end()},
                      mapped(node.inputs(), [](const Value* input) { return layout_of(*input); })};
  std::vector<Layout>& kept = reduction.kept;

  if (is_gemm) {
    // A register tile pays when both operands are used more than once, or the right one is packed.
    const IntExpr k = kept[0].sizes.back();
    const bool is_packed = root_of(node.inputs()[1])->node()->kind == kConstant;
    const bool reads_rows =
        kept[0].sizes.end()[-2] == 1 && kept[1].strides.end()[-2] == 1 && !is_packed;
    if (kept[1].sizes.back() != 1 && !reads_rows && !Layout{{k}}.is_surely_empty())
      return std::nullopt;
    reduction.strides = {{std::exchange(kept[0].strides.back(), 0)},
                         {std::exchange(kept[1].strides.end()[-2], 0)}};
    if (k != 1) reduction.extents = {k};
  } else {
    Dims dims = primitive.dims;
    std::erase_if(dims, [&](int64_t dim) { return kept[0].sizes[dim] == 1; });
    std::sort(dims.begin(), dims.end(), [&](int64_t a, int64_t b) {
      return std::pair(-estimate(kept[0].strides[a]), a) <
             std::pair(-estimate(kept[0].strides[b]), b);
    });
    reduction.extents = mapped(dims, [&](int64_t dim) { return kept[0].sizes[dim]; });
    reduction.strides = {mapped(dims, [&](int64_t dim) { return kept[0].strides[dim]; })};
  }
  if (Layout{reduction.extents}.is_surely_empty()) reduction.extents = {0};
  for (Layout& layout : kept) layout.sizes = reduction.result.sizes;
  return reduction;
}

bool Fuser::can_unroll(const Reduction& reduction) {
  const IntExpr count = product(reduction.extents);
  return count.is_constant() && count.constant_term() <= kMaxUnrolled;
}

/// The axes that would be a nest's rows if it reduced at `address`, if it can have those.
std::optional<Shape> Fuser::rows_at(int index, const IntExpr& address) const {
  const Nest& nest = drafts_[index].nest;
  Shape rows = nest.axes;
  std::erase_if(rows, [&](const IntExpr& axis) { return !address.depends_on(axis); });
  const bool fits = !nest.gemm && rows.size() == address.variables().size() &&
                    nest.row_axes.value_or(rows) == rows;
  return fits ? std::optional(rows) : std::nullopt;
}

bool Fuser::can_reduce_in_place(const Reduction& reduction, const ElementUse& use) const {
  const Nest& nest = drafts_[use.nest].nest;
  const std::optional<Shape> found = rows_at(use.nest, use.address);
  if (!found) return false;
  const Shape& rows = *found;
  if (estimated_points(rows) > static_cast<double>(estimate(reduction.result.numel())))
    return false;

  // Only rows are shared among threads, so a few of them must not hold up much work.
  return rows == nest.axes ||
         !has_too_few_rows(estimated_points(rows), estimated_points(nest.axes), true);
}

/// Whether the nest meets each of a value's `elements` once, as one of its outermost axes' points,
/// and can make those its rows.
bool Fuser::can_be_per_row(const ElementUse& use, const IntExpr& elements) const {
  const Shape& axes = drafts_[use.nest].nest.axes;
  const std::optional<Shape> rows = rows_at(use.nest, use.address);
  if (!rows || *rows == axes || !std::equal(rows->begin(), rows->end(), axes.begin())) return false;
  const Layout layout =
      Layout::row_major(mapped(*rows, [](const IntExpr& axis) { return axis.extent(); }));
  return layout.numel() == elements && layout.address(*rows) == use.address &&
         !has_too_few_rows(estimated_points(*rows), estimated_points(axes), true);
}

/// The variable that walks the last dimension of a rotation, if the rest of the address is a row's.
std::optional<IntExpr> Fuser::rotated_axis(const Node& node, const ElementUse& use) const {
  const Draft& draft = drafts_[use.nest];
  const IntExpr length = layout_of(*node.output()).sizes.back();
  for (const IntExpr& axis : use.address.variables()) {
    const IntExpr start = use.address - axis;
    const bool is_loop = contains(draft.nest.axes, axis) || contains(draft.spare_axes, axis);
    if (is_loop && axis.extent() == length && !start.depends_on(axis) &&
        floor_mod(start, length) == 0 && rows_at(use.nest, start))
      return axis;
  }
  return std::nullopt;
}

Expr Fuser::expand_rotation(const Node& node, const ElementUse& use) {
  const IntExpr axis = rotated_axis(node, use).value();
  drafts_[use.nest].nest.row_axes = rows_at(use.nest, use.address - axis);
  const Value* operand = node.inputs()[0];
  return {.kind = Expr::Kind::kRotate,
          .operands = {require_element(use, operand, operand_address(node, operand, use))},
          .index = Primitive::of(node).size,
          .axes = {axis}};
}

int Fuser::reduced_element(const Reduction& reduction, const ElementUse& use,
                           const Shape& position) {
  std::vector<int> factors;
  for (size_t index = 0; index < reduction.operands.size(); ++index) {
    IntExpr address = reduction.result.translate(use.address, reduction.kept[index]);
    for (size_t dim = 0; dim < position.size(); ++dim)
      address += position[dim] * reduction.strides[index][dim];
    factors.push_back(require_element(use, reduction.operands[index], address));
  }
  if (factors.size() == 1) return factors[0];
  for (int& factor : factors)
    factor = add(use, {.kind = Expr::Kind::kApply, .dtype = reduction.dtype, .operands = {factor}});
  return add(use, {.kind = Expr::Kind::kApply,
                   .dtype = reduction.dtype,
                   .op = ScalarOp::kMul,
                   .operands = factors});
}

/// Variables for a reduction to bind. It takes those of earlier loops over a row where it can.
Shape Fuser::bind_axes(const ElementUse& use, const Shape& extents) {
  Draft& draft = drafts_[use.nest];
  Shape rows;
  Shape candidates;
  for (const IntExpr& axis : draft.nest.axes) {
    (use.address.depends_on(axis) ? rows : candidates).push_back(axis);
  }
  draft.nest.row_axes = rows;
  append(candidates, draft.spare_axes);

  Shape axes;
  for (const IntExpr& extent : extents) {
    const auto found = std::find_if(candidates.begin(), candidates.end(), [&](const IntExpr& axis) {
      return axis.extent() == extent && !contains(axes, axis);
    });
    axes.push_back(found != candidates.end()
                       ? *found
                       : draft.spare_axes.emplace_back(IntExpr::variable("reduced", extent)));
  }
  return axes;
}

Expr Fuser::expand_reduction(const Reduction& reduction, ElementUse use) {
  const Draft& draft = drafts_[use.nest];
  const int64_t count = estimate(product(reduction.extents));
  const bool is_broadcast = use.address.variables().size() < draft.nest.axes.size();
  drafts_[use.nest].operations += kMaxUnrolled;

  if (can_unroll(reduction) &&
      (count <= 1 || !is_broadcast || !can_reduce_in_place(reduction, use))) {
    // Starting from the identity gives a sum of negative zeros the sign that eager gives it.
    Expr total{.dtype = reduction.dtype, .literal = identity_of(reduction.op, reduction.dtype)};
    use.depth += kMaxUnrolled;
    for (int64_t index = 0; index < count; ++index) {
      const int element =
          reduced_element(reduction, use, Layout::row_major(reduction.extents).coordinates(index));
      total = {.kind = Expr::Kind::kApply,
               .dtype = reduction.dtype,
               .op = reduction.op,
               .operands = {element, add(use, total)}};
    }
    return total;
  }

  const int64_t results = estimate(reduction.result.numel());
  const bool runs_across = reduction.strides[0].back() != 1;
  const int64_t items = results / (runs_across ? kColumnsPerTask : 1);
  if (has_too_few_rows(static_cast<double>(items), static_cast<double>(count * results),
                       is_broadcast))
    return reduce_in_two_stages(reduction, use);
  const Shape axes = bind_axes(use, reduction.extents);
  use.runs = estimated_points(use.address.variables()) * static_cast<double>(count);
  return {.kind = Expr::Kind::kReduce,
          .op = reduction.op,
          .operands = {reduced_element(reduction, use, axes)},
          .axes = axes};
}

Expr Fuser::expand_segment_sum(const Node& node, ElementUse use) {
  const Layout source = layout_of(*node.inputs()[0]);
  if (source.sizes[0] == 0) return {.literal = Scalar(0).to(dtype_of(*node.output()))};
  Draft& draft = drafts_[use.nest];
  draft.nest.row_axes = draft.nest.axes;

  const Layout bounds = layout_of(*node.inputs()[1]);
  const int begin = require_element(use, node.inputs()[1], bounds.address({draft.coordinates[0]}));
  const int end =
      require_element(use, node.inputs()[1], bounds.address({draft.coordinates[0] + 1}));
  Shape position = draft.coordinates;
  position[0] = IntExpr::variable("reduced", source.sizes[0]);
  use.runs = static_cast<double>(estimate(source.numel()));
  return {
      .kind = Expr::Kind::kSegment,
      .op = ScalarOp::kAdd,
      .operands = {require_element(use, node.inputs()[0], source.address(position)), begin, end},
      .index = draft.layout.sizes[0],
      .axes = {position[0]}};
}

/// A nest of its own reduces chunks of the outermost reduced dimension, and `use` their results.
Expr Fuser::reduce_in_two_stages(const Reduction& reduction, const ElementUse& use) {
  const IntExpr& length = reduction.extents[0];
  const IntExpr results = reduction.result.numel();
  const int64_t slice = estimate(product({reduction.extents.begin() + 1, reduction.extents.end()}));
  const bool runs_across = reduction.strides[0].back() != 1;
  const int64_t width = runs_across ? std::min(estimate(results), kColumnsPerTask) : 1;
  const int64_t step = std::max<int64_t>(kChunkElements / (slice * width), 1);
  const IntExpr chunks = ceil_div(length, step);

  const int buffer = static_cast<int>(buffers_.size());
  buffers_.push_back({Buffer::Kind::kTemporary, reduction.dtype, chunks * results});

  // The chunks of a contiguous row follow each other, so that a thread keeps to its own rows.
  const IntExpr chunk_stride = runs_across ? results : 1;
  const IntExpr result_stride = runs_across ? 1 : chunks;
  Layout layout = reduction.result;
  for (IntExpr& stride : layout.strides) stride *= result_stride;
  layout.sizes.push_back(chunks);
  layout.strides.push_back(chunk_stride);

  ElementUse stage = placeholder(start_nest(layout), reduction.dtype);
  Nest& nest = drafts_[stage.nest].nest;
  const IntExpr chunk = drafts_[stage.nest].coordinates.back();
  nest.nodes.push_back(drafts_[use.nest].nest.nodes.back());
  nest.stores.push_back({buffer, stage.address, stage.expr});
  Shape extents = reduction.extents;
  extents[0] = min(step, length - chunk * step);
  const Shape axes = bind_axes(stage, extents);

  Shape position = axes;
  position[0] += chunk * step;
  const Shape& coordinates = drafts_[stage.nest].coordinates;
  stage.address = reduction.result.address({coordinates.begin(), coordinates.end() - 1});
  stage.runs = static_cast<double>(estimate(results * product(reduction.extents)));
  const int element = reduced_element(reduction, stage, position);
  nest.exprs[stage.expr] = {.kind = Expr::Kind::kReduce,
                            .dtype = reduction.dtype,
                            .op = reduction.op,
                            .operands = {element},
                            .axes = axes};

  const Shape part = bind_axes(use, {chunks});
  const int partial = add(use, {.kind = Expr::Kind::kLoad,
                                .dtype = reduction.dtype,
                                .index = part[0] * chunk_stride + use.address * result_stride,
                                .buffer = buffer});
  return {.kind = Expr::Kind::kReduce,
          .op = reduction.op,
          .operands = {partial},
          .axes = part,
          .is_second_stage = true};
}

}  // namespace fuseline::backend
