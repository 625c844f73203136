#include "loops/panel_product.h"

#include "loops/transposition.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::loops {
namespace {

/// A long run of the depth is cut into blocks of about this length, so that a block of the left
/// matrix and two of the right one share L2.
constexpr int64_t kBlockDepth = 384;

}  // namespace

bool is_worth_prefetching(const Tensor& weights) {
  return weights.numel() * size_of(weights.dtype()) >= (128 << 10);
}

PanelProduct::PanelProduct(Emitter& emitter, const Contraction& product, IntExpr row,
                           IntExpr column, DType dtype, const Convolution* convolution)
    : emitter_(emitter),
      builder_(emitter.builder),
      product_(product),
      row_(std::move(row)),
      column_(std::move(column)),
      tile_(Tile::choose(emitter.target, dtype, column_.extent())),
      address_(product.left.address),
      depth_{product.depth} {
  if (convolution) gather_left(*convolution);
  if (product.weights) {
    packed_ = pack_panels(*product.weights, {product.weight_axes.size(), tile_.width()},
                          emitter.target.threads)
                  .tensor;
    packed_memory_ = emitter.constant(*packed_);
  }
}

void PanelProduct::gather_left(const Convolution& convolution) {
  const Shape outputs = convolution.rows().coordinates(row_);
  std::vector<std::pair<IntExpr, IntExpr>> places{{convolution.image, outputs[0]}};
  depth_.clear();
  for (const Convolution::Slide& slide : convolution.slides) {
    const IntExpr tap =
        slide.taps == 1 ? 0 : depth_.emplace_back(IntExpr::variable("tap", slide.taps));
    places.emplace_back(slide.position, slide.place(outputs[places.size()], tap));
    if (slide.is_padded) bounds_.push_back({places.back().second, slide.position.extent()});
  }
  address_ = recombined(substitute(address_, places));

  // Taps that go on where the channels end, and cannot leave the input, make one longer run.
  IntExpr run = convolution.channel;
  if (run.extent() == 1) address_ = address_.substitute(run, 0);
  const auto is_bounded = [&](const IntExpr& tap) {
    return any_of(bounds_, [&](const Bound& bound) { return bound.position.depends_on(tap); });
  };
  while (!depth_.empty() && !is_bounded(depth_.back())) {
    const IntExpr& tap = depth_.back();
    const IntExpr stride = address_.stride_along(run.extent() == 1 ? tap : run).value();
    if (address_.stride_along(tap) != stride * run.extent() || (!bounds_.empty() && stride != 1))
      break;
    const IntExpr longer = IntExpr::variable("run", tap.extent() * run.extent());
    address_ = substitute(address_, {{tap, 0}, {run, 0}}) + longer * stride;
    run = longer;
    depth_.pop_back();
  }
  depth_.push_back(run);
  if (!bounds_.empty())
    zeros_ = emitter_.zeros(tile_.dtype, std::min(pin(run.extent()), kMaxLayers));
}

IntExpr PanelProduct::right_stride(const IntExpr& axis) const {
  return product_.right.address.stride_along(axis).value();
}

