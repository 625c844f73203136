// GEMMs, attention and convolutions, which give a nest their own axes. See `fuser.h`.

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "fusion/fuser.h"
#include "fusion/softmax_match.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// Attention keeps a block of its result in scratch memory.
constexpr int64_t kMaxValueColumns = 512;

/// Groups of up to this many channels are mixed within a vector, since each alone would not fill
/// one.
constexpr int64_t kMaxShuffledChannels = 8;

IntExpr axis_over(const IntExpr& size) { return IntExpr::variable("axis", size); }

/// `axes`, with `variable` at `place` from the end.
Shape with_axis(Shape axes, ptrdiff_t place, const IntExpr& variable) {
  axes.end()[-place] = variable;
  return axes;
}

/// The elements of `constant` at `position`, as a tensor over `axes`.
Tensor elements_along(const Value* constant, const Shape& position, const Shape& axes) {
  const IntExpr address = layout_of(*constant).address(position);
  Layout layout{.offset = address};
  for (const IntExpr& axis : axes) {
    layout.sizes.push_back(axis.extent());
    layout.strides.push_back(address.stride_along(axis).value());
    layout.offset = layout.offset.substitute(axis, 0);
  }
  return root_of(constant)->constant()->as<Tensor>().view(pin(layout.sizes), pin(layout.strides),
                                                          pin(layout.offset));
}

/// The columns of a GEMM's result, which are innermost, or nothing if they are not.
std::optional<IntExpr> columns_of(const Node& node) {
  const Layout layout = layout_of(*node.output());
  if (is_kind(node, Primitive::Kind::kMatmul))
    return layout.is_row_major() ? std::optional(layout.sizes.back()) : std::nullopt;
  return layout.sizes[1];
}

}  // namespace

/// Whether `value` is a constant, or a view of one whose last two sizes are constant too.
bool Fuser::is_weight(const Value* value) {
  Layout layout = layout_of(*value);
  for (int64_t dim = 0; dim < layout.rank() - 2; ++dim) {
    if (layout.strides[dim] == 0) layout.sizes[dim] = 1;
  }
  return root_of(value)->constant() && buffers_[facts(value).buffer].is_fixed() &&
         layout.is_constant();
}

/// The operand's elements at `position`, over `axes`, if it can be packed at compile time.
std::optional<Weights> Fuser::weights_of(const Value* operand, const Shape& position,
                                         const Shape& axes) {
  if (is_weight(operand)) return Weights{{elements_along(operand, position, axes)}};
  const Node& node = *operand->node();
  if (node.kind == kView || node.inputs().empty() ||
      !all_of(node.inputs(), [&](const Value* input) { return is_weight(input); }))
    return std::nullopt;

  if (position.size() > 2 && position[0].depends_on(axes.back()) && is_scaled_by_row(node)) {
    return Weights{{elements_along(node.inputs()[0], position, axes)},
                   elements_along(node.inputs()[1], position, axes)};
  }
  if (position.size() > 2 || !is_kind(node, Primitive::Kind::kCat) ||
      Primitive::of(node).dims[0] != 1)
    return std::nullopt;
  return Weights{mapped(node.inputs(), [&](const Value* part) {
    const Shape own = with_axis(axes, 1, axis_over(layout_of(*part).sizes[1]));
    return elements_along(part, own, own);
  })};
}

/// An operand that only copies other memory is read from there, if that is as good for the tile. So
/// transposed and repeated heads cost nothing.
Gemm::Matrix Fuser::matrix_of(int nest, const Value* operand, const Shape& position, bool is_left) {
  IntExpr address = layout_of(*operand).address(position);
  while (root_of(operand)->node()->kind == Primitive{Primitive::Kind::kMap}.node_kind() &&
         facts(operand).buffer < 0) {
    const Value* source = root_of(operand)->node()->inputs()[0];
    if (dtype_of(*source) != dtype_of(*operand) || layout_of(*source).rank() == 0 ||
        facts(source).is_overwritten ||
        estimate(layout_of(*root_of(source)).numel()) > 4 * estimate(layout_of(*source).numel()))
      break;
    const IntExpr moved =
        recombined(layout_of(*root_of(operand)).translate(address, layout_of(*source)));
    const std::optional<IntExpr> down = moved.stride_along(position.end()[-2]);
    const std::optional<IntExpr> across = moved.stride_along(position.back());
    if (!down || !across || (*across != 1 && (is_left || *down != 1))) break;
    operand = source;
    address = moved;
  }
  return {require_memory(nest, operand), address, dtype_of(*operand)};
}

