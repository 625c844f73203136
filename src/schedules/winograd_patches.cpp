#include "schedules/winograd_patches.h"

#include "fuseline/support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using enum ScalarOp;
using DType::kFloat32;

/// The energy of a patch may be this many times that of its faintest centre. For even inputs the
/// ratio is 36, and the error grows with its root: so an output keeps about five digits.
constexpr double kMostEnergyRatio = 1 << 14;

}  // namespace

Shape WinogradPatches::count(const Convolution& convolution, int outputs) {
  return {convolution.image.extent(), ceil_div(convolution.spatial[0].outputs, outputs),
          ceil_div(convolution.spatial[1].outputs, outputs)};
}

WinogradPatches::WinogradPatches(Emitter& emitter, const Packing& packing)
    : emitter_(emitter),
      builder_(emitter.builder),
      gemm_(emitter.nest.gemm.value()),
      convolution_(emitter.nest.convolution.value()),
      outputs_(packing.winograd),
      layout_(Layout::row_major(count(convolution_, outputs_))),
      channels_(pin(convolution_.channel.extent())),
      lanes_(lanes_for(channels_, emitter.target.lanes(kFloat32))),
      zeros_(emitter.program.add_buffer(
          Buffer::of(Tensor::from(kFloat32, {kChunk}, std::vector<Scalar>(kChunk))))),
      importances_(emitter.program.add_buffer({.kind = Buffer::Kind::kImportances,
                                               .dtype = kFloat32,
                                               .elements = channels_,
                                               .packing = packing})) {}

Shape WinogradPatches::coordinates_of(const IntExpr& patch) const {
  Shape coordinates = layout_.coordinates(patch);
  for (size_t dim = 0; dim < coordinates.size(); ++dim)
    coordinates[dim] = builder_.let(coordinates[dim], layout_.sizes[dim]);
  return coordinates;
}

Strip WinogradPatches::input(const Shape& at, const IntExpr& row, const IntExpr& column,
                             const IntExpr& first) const {
  const Convolution::SpatialAxis& down = convolution_.spatial[0];
  const Convolution::SpatialAxis& across = convolution_.spatial[1];
  const IntExpr y = down.place(at[1] * outputs_, row);
  const IntExpr x = across.place(at[2] * outputs_, column);
  const IntExpr address = substitute(gemm_.left.address, {{convolution_.image, at[0]},
                                                          {convolution_.channel, first},
                                                          {down.position, y},
                                                          {across.position, x}});
  return builder_.anchor({emitter_.memory_of(gemm_.left.buffer), address, 1},
                         {{x, across.position.extent()}, {y, down.position.extent()}},
                         emitter_.memory_of(zeros_));
}

WinogradPatches::Energies WinogradPatches::start_measuring() const {
  const auto start = [&] { return builder_.variable(Scalar(0).to(kFloat32), lanes_); };
  return {start(), {start(), start(), start(), start()}};
}

Register WinogradPatches::importance(const IntExpr& channel, const Lanes& lanes) const {
  return builder_.load(emitter_.memory_of(importances_), channel, lanes);
}

void WinogradPatches::measure(const Energies& energies, const std::vector<Register>& values,
                              const IntExpr& channel, const Lanes& lanes) const {
  Register squares = builder_.apply(kMul, {values[0], values[0]});
  for (size_t index = 1; index < values.size(); ++index)
    squares = builder_.apply(kFma, {values[index], values[index], squares});
  builder_.set(energies.total, builder_.apply(kFma, {squares, importance(channel, lanes),
                                                     builder_.get(energies.total)}));
}

void WinogradPatches::measure_centres(const Energies& energies, const Shape& at,
                                      const IntExpr& first, const IntExpr& count) const {
  // The middle of the window of one of the two middle outputs, or of the last output of the image.
  const auto centre = [&](int dim, int side) {
    const IntExpr left = convolution_.spatial[dim].outputs - at[dim + 1] * outputs_;
    return min(outputs_ / 2 - 1 + side, left - 1) + 1;
  };
  std::vector<Strip> inputs;
  for (const int corner : {0, 1, 2, 3})
    inputs.push_back(input(at, centre(0, corner / 2), centre(1, corner % 2), first));

  const IntExpr axis = IntExpr::variable("channel", count);
  emitter_.vectorized({}, {axis, 0, 0, count}, lanes_, lanes_, [&](Scope& step) {
    const IntExpr offset = step.resolve(axis);
    for (size_t corner = 0; corner < inputs.size(); ++corner) {
      measure({energies.centres[corner]}, {builder_.load(inputs[corner], offset, step.lanes)},
              first + offset, step.lanes);
    }
  });
}

