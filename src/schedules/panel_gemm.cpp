#include "schedules/panel_gemm.h"

#include "fuseline/support/ranges.h"
#include "schedules/blocking.h"
#include "schedules/transposition.h"
#include "tensor/guards.h"

namespace fuseline::backend {

PanelFetch choose_fetch(const Emitter& emitter, const Packing& packing, const Tile& tile,
                        const IntExpr& rows) {
  if (rows.range().high < tile.rows && emitter.weight_bytes > emitter.target.caches.l3_bytes)
    return PanelFetch::kStream;
  const int64_t bytes = pin(panel_layout(packing).numel()) * size_of(packing.weights.dtype());
  return bytes >= resident_bytes(emitter.target) ? PanelFetch::kNextBlock : PanelFetch::kNone;
}

PanelGemm::PanelGemm(Emitter& emitter, const Gemm& gemm, IntExpr row, IntExpr column,
                     const Convolution* convolution)
    : emitter_(emitter),
      builder_(emitter.builder),
      gemm_(gemm),
      row_(std::move(row)),
      column_(std::move(column)),
      address_(gemm.left.address),
      k_axes_{gemm.k} {
  if (convolution) gather_left(*convolution);
  tile_ = choose_tile();
  max_k_ = max_k_block(emitter.target) * tile_.dot.interleave();
  if (!bounds_.empty())
    zeros_ = emitter.zeros(gemm.left.dtype, std::min(pin(k_axes_.back().extent()), max_k_));
  choose_k_blocks();
  if (gemm.weights) {
    const int interleave = tile_.interleave() / tile_.steps_per_element();
    weights_ = add_panels({*gemm.weights, gemm.weight_axes.size(), tile_.width(), 0, interleave});
  }
  if (gemm.scales) scales_ = add_panels({*gemm.scales, gemm.weight_axes.size(), tile_.width()});
}

PanelGemm::Panels PanelGemm::add_panels(const Packing& packing) {
  return {packing, emitter_.memory_of(emitter_.add_panels(packing))};
}

Strip PanelGemm::panel_at(const Panels& panels, const Scope& scope, const IntExpr& row,
                          const Span& columns) const {
  Shape position = gemm_.weight_axes;
  append(position, Shape{floor_div(columns.start, tile_.width()), row, 0});
  return {panels.memory, scope.resolve(panel_layout(panels.packing).address(position)),
          tile_.width()};
}

void PanelGemm::gather_left(const Convolution& convolution) {
  const Shape outputs = convolution.rows().coordinates(row_);
  std::vector<std::pair<IntExpr, IntExpr>> places{{convolution.image, outputs[0]}};
  k_axes_.clear();
  for (const Convolution::SpatialAxis& axis : convolution.spatial) {
    const IntExpr tap =
        axis.taps == 1 ? 0 : k_axes_.emplace_back(IntExpr::variable("tap", axis.taps));
    places.emplace_back(axis.position, axis.place(outputs[places.size()], tap));
    if (axis.is_padded) bounds_.push_back({places.back().second, axis.position.extent()});
  }
  address_ = recombined(substitute(address_, places));

  // Taps that go on where the channels end, and cannot leave the input, make one longer run.
  IntExpr run = convolution.channel;
  if (run.extent() == 1) address_ = address_.substitute(run, 0);
  const auto is_bounded = [&](const IntExpr& tap) {
    return any_of(bounds_, [&](const Bound& bound) { return bound.position.depends_on(tap); });
  };
  while (!k_axes_.empty() && !is_bounded(k_axes_.back())) {
    const IntExpr& tap = k_axes_.back();
    const IntExpr stride = address_.stride_along(run.extent() == 1 ? tap : run).value();
    if (address_.stride_along(tap) != stride * run.extent() || (!bounds_.empty() && stride != 1))
      break;
    const IntExpr longer = IntExpr::variable("run", tap.extent() * run.extent());
    address_ = substitute(address_, {{tap, 0}, {run, 0}}) + longer * stride;
    run = longer;
    k_axes_.pop_back();
  }
  k_axes_.push_back(run);
}

IntExpr PanelGemm::right_stride(const IntExpr& axis) const {
  return gemm_.right.address.stride_along(axis).value();
}

Strip PanelGemm::right_block(const Scope& scope, const Span& k, const Span& columns) {
  const int width = tile_.width();
  if (weights_)
    return panel_at(*weights_, scope, floor_div(k.start, tile_.steps_per_element()), columns);

  const int source = emitter_.memory_of(gemm_.right.buffer);
  const IntExpr corner = scope.at(k, 0).at(columns, 0).resolve(gemm_.right.address);
  const IntExpr down = right_stride(gemm_.k);
  const IntExpr across = right_stride(column_);
  const bool is_used_little = row_.extent().range().high <= int64_t{4} * tile_.rows;
  if (across == 1 && columns.length == width && (is_used_little || down == width))
    return {source, corner, down};

  const int64_t most = std::min(k.length.range().high, max_k_);
  const Strip panel{
      builder_.scratch(emitter_.dtype_of(gemm_.right.buffer), (most + tile_.lanes) * width), 0,
      width};
  if (down == 1 && across != 1) {
    // Whole tiles are written, so only vectors that lie wholly past the last column need zeros.
    builder_.when(width - tile_.lanes + 1 - columns.length,
                  [&] { fill_with_zeros(builder_, tile_, panel, k.length); });
    const auto for_each_tile = [&](const IntExpr& all, const auto& body) {
      const int lanes = tile_.lanes;
      builder_.loop(ceil_div(all, lanes), [&](const IntExpr& index) {
        body(index * lanes, block_length(all, lanes, index * lanes));
      });
    };
    for_each_tile(columns.length, [&](const IntExpr& first, const IntExpr& count) {
      for_each_tile(k.length, [&](const IntExpr& step, const IntExpr& length) {
        copy_transposed(builder_, {source, corner + first * across + step, across},
                        {panel.memory, step * width + first, width}, count, length, tile_.lanes);
      });
    });
  } else {
    fill(builder_, tile_, panel, k.length, [&](const IntExpr& step, int first) {
      // Lanes past the last column load zero. A vector that lies wholly past it repeats that one.
      const IntExpr begin = min(first, columns.length - 1);
      const Lanes lanes = Lanes::of(tile_.lanes, min(tile_.lanes, columns.length - begin));
      return builder_.load(source, corner + step * down + (begin + lanes.variable) * across, lanes);
    });
  }
  return panel;
}

std::optional<IntExpr> PanelGemm::left_stride() const {
  const std::optional<IntExpr> distance = address_.stride_along(row_);
  return bounds_.empty() && distance && distance->is_constant() ? distance : std::nullopt;
}

/// The left matrix from `position` on, along K, in the row that `scope` is at.
Strip PanelGemm::left_row(const Scope& scope, const Shape& position) {
  Scope inner = scope;
  for (size_t axis = 0; axis < position.size(); ++axis)
    inner.bindings.emplace_back(k_axes_[axis], position[axis]);
  const Strip strip{emitter_.memory_of(gemm_.left.buffer), inner.resolve(address_),
                    address_.stride_along(k_axes_.back()).value()};

  // Rows at constant distances share one register for their addresses.
  if (left_stride()) return strip;
  const auto bounds = mapped(bounds_, [&](const Bound& bound) {
    return Bound{inner.resolve(bound.position), bound.size};
  });
  return builder_.anchor(strip, bounds, zeros_);
}

/// A row for narrow operands needs packed weights, and whole steps that lie together in memory.
Tile PanelGemm::choose_tile() const {
  const Target& target = emitter_.target;
  const IntExpr& run = k_axes_.back();
  const auto has_words = [&](DType dtype, int k_step, int interleave) {
    return gemm_.weights && gemm_.weights->dtype() == dtype &&
           floor_mod(run.extent(), k_step) == 0 && gemm_.weights->can_interleave(interleave);
  };
  for (const DotProduct& dot : target.dot_products) {
    if (gemm_.left.dtype == dot.left && gemm_.sums == dot.sums &&
        (gemm_.has_bounded_weights || !dot.needs_bounded_weights) &&
        has_words(dot.right, dot.k_step, dot.interleave()) &&
        address_.stride_along(run) == IntExpr(1) && !(gemm_.scales && dot.is_matrix()))
      return Tile::choose(target, dot, column_.extent(), gemm_.scales.has_value());
  }
  require<InternalError>(!gemm_.scales, "the target has no dot product for weights of 4 bits");
  // A pair of bfloat16 is widened with fewer instructions than two single ones.
  const bool has_pairs = gemm_.sums == DType::kFloat32 && has_words(DType::kBFloat16, 2, 2);
  return Tile::choose(target, DotProduct::multiply_add(gemm_.sums), column_.extent(), has_pairs);
}

void PanelGemm::choose_k_blocks() {
  k_blocks_ = mapped(k_axes_, [](const IntExpr& axis) { return axis.extent(); });
  const IntExpr innermost = k_blocks_.back();
  block_extents_ = {innermost};
  if (innermost.range().high > max_k_) {
    const int64_t usual = k_block(emitter_.target) * tile_.dot.interleave();
    const int unit = gemm_.scales ? kNibbleGroup : std::max(tile_.lanes, tile_.k_step());
    run_ = innermost.is_constant() ? block_size(pin(innermost), usual, unit) : usual;
    k_blocks_.back() = ceil_div(innermost, run_);
    return;
  }
  k_blocks_.back() = 1;
  for (size_t axis = k_blocks_.size() - 1; axis-- > 0;) {
    if ((product(block_extents_) * k_blocks_[axis]).range().high > max_k_) break;
    block_extents_.insert(block_extents_.begin(), std::exchange(k_blocks_[axis], 1));
  }
}

/// `tiles` says where the sums go, and is completed here.
void PanelGemm::run_tiles(const Scope& scope, const Span& rows, const Span& columns,
                          const IntExpr& block, BlockGemm tiles) {
  Shape start = Layout::row_major(k_blocks_).coordinates(block);
  start.back() *= run_;
  tiles.k = block_extents_;
  if (run_ > 0) tiles.k.back() = block_length(k_axes_.back().extent(), run_, start.back());
  const Layout whole =
      Layout::row_major(mapped(k_axes_, [](const IntExpr& axis) { return axis.extent(); }));
  const Span k{gemm_.k, 0, recombined(whole.address(start)), product(tiles.k)};

  tiles.rows = rows.length;
  tiles.all_rows = row_.extent();
  tiles.cut_rows = emitter_.cut_length(row_);
  tiles.left = [&](const IntExpr& row, const Shape& taps) {
    Shape position = start;
    std::copy_backward(taps.begin(), taps.end(), position.end() - 1);
    return left_row(scope.at(rows, row), position);
  };
  tiles.left_stride = left_stride();
  tiles.right = right_block(scope, k, columns);
  if (scales_) tiles.scales = panel_at(*scales_, scope, floor_div(k.start, kNibbleGroup), columns);
  if (weights_) tiles.fetch = choose_fetch(emitter_, weights_->packing, tile_, row_.extent());
  backend::multiply(emitter_, tile_, tiles);
}

void PanelGemm::multiply(const Scope& scope, const Span& rows, const Span& columns,
                         const Strip& sums, const BlockGemm::Around& around) {
  const bool adds = count_k_blocks() != 1;
  if (adds) fill_with_zeros(builder_, tile_, sums, rows.length);
  builder_.loop(count_k_blocks(), [&](const IntExpr& block) {
    run_tiles(scope, rows, columns, block, {.sums = sums, .adds = adds, .around = around});
  });
}

void PanelGemm::multiply_k_block(const Scope& scope, const Span& rows, const Span& columns,
                                 const IntExpr& block, const Strip& sums) {
  run_tiles(scope, rows, columns, block, {.sums = sums});
}

}  // namespace fuseline::backend