Strip PanelProduct::right_block(const Scope& scope, const Span& layers, const Span& columns) {
  const int width = tile_.width();
  if (packed_) {
    Shape position = product_.weight_axes;
    append(position, Shape{floor_div(columns.start, width), layers.start, 0});
    return {packed_memory_, scope.resolve(Layout::of(*packed_).address(position)), width};
  }

  const int source = emitter_.memory_of(product_.right.buffer);
  const IntExpr corner = scope.at(layers, 0).at(columns, 0).resolve(product_.right.address);
  const IntExpr down = right_stride(product_.depth);
  const IntExpr across = right_stride(column_);
  const bool is_used_little = row_.extent().range().high <= int64_t{4} * tile_.rows;
  if (across == 1 && columns.length == width && (is_used_little || down == width))
    return {source, corner, down};

  const int64_t most = std::min(layers.length.range().high, kMaxLayers);
  const Strip panel{
      builder_.scratch(emitter_.buffers[product_.right.buffer].dtype, (most + tile_.lanes) * width),
      0, width};
  if (down == 1 && across != 1) {
    // Whole tiles are written, so only vectors that lie wholly past the last column need zeros.
    builder_.when(width - tile_.lanes + 1 - columns.length,
                  [&] { fill_with_zeros(builder_, tile_, panel, layers.length); });
    const auto for_each_tile = [&](const IntExpr& all, const auto& body) {
      const int lanes = tile_.lanes;
      builder_.loop(ceil_div(all, lanes), [&](const IntExpr& index) {
        body(index * lanes, block_length(all, lanes, index * lanes));
      });
    };
    for_each_tile(columns.length, [&](const IntExpr& first, const IntExpr& count) {
      for_each_tile(layers.length, [&](const IntExpr& k, const IntExpr& length) {
        copy_transposed(builder_, {source, corner + first * across + k, across},
                        {panel.memory, k * width + first, width}, count, length, tile_.lanes);
      });
    });
  } else {
    fill(builder_, tile_, panel, layers.length, [&](const IntExpr& k, int first) {
      // Lanes past the last column load zero. A vector that lies wholly past it repeats that one.
      const IntExpr begin = min(first, columns.length - 1);
      const Lanes lanes = Lanes::of(tile_.lanes, min(tile_.lanes, columns.length - begin));
      return builder_.load(source, corner + k * down + (begin + lanes.variable) * across, lanes);
    });
  }
  return panel;
}

/// The left matrix from `depth` on, in the row that `scope` is at.
Strip PanelProduct::left_row(const Scope& scope, const Shape& depth) {
  Scope inner = scope;
  for (size_t axis = 0; axis < depth.size(); ++axis)
    inner.bindings.emplace_back(depth_[axis], depth[axis]);
  const Strip strip{emitter_.memory_of(product_.left.buffer), inner.resolve(address_),
                    address_.stride_along(depth_.back()).value()};

  // Rows at constant distances share one register for their addresses.
  const std::optional<IntExpr> distance = address_.stride_along(row_);
  if (bounds_.empty() && distance && distance->is_constant()) return strip;
  const auto bounds = mapped(bounds_, [&](const Bound& bound) {
    return Bound{inner.resolve(bound.position), bound.size};
  });
  return builder_.anchor(strip, bounds, zeros_);
}

bool PanelProduct::is_shallow() const { return product_.depth.extent().range().high <= kMaxLayers; }

void PanelProduct::multiply(const Scope& scope, const Span& rows, const Span& columns,
                            const Strip& sums, const BlockProduct::Around& around) {
  // A block is as many of the inner axes of the depth as fit, or else a part of the last.
  Shape outer = mapped(depth_, [](const IntExpr& axis) { return axis.extent(); });
  const IntExpr run = outer.back();
  const int64_t length = run.range().high <= kMaxLayers ? run.range().high
                         : run.is_constant() ? block_size(pin(run), kBlockDepth, tile_.lanes)
                                             : kBlockDepth;
  outer.back() = run.range().high <= length ? 1 : ceil_div(run, length);
  Shape inner{run};
  for (size_t axis = outer.size() - 1; outer.back() == 1 && axis-- > 0;) {
    if ((product(inner) * outer[axis]).range().high > kMaxLayers) break;
    inner.insert(inner.begin(), std::exchange(outer[axis], 1));
  }

  const bool adds = product(outer) != 1;
  if (adds) fill_with_zeros(builder_, tile_, sums, rows.length);
  builder_.loop(product(outer), [&](const IntExpr& block) {
    Shape start = Layout::row_major(outer).coordinates(block);
    start.back() *= length;
    if (outer.back() != 1) inner.back() = block_length(run, length, start.back());
    const Layout whole =
        Layout::row_major(mapped(depth_, [](const IntExpr& axis) { return axis.extent(); }));
    const Span layers{product_.depth, 0, recombined(whole.address(start)), product(inner)};

    const auto left = [&](const IntExpr& row, const Shape& taps) {
      Shape depth = start;
      std::copy_backward(taps.begin(), taps.end(), depth.end() - 1);
      return left_row(scope.at(rows, row), depth);
    };
    loops::multiply(builder_, tile_,
                    {rows.length, row_.extent(), inner, left, right_block(scope, layers, columns),
                     sums, adds, packed_ && is_worth_prefetching(*packed_), around});
  });
}

}  // namespace fuseline::loops
