#include "schedules/footprint.h"

#include "fuseline/support/ranges.h"
#include "schedules/blocking.h"
#include "schedules/tile.h"
#include "schedules/winograd_choice.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// The product of the extents of the axes, but for the first.
IntExpr inner_outputs(const Convolution& convolution) {
  const Shape sizes = convolution.rows().sizes;
  return product({sizes.begin() + 2, sizes.end()});
}

Reach linear_reach(int buffer, const IntExpr& address, const IntExpr& axis) {
  const IntExpr stride = address.stride_along(axis).value_or(0);
  const IntExpr rest = address - stride * axis;
  const IntExpr::Range range = rest.range();
  if (!stride.is_constant() || stride.constant_term() <= 0 || rest.depends_on(axis) ||
      range.low < 0 || range.high > kMaxElements)
    return {buffer};
  return {buffer, stride.constant_term(), range.low, range.high + 1};
}

/// A unit is the outputs that share their place along the first spatial axis.
Reach window_reach(const Gemm::Matrix& input, const Convolution& convolution) {
  const Convolution::SpatialAxis& first = convolution.spatial.front();
  const IntExpr in_image = input.address.substitute(convolution.image, 0);
  Reach reach = linear_reach(input.buffer, in_image, first.position);
  const int64_t pitch = reach.stride;
  const IntExpr unit = inner_outputs(convolution);

  // The lines of one image must go on where those of the last have ended.
  const bool has_even_images =
      convolution.image.extent() == 1 ||
      input.address.stride_along(convolution.image) == first.outputs * first.stride * pitch;
  if (pitch == 0 || !unit.is_constant() || !has_even_images) return {input.buffer};
  return {input.buffer, pitch * first.stride, reach.begin - first.padding * pitch,
          reach.end + ((first.taps - 1) * first.dilation - first.padding) * pitch,
          unit.constant_term()};
}

Reach left_reach(const Nest& nest, const IntExpr& axis) {
  const Gemm::Matrix& left = nest.gemm.value().left;
  if (!nest.convolution) return linear_reach(left.buffer, left.address, axis);
  const Convolution& convolution = *nest.convolution;
  const auto is_pointwise = [](const Convolution::SpatialAxis& along) {
    return along.taps == 1 && along.stride == 1 && !along.is_padded;
  };
  if (!all_of(convolution.spatial, is_pointwise)) return window_reach(left, convolution);

  const Shape place = convolution.rows().coordinates(axis);
  IntExpr address = left.address.substitute(convolution.image, place[0]);
  for (size_t dim = 0; dim < convolution.spatial.size(); ++dim)
    address = address.substitute(convolution.spatial[dim].position, place[dim + 1]);
  return linear_reach(left.buffer, recombined(address), axis);
}

std::optional<IntExpr> axis_of_rows(const Nest& nest, const Target& target, bool exact) {
  if (nest.sorting || nest.attention || !nest.assignments.empty()) return std::nullopt;
  const auto is_long = [](const IntExpr& axis) { return axis.extent() != 1; };
  const auto axis = std::ranges::find_if(nest.axes, is_long);
  if (axis == nest.axes.end() || nest.has_cuts(*axis) || depends_on_run(axis->extent()) ||
      (nest.row_axes && !contains(*nest.row_axes, *axis)))
    return std::nullopt;
  if (!nest.gemm) return *axis;
  if (axis != nest.axes.end() - 2 || !nest.gemm->weights ||
      estimate(axis->extent()) < kLeastGroupedRows)
    return std::nullopt;
  if (!nest.convolution) return *axis;
  const bool can_be_cut = nest.convolution->is_depthwise
                              ? nest.convolution->spatial.back().outputs.is_constant()
                              : exact || choose_winograd(nest, target) == 0;
  return can_be_cut ? std::optional(*axis) : std::nullopt;
}

void estimate_work(const Nest& nest, const Target& target, Footprint& footprint) {
  const double rows = static_cast<double>(estimate(footprint.axis.value().extent()));
  const double lanes = target.lanes(DType::kFloat32);
  const std::vector<Shape> varying = nest.varying_axes();
  for (size_t index = 0; index < nest.exprs.size(); ++index) {
    const double points = static_cast<double>(estimate(count_points(varying[index])));
    footprint.row_cycles += points / rows / lanes * info(nest.exprs[index].op).cost / 2;
  }
  if (!nest.gemm) return;

  const Gemm& gemm = *nest.gemm;
  const auto suits = [&](const DotProduct& dot) { return dot.left == gemm.left.dtype; };
  const auto row = std::ranges::find_if(target.dot_products, suits);
  const DotProduct dot =
      row == target.dot_products.end() ? DotProduct::multiply_add(gemm.sums) : *row;
  const IntExpr& columns = nest.axes.back().extent();
  const double products = static_cast<double>(estimate(columns * gemm.k.extent()));
  footprint.row_cycles += products / lanes / dot.k_step / dot.per_cycle;
  for (const Tensor& part : gemm.weights.value().parts)
    footprint.weight_bytes += part.numel() * size_of(part.dtype());

  if (nest.convolution && nest.convolution->is_depthwise) {
    footprint.unit = pin(nest.convolution->spatial.back().outputs);
  } else {
    footprint.tile_rows = Tile::choose(target, dot, columns).rows;
  }
}

}  // namespace

Footprint footprint_of(const Nest& nest, const std::vector<Buffer>& buffers, const Target& target,
                       bool exact) {
  Footprint footprint{axis_of_rows(nest, target, exact)};
  const auto reach = [&](int buffer, const IntExpr& address, bool is_indexed) {
    return footprint.axis && !is_indexed ? linear_reach(buffer, address, *footprint.axis)
                                         : Reach{buffer};
  };
  for (const Store& store : nest.stores) {
    const Reach& written =
        footprint.writes.emplace_back(reach(store.buffer, store.address, !store.offset.empty()));
    const Buffer& buffer = buffers[store.buffer];
    if (written.stride == 0 || written.end > written.stride || buffer.is_written ||
        buffer.elements != footprint.axis.value().extent() * written.stride)
      footprint.axis.reset();
  }
  for (const Expr& expr : nest.exprs) {
    if (expr.kind == Expr::Kind::kLoad)
      footprint.reads.push_back(reach(expr.buffer, expr.index, !expr.operands.empty()));
  }

  const auto read_whole = [&](int buffer) {
    if (buffer >= 0) footprint.reads.push_back({buffer});
  };
  if (nest.sorting) {
    read_whole(nest.sorting->keys.buffer);
    footprint.writes.push_back({nest.sorting->positions.buffer});
  }
  if (nest.attention && nest.attention->gemm) {
    read_whole(nest.attention->gemm->left.buffer);
    read_whole(nest.attention->gemm->right.buffer);
  }
  if (nest.gemm) {
    read_whole(nest.gemm->right.buffer);
    footprint.axis ? footprint.reads.push_back(left_reach(nest, *footprint.axis))
                   : read_whole(nest.gemm->left.buffer);
  }
  if (footprint.axis) estimate_work(nest, target, footprint);
  return footprint;
}

}  // namespace fuseline::backend