/// The GEMM of a matmul whose result has `axes`, without its left matrix.
Gemm Fuser::gemm_of(const Node& node, int nest, const Shape& axes) {
  const Value* right = node.inputs()[1];
  Gemm gemm{IntExpr::variable("k", layout_of(*node.inputs()[0]).sizes.back()),
            dtype_of(*node.output()), Primitive::of(node).has_bounded_weights};
  const Shape position = with_axis(axes, 2, gemm.k);
  const Layout layout = layout_of(*right);

  Shape packed;
  bool is_known = gemm.k.extent().is_constant() && axes.back().extent().is_constant();
  for (int64_t dim = 0; dim < layout.rank() - 2; ++dim) {
    if (layout.strides[dim] == 0 || layout.sizes[dim] == 1) continue;
    packed.push_back(axes[dim]);
    is_known &= axes[dim].atom() && axes[dim].variables() == Shape{axes[dim]} &&
                axes[dim].extent() == layout.sizes[dim];
  }
  gemm.weight_axes = packed;
  append(packed, Shape{gemm.k, axes.back()});

  Shape place = position;
  for (int64_t dim = 0; dim < layout.rank() - 2; ++dim) {
    if (layout.sizes[dim] == 1) place[dim] = 0;
  }
  if (node.inputs().size() == 3) {
    const auto along_own_k = [&](const Value* operand) {
      const IntExpr k = axis_over(layout_of(*operand).sizes.end()[-2]);
      return weights_of(operand, with_axis(place, 2, k), with_axis(packed, 2, k));
    };
    gemm.weights = along_own_k(right);
    gemm.scales = along_own_k(node.inputs()[2]);
    require<InternalError>(gemm.weights && gemm.scales, "weights of 4 bits must be constants");
    return gemm;
  }
  if (is_known) gemm.weights = weights_of(right, place, packed);
  if (!gemm.weights) gemm.right = matrix_of(nest, right, position, false);
  return gemm;
}

/// How the nest's axes lie in the GEMM's result, if the nest meets each of its elements once and
/// can follow its rows.
std::optional<Layout> Fuser::gemm_layout(const Node& node, const ElementUse& use) const {
  const Draft& draft = drafts_[use.nest];
  const std::optional<IntExpr> columns = columns_of(node);
  if (draft.nest.gemm || draft.nest.row_axes || draft.pieces > 1 || !columns) return std::nullopt;

  Layout axes;
  for (const IntExpr& axis : draft.nest.axes) {
    axes.sizes.push_back(axis.extent());
    axes.strides.push_back(use.address.stride_along(axis).value_or(0));
  }
  const IntExpr elements = layout_of(*node.output()).numel();
  if (!axes.dense_order() || axes.numel() != elements ||
      axes.address(draft.nest.axes) != use.address) {
    return std::nullopt;
  }
  const IntExpr row = IntExpr::variable("row", floor_div(elements, *columns));
  const IntExpr column = IntExpr::variable("column", *columns);
  const IntExpr stored = axes.translate(row * *columns + column, Layout::row_major(axes.sizes));
  return *columns == 1 || recombined(stored).stride_along(column) == IntExpr(1)
             ? std::optional(axes)
             : std::nullopt;
}

/// Whether `use` is for the GEMM that the scores of its nest's attention can start from.
bool Fuser::is_score(const Node& node, const ElementUse& use) const {
  const Draft& draft = drafts_[use.nest];
  if (!draft.nest.attention || draft.nest.attention->gemm ||
      !is_kind(node, Primitive::Kind::kMatmul))
    return false;
  const Layout layout = layout_of(*node.output());
  return use.address == draft.scores.offset && layout.is_row_major() &&
         layout.numel() == draft.scores.numel() &&
         dtype_of(*node.output()) == draft.nest.exprs[draft.nest.attention->scores].dtype &&
         std::equal(layout.sizes.end() - 2, layout.sizes.end(), draft.scores.sizes.end() - 2);
}

/// Gives the nest new `axes`, in whose terms the GEMM's element lies at `address`.
void Fuser::adopt_axes(const Node& node, const ElementUse& use, const Shape& axes,
                       const IntExpr& address) {
  Draft& draft = drafts_[use.nest];
  const Layout layout = layout_of(*node.output());
  Shape old_axes;
  if (layout == draft.layout && use.address == draft.address() &&
      is_kind(node, Primitive::Kind::kMatmul)) {
    old_axes = mapped(layout.dense_order().value(), [&](int64_t dim) { return axes[dim]; });
  } else {
    old_axes = gemm_layout(node, use).value().coordinates(address);
  }
  for (size_t axis = 0; axis < old_axes.size(); ++axis)
    draft.gemm_axes.emplace_back(draft.nest.axes[axis], old_axes[axis]);
  draft.new_axes = axes;
}