Register WinogradPatches::is_unsafe(const Energies& energies) const {
  const auto sum = [&](const Register& lanes) {
    return builder_.fold(kAdd, builder_.get(lanes), 1);
  };
  Register least = sum(energies.centres[0]);
  for (size_t corner = 1; corner < energies.centres.size(); ++corner)
    least = builder_.apply(kSmaller, {least, sum(energies.centres[corner])});

  // The excess is NaN or infinite if an input is, or if a square has overflowed.
  const auto number = [&](double value) { return builder_.literal(Scalar(value).to(kFloat32)); };
  const Register excess =
      builder_.apply(kFma, {least, number(-kMostEnergyRatio), sum(energies.total)});
  return builder_.apply(kWhere, {builder_.apply(kLessEqual, {excess, number(0)}),
                                 builder_.literal(0), builder_.literal(1)});
}

void WinogradPatches::when_unsafe(const Strip& flags, const IntExpr& index,
                                  const std::function<void()>& body) const {
  builder_.when(builder_.let(builder_.load(flags, index), 2), body);
}

/// The weights are read from where they lie, an element at a time, so that ordinary data does not
/// pay for a second packed copy.
Strip WinogradPatches::gather_weights(const Tile& tile, const Span& filters,
                                      const Span& channels) const {
  const auto strip_of = [&](const Tensor& tensor) {
    const Tensor extent = tensor.extent();
    const int64_t start = tensor.provenance.storage_offset - extent.provenance.storage_offset;
    return Strip{emitter_.constant(extent), start};
  };
  const Weights& weights = gemm_.weights.value();
  const Strip taps{builder_.scratch(kFloat32, 9 * kChunk * tile.width()), 0, tile.width()};

  // Columns past the last filter repeat it.
  builder_.loop(tile.width(), [&](const IntExpr& column) {
    const IntExpr filter = filters.start + min(column, filters.length - 1);
    builder_.loop(9, [&](const IntExpr& tap) {
      builder_.loop(channels.length, [&](const IntExpr& channel) {
        const auto load = [&](const Tensor& tensor) {
          const Shape place{0, floor_div(tap, 3), floor_mod(tap, 3), channels.start + channel,
                            filter};
          return builder_.load(strip_of(tensor), Layout::of(tensor).address(place));
        };
        Register weight = load(weights.parts[0]);
        if (weights.scale) weight = builder_.apply(kMul, {weight, load(*weights.scale)});
        builder_.store(taps.memory, (tap * channels.length + channel) * taps.stride + column,
                       weight, {});
      });
    });
  });
  return taps;
}

void WinogradPatches::redo_unsafe(const Tile& tile, const Span& patches, const Strip& flags,
                                  const Span& filters, const Strip& products) const {
  const Register any = builder_.variable(Scalar(0), 1);
  const auto outputs_of = [&](const IntExpr& index) {
    return Strip{products.memory, products.start + index * tile.width(), products.stride};
  };
  builder_.loop(patches.length, [&](const IntExpr& index) {
    when_unsafe(flags, index, [&] {
      builder_.set(any, builder_.literal(1));
      fill_with_zeros(builder_, tile, outputs_of(index), outputs_ * outputs_);
    });
  });

  // A row of a patch's outputs is one tile.
  Tile row_tile = tile;
  row_tile.rows = outputs_;
  const auto add_chunk = [&](const IntExpr& index, const Span& channels, const Strip& weights) {
    const Shape at = coordinates_of(patches.start + index);
    builder_.loop(outputs_, [&](const IntExpr& row) {
      const auto left = [&](const IntExpr& column, const Shape& tap) {
        return input(at, row + tap[0], column + tap[1], channels.start);
      };
      Strip sums = outputs_of(index);
      sums.start += row * outputs_ * sums.stride;
      multiply(emitter_, row_tile,
               {.rows = outputs_,
                .all_rows = outputs_,
                .k = {3, 3, channels.length},
                .left = left,
                .right = weights,
                .sums = sums,
                .adds = true});
    });
  };
  builder_.when(builder_.let(builder_.get(any), 2), [&] {
    builder_.loop(ceil_div(channels_, kChunk), [&](const IntExpr& chunk) {
      const IntExpr first = chunk * kChunk;
      const Span channels{convolution_.channel, 0, first, block_length(channels_, kChunk, first)};
      const Strip weights = gather_weights(tile, filters, channels);
      builder_.loop(patches.length, [&](const IntExpr& index) {
        when_unsafe(flags, index, [&] { add_chunk(index, channels, weights); });
      });
    });
  });
}

}  // namespace fuseline::backend
