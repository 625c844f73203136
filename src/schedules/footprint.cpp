#include "schedules/footprint.h"

#include "fuseline/support/ranges.h"
#include "packing/winograd.h"
#include "schedules/blocking.h"
#include "schedules/tile.h"
#include "schedules/winograd_choice.h"
#include "schedules/winograd_patches.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// The outputs of a convolution that share their places along its first `dims` dimensions.
IntExpr outputs_within(const Convolution& convolution, int dims) {
  const Shape sizes = convolution.rows().sizes;
  return product({sizes.begin() + dims, sizes.end()});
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

Reach image_reach(const Gemm::Matrix& input, const Convolution& convolution) {
  const IntExpr unit = outputs_within(convolution, 1);
  if (!unit.is_constant()) return {input.buffer};
  Reach reach = linear_reach(input.buffer, input.address, convolution.image);
  reach.unit = unit.constant_term();
  return reach;
}

/// A line is the outputs that share their place along the first spatial axis.
Reach line_reach(const Gemm::Matrix& input, const Convolution& convolution) {
  const Convolution::SpatialAxis& first = convolution.spatial.front();
  const IntExpr in_image = input.address.substitute(convolution.image, 0);
  Reach reach = linear_reach(input.buffer, in_image, first.position);
  const int64_t pitch = reach.stride;
  const IntExpr unit = outputs_within(convolution, 2);

  // The lines of one image must go on where those of the last have ended.
  const bool has_even_images =
      convolution.image.extent() == 1 ||
      input.address.stride_along(convolution.image) == first.outputs * first.stride * pitch;
  if (pitch == 0 || !unit.is_constant() || !has_even_images) return {input.buffer};
  return {input.buffer, pitch * first.stride, reach.begin - first.padding * pitch,
          reach.end + ((first.taps - 1) * first.dilation - first.padding) * pitch,
          unit.constant_term()};
}

Reach input_reach(const Nest& nest, const IntExpr& axis, Grain grain) {
  const Gemm::Matrix& left = nest.gemm.value().left;
  const Convolution& convolution = nest.convolution.value();
  const auto is_pointwise = [](const Convolution::SpatialAxis& along) {
    return along.taps == 1 && along.stride == 1 && !along.is_padded;
  };
  if (!all_of(convolution.spatial, is_pointwise)) {
    const bool by_image = grain == Grain::kImages && convolution.image.extent() != 1;
    return by_image ? image_reach(left, convolution) : line_reach(left, convolution);
  }

  const Shape place = convolution.rows().coordinates(axis);
  IntExpr address = left.address.substitute(convolution.image, place[0]);
  for (size_t dim = 0; dim < convolution.spatial.size(); ++dim)
    address = address.substitute(convolution.spatial[dim].position, place[dim + 1]);
  return linear_reach(left.buffer, recombined(address), axis);
}

/// Whether the schedule of a nest with a GEMM can compute a part of `axis`.
bool can_cut_gemm(const Nest& nest, const IntExpr& axis, const Target& target) {
  const IntExpr& row = nest.axes.end()[-2];
  if (axis == nest.axes.back()) return false;

  // Attention with fewer queries than this may be cut along its keys, and takes two kernels then.
  if (nest.attention) return axis != row && row.extent().range().high > target.vector_registers;
  if (estimate(row.extent()) < kLeastGroupedRows) return false;
  if (axis != row) return !nest.convolution && !nest.gemm.value().weights;
  if (!nest.gemm.value().weights) return false;
  return !nest.convolution || nest.convolution->spatial.back().outputs.is_constant();
}

std::optional<IntExpr> axis_of_rows(const Nest& nest, const Target& target) {
  if (nest.sorting || nest.stores.empty() || !nest.assignments.empty()) return std::nullopt;

  // A GEMM's axes are in an order of their own, and all others in that of memory.
  const auto is_outermost = [&](const IntExpr& axis) {
    const Reach written = linear_reach(0, nest.stores.front().address, axis);
    return axis.extent() != 1 &&
           (!nest.gemm || written.stride >= std::max<int64_t>(written.end, 1));
  };
  const auto axis = std::ranges::find_if(nest.axes, is_outermost);
  if (axis == nest.axes.end() || nest.has_cuts(*axis) || depends_on_run(axis->extent()) ||
      (nest.row_axes && !contains(*nest.row_axes, *axis)) ||
      (nest.gemm && !can_cut_gemm(nest, *axis, target)))
    return std::nullopt;
  return *axis;
}

DotProduct dot_product_for(const Gemm& gemm, const Target& target) {
  const auto suits = [&](const DotProduct& dot) { return dot.left == gemm.left.dtype; };
  const auto row = std::ranges::find_if(target.dot_products, suits);
  return row == target.dot_products.end() ? DotProduct::multiply_add(gemm.sums) : *row;
}

/// The cycles of the nest's expressions, and with `has_gemms` also of the GEMMs among them.
double count_cycles(const Nest& nest, const Target& target, bool has_gemms) {
  const auto of_gemm = [&](const Gemm& gemm) {
    const DotProduct dot = dot_product_for(gemm, target);
    return static_cast<double>(estimate(gemm.k.extent())) / dot.k_step / dot.per_cycle;
  };
  const std::vector<Shape> varying = nest.varying_axes();
  double cycles = 0;
  for (size_t index = 0; index < nest.exprs.size(); ++index) {
    const Expr& expr = nest.exprs[index];
    double each = info(expr.op).cost / 2.0;
    if (has_gemms && expr.kind == Expr::Kind::kGemm) each += of_gemm(nest.gemm.value());
    if (expr.kind == Expr::Kind::kScore) each += of_gemm(nest.attention.value().gemm.value());
    cycles += each * static_cast<double>(estimate(count_points(varying[index])));
  }
  return cycles / target.lanes(DType::kFloat32);
}

/// Gives `footprint` the units and the costs of the nest's schedule. `winograd` is the outputs to
/// a side of a patch, or 0.
void describe_work(const Nest& nest, const Target& target, int winograd, Footprint& footprint) {
  const double rows = static_cast<double>(estimate(footprint.axis.value().extent()));
  footprint.row_cycles = count_cycles(nest, target, winograd == 0) / rows;
  if (nest.fourier) {
    const int lanes = target.lanes(nest.exprs.front().dtype);
    footprint.row_cycles =
        static_cast<double>(estimate(count_points(nest.axes)) * nest.fourier->cycles_per_vector()) /
        lanes / rows;
    footprint.tile_rows = nest.axes.size() == 1 ? lanes : 1;
  }
  if (!nest.gemm || !nest.gemm->weights) return;

  for (const Tensor& part : nest.gemm->weights->parts)
    footprint.weight_bytes += part.numel() * size_of(part.dtype());
  if (nest.convolution && nest.convolution->is_depthwise) {
    footprint.unit = pin(nest.convolution->spatial.back().outputs);
    return;
  }
  const DotProduct dot = dot_product_for(*nest.gemm, target);
  footprint.tile_rows = Tile::choose(target, dot, nest.axes.back().extent()).rows;
  if (winograd == 0) return;

  const Convolution& convolution = nest.convolution.value();
  const IntExpr unit = has_whole_lines_of_patches(convolution, winograd)
                           ? outputs_within(convolution, 2) * winograd
                           : outputs_within(convolution, 1);
  if (!unit.is_constant()) return footprint.axis.reset();
  const int64_t patches = estimate(product(WinogradPatches::count(convolution, winograd)));
  footprint.unit = unit.constant_term();
  footprint.tile_rows *= int64_t{winograd} * winograd;
  footprint.weight_bytes = footprint.weight_bytes / 9 * Winograd::with_outputs(winograd).points();
  footprint.row_cycles +=
      winograd_patch_cycles(nest, target, winograd) * static_cast<double>(patches) / rows;
}

}  // namespace

Footprint footprint_of(const Nest& nest, Grain grain, const std::vector<Buffer>& buffers,
                       const Target& target, bool exact) {
  Footprint footprint{axis_of_rows(nest, target)};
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

  const auto read = [&](const Gemm::Matrix& matrix) {
    if (matrix.buffer >= 0) footprint.reads.push_back(reach(matrix.buffer, matrix.address, false));
  };
  if (nest.sorting) {
    footprint.reads.push_back({nest.sorting->keys.buffer});
    footprint.writes.push_back({nest.sorting->positions.buffer});
  }
  if (nest.attention && nest.attention->gemm) {
    read(nest.attention->gemm->left);
    read(nest.attention->gemm->right);
  }
  if (nest.gemm) {
    read(nest.gemm->right);
    if (footprint.axis && nest.convolution) {
      footprint.reads.push_back(input_reach(nest, *footprint.axis, grain));
    } else {
      read(nest.gemm->left);
    }
  }
  if (footprint.axis) {
    const int winograd = nest.convolution && !exact ? choose_winograd(nest, target) : 0;
    describe_work(nest, target, winograd, footprint);
  }
  return footprint;
}

}  // namespace fuseline::backend