Expr Fuser::expand_gemm(const Node& node, const ElementUse& use) {
  Draft& draft = drafts_[use.nest];
  const Layout layout = layout_of(*node.output());
  const Value* left = node.inputs()[0];

  if (is_score(node, use)) {
    const Layout batches = Layout::row_major(leading_dims(layout, layout.rank() - 2).sizes);
    const Shape outer{draft.new_axes.begin(), draft.new_axes.end() - 2};
    const Layout others = Layout::row_major(leading_dims(draft.scores, std::ssize(outer)).sizes);
    Shape axes = batches.sizes == others.sizes ? outer : batches.coordinates(others.address(outer));
    append(axes, Shape{draft.new_axes.end()[-2], draft.nest.gemm.value().k});
    Gemm gemm = gemm_of(node, use.nest, axes);
    gemm.left = matrix_of(use.nest, left, with_axis(axes, 1, gemm.k), true);
    draft.nest.attention.value().gemm = std::move(gemm);
    return {.kind = Expr::Kind::kScore};
  }

  const Shape axes = mapped(layout.sizes, axis_over);
  adopt_axes(node, use, axes, layout.address(axes));
  Gemm& gemm = draft.nest.gemm.emplace(gemm_of(node, use.nest, axes));
  const Shape position = with_axis(axes, 1, gemm.k);

  const std::optional<Softmax> softmax =
      dtype_of(*left) == gemm.sums ? match_softmax(left) : std::nullopt;
  if (softmax && layout.sizes.back().range().high <= kMaxValueColumns &&
      !facts(softmax->scores).is_overwritten) {
    draft.scores = layout_of(*left);
    for (int64_t dim = 0; dim < layout.rank(); ++dim) {
      if (draft.scores.sizes[dim] != 1)
        draft.scores.offset += position[dim] * draft.scores.strides[dim];
    }
    ElementUse each = use;
    each.runs = static_cast<double>(estimate(draft.scores.numel()));
    draft.nest.attention = {require_element(each, softmax->scores, draft.scores.offset),
                            softmax->zero_rows};
    append(draft.nest.nodes, softmax->nodes);
  } else {
    gemm.left = matrix_of(use.nest, left, position, true);
  }
  return {.kind = Expr::Kind::kGemm};
}

Expr Fuser::expand_convolution(const Node& node, const Primitive& primitive,
                               const ElementUse& use) {
  const Layout result = layout_of(*node.output());
  const Layout input = layout_of(*node.inputs()[0]);
  const Layout weight = layout_of(*node.inputs()[1]);
  require<InternalError>(result == Layout::channels_last(result.sizes),
                         "a convolution's layouts have not been chosen");

  const IntExpr& filters = weight.sizes[0];
  const bool is_depthwise = input.sizes[1] == filters && filters != weight.sizes[1] &&
                            floor_mod(kMaxShuffledChannels, weight.sizes[1]) == 0;
  const IntExpr groups = is_depthwise ? 1 : floor_div(input.sizes[1], weight.sizes[1]);
  const IntExpr group = axis_over(groups);
  const IntExpr row = axis_over(floor_div(result.numel(), filters));
  const IntExpr column = axis_over(floor_div(filters, groups));
  const IntExpr first = groups == 1 ? 0 : group;
  const IntExpr filter = first * column.extent() + column;
  adopt_axes(node, use, {group, row, column}, row * filters + filter);

  Convolution convolution{axis_over(input.sizes[0]), axis_over(weight.sizes[1]), {}, is_depthwise};
  Shape place{convolution.image,
              is_depthwise ? column : first * weight.sizes[1] + convolution.channel};
  Shape tap{filter, convolution.channel};
  Shape k_axes;
  const Primitive::Window& window = primitive.window;
  for (size_t dim = 0; dim < window.strides.size(); ++dim) {
    place.push_back(axis_over(input.sizes[dim + 2]));
    tap.push_back(k_axes.emplace_back(axis_over(weight.sizes[dim + 2])));
    convolution.spatial.push_back({place.back(), result.sizes[dim + 2], pin(weight.sizes[dim + 2]),
                                   window.strides[dim], window.dilations[dim], window.before[dim],
                                   window.before[dim] > 0 || window.after[dim] > 0});
  }
  k_axes.push_back(convolution.channel);

  Gemm gemm{.k = IntExpr::variable("k", count_points(k_axes)),
            .sums = dtype_of(*node.output()),
            .has_bounded_weights = primitive.has_bounded_weights,
            .left = {require_memory(use.nest, node.inputs()[0]), input.address(place),
                     dtype_of(*node.inputs()[0])},
            .weight_axes = {group}};
  Shape packed{group};
  append(packed, k_axes);
  packed.push_back(column);
  gemm.weights = weights_of(node.inputs()[1], tap, packed);
  if (!gemm.weights) {
    // It was copied with the taps outermost and the filters innermost.
    gemm.right = {require_memory(use.nest, node.inputs()[1]), gemm.k * filters + filter,
                  dtype_of(*node.inputs()[1])};
  }

  Nest& nest = drafts_[use.nest].nest;
  nest.gemm = std::move(gemm);
  nest.convolution = std::move(convolution);
  return {.kind = Expr::Kind::kGemm};
}

}  // namespace fuseline::backend
