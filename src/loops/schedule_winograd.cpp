// Convolutions of 3 by 3 taps by Winograd's method, on square patches of the result:
//
//   for each patch, in parallel: transform its inputs
//   for each panel of filters and block of patches, in parallel:
//     for each point: multiply the patches' channels by the transformed weights, in tiles
//     for each patch: transform the products, compute what follows, and store
//
// If there are many blocks, each transforms its own inputs, which then stay in the cache.

#include "loops/panel_product.h"
#include "loops/winograd.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::loops {
namespace {

using Slide = Convolution::Slide;

constexpr DType kDType = DType::kFloat32;

/// What a block keeps in scratch memory, so that it stays in L2.
constexpr int64_t kMaxBlockBytes = 512 << 10;

/// With fewer patches to a block, the weights cannot come from L3 in time.
constexpr int64_t kLeastBlockPatches = 16;
constexpr int64_t kLeastBlocksPerThread = 4;

/// The channels that are transformed together.
constexpr int64_t kChunk = 64;

/// Roughly the cycles of a core, if `patches` each take `points` products for a pair of a channel
/// and a filter. Weights come from memory, so a method with more points needs more patches to pay.
double cycles_for(int64_t patches, int64_t points, int64_t channels, int64_t filters,
                  bool transforms) {
  constexpr double kProductsPerCycle = 16;
  constexpr double kWeightsPerCycle = 1.5;
  constexpr double kTransformedPerCycle = 2;
  const auto weights = static_cast<double>(points * channels * filters);
  const double arithmetic = static_cast<double>(patches) * weights / kProductsPerCycle;
  const double memory = weights / kWeightsPerCycle;
  const double moved =
      transforms ? static_cast<double>(patches * points * (channels + filters)) : 0;
  return std::max(arithmetic, memory) + std::min(arithmetic, memory) / 4 +
         moved / kTransformedPerCycle;
}

Shape count_patches(const Convolution& convolution, int outputs) {
  return {convolution.image.extent(), ceil_div(convolution.slides[0].outputs, outputs),
          ceil_div(convolution.slides[1].outputs, outputs)};
}

/// The outputs to a side of the fastest method, or 0 if that is the plain one.
int choose_method(const Nest& nest) {
  const Convolution& convolution = nest.convolution.value();
  const std::optional<Weights>& weights = nest.contraction.value().weights;
  const auto is_plain = [](const Slide& slide) {
    return slide.taps == 3 && slide.stride == 1 && slide.dilation == 1;
  };
  if (!weights || weights->dtype() != kDType || convolution.slides.size() != 2 ||
      !all_of(convolution.slides, is_plain) || nest.axes[0].extent() != 1)
    return 0;

  const int64_t channels = pin(convolution.channel.extent());
  const int64_t filters = pin(nest.axes[2].extent());
  int best = 0;
  double least = cycles_for(estimate(nest.axes[1].extent()), 9, channels, filters, false);
  for (const int outputs : {2, 4}) {
    const double cycles =
        cycles_for(estimate(product(count_patches(convolution, outputs))),
                   Winograd::with_outputs(outputs).points(), channels, filters, true);
    if (cycles < least) best = outputs;
    least = std::min(least, cycles);
  }
  return best;
}

class WinogradSchedule {
 public:
  WinogradSchedule(Emitter& emitter, int outputs)
      : emitter_(emitter),
        builder_(emitter.builder),
        product_(emitter.nest.contraction.value()),
        convolution_(emitter.nest.convolution.value()),
        method_(Winograd::with_outputs(outputs)),
        patches_(Layout::row_major(count_patches(convolution_, outputs))),
        patch_(IntExpr::variable("patch", patches_.numel())),
        filter_(emitter.nest.axes.back()),
        channels_(pin(convolution_.channel.extent())),
        tile_(Tile::choose(emitter.target, kDType, filter_.extent())),
        weights_(pack_panels(product_.weights.value(), {1, tile_.width(), outputs},
                             emitter.target.threads)) {}

  void emit() {
    const int threads = emitter_.target.threads;
    const int64_t patches = estimate(patch_.extent());
    const int64_t panels = weights_.sizes()[1];
    const int64_t budget = kMaxBlockBytes / size_of(kDType) / method_.points();
    const int64_t own = budget / (channels_ + tile_.width()) / tile_.rows * tile_.rows;

    if (own >= kLeastBlockPatches && patches >= own * kLeastBlocksPerThread * threads) {
      emit_in_one(own);
    } else {
      const int64_t most = std::max<int64_t>(budget / tile_.width(), tile_.rows);
      emit_in_two(tile_.block_rows(patches, panels, most, threads, false));
    }
    emitter_.set_total_cycles(patches * panels * tile_.vectors * method_.points() * channels_);
  }

 private:
  /// Points lie a little more than their size apart, so that they fall in other sets of the cache.
  static IntExpr spaced(const IntExpr& elements) {
    constexpr int64_t kLine = kCacheLine / size_of(kDType);
    return (ceil_div(elements, kLine) + 1) * kLine;
  }

  void emit_in_one(int64_t block) {
    const IntExpr stride = spaced(block * channels_);
    const int memory = builder_.scratch(kDType, pin(stride) * method_.points());
    emitter_.parallel({{patch_, block}}, [&](Scope& scope, const std::vector<Span>& spans) {
      const Span& patches = spans[0];
      builder_.loop(patches.length, [&](const IntExpr& index) {
        transform_patch(patches.start + index, {memory, index * channels_, stride});
      });
      const IntExpr& all = filter_.extent();
      builder_.loop(ceil_div(all, tile_.width()), [&](const IntExpr& panel) {
        const IntExpr start = panel * tile_.width();
        const IntExpr length = block_length(all, tile_.width(), start);
        convolve(scope, patches, block, {filter_, 0, start, length}, {memory, 0, stride});
      });
    });
  }

  void emit_in_two(int64_t block) {
    const IntExpr stride = spaced(patch_.extent() * channels_);
    const auto buffer = static_cast<int>(emitter_.buffers.size());
    emitter_.buffers.push_back({Buffer::Kind::kTemporary, kDType, stride * method_.points()});
    emitter_.parallel({{patch_}}, [&](Scope&, const std::vector<Span>& spans) {
      transform_patch(spans[0].start,
                      {emitter_.memory_of(buffer), spans[0].start * channels_, stride});
    });
    emitter_.set_total_cycles(estimate(patch_.extent()) * method_.points() * channels_ / 2);
    emitter_.start_next_kernel();

    emitter_.parallel({{filter_, tile_.width()}, {patch_, block}},
                      [&](Scope& scope, const std::vector<Span>& spans) {
                        convolve(scope, spans[1], block, spans[0],
                                 {emitter_.memory_of(buffer), spans[1].start * channels_, stride});
                      });
  }

  Shape coordinates_of(const IntExpr& patch) {
    Shape coordinates = patches_.coordinates(patch);
    for (size_t dim = 0; dim < coordinates.size(); ++dim)
      coordinates[dim] = builder_.let(coordinates[dim], patches_.sizes[dim]);
    return coordinates;
  }

  /// Applies `transform` to the vectors at each offset in `span` of the `from` strips.
  template <class Transform>
  void transform_lines(const std::vector<Strip>& from, const Strip& to, const IntExpr& length,
                       Transform transform, int64_t ahead = 0) {
    const int lanes = lanes_for(length, emitter_.target.lanes(kDType));
    const IntExpr axis = IntExpr::variable("channel", length);
    emitter_.vectorized({}, {axis, 0, 0, length}, lanes, lanes, [&](Scope& step) {
      const IntExpr offset = step.resolve(axis);
      const auto values =
          mapped(from, [&](const Strip& line) { return builder_.load(line, offset, step.lanes); });
      IntExpr address = to.start + offset;
      for (const Register& result : (method_.*transform)(builder_, values)) {
        builder_.store(to.memory, address, result, step.lanes);
        if (ahead > 0)
          builder_.prefetch(to.memory, address.substitute(step.lanes.variable, 0) + ahead, true);
        address += to.stride;
      }
    });
  }

  std::vector<Strip> lines_of(int memory, const IntExpr& start, const IntExpr& stride) const {
    std::vector<Strip> lines;
    lines.reserve(method_.side());
    for (int line = 0; line < method_.side(); ++line)
      lines.push_back({memory, start + stride * line});
    return lines;
  }

  /// `to` has a row of channels for each point.
  void transform_patch(const IntExpr& patch, const Strip& to) {
    const bool is_shared = builder_.kernel.memories[to.memory].elements == 0;
    const int side = method_.side();
    const int64_t chunk = std::min(channels_, kChunk);
    const int half = builder_.scratch(kDType, method_.points() * kChunk);
    const int zeros = emitter_.zeros(kDType, kChunk);
    const Shape at = coordinates_of(patch);

    builder_.loop(ceil_div(channels_, chunk), [&](const IntExpr& index) {
      const IntExpr first = index * chunk;
      const IntExpr count = block_length(channels_, chunk, first);
      builder_.loop(side, [&](const IntExpr& row) {
        std::vector<Strip> inputs;
        for (int column = 0; column < side; ++column) {
          const Slide& down = convolution_.slides[0];
          const Slide& across = convolution_.slides[1];
          const IntExpr y = down.place(at[1] * method_.outputs(), row);
          const IntExpr x = across.place(at[2] * method_.outputs(), column);
          const IntExpr address = substitute(product_.left.address, {{convolution_.image, at[0]},
                                                                     {convolution_.channel, first},
                                                                     {down.position, y},
                                                                     {across.position, x}});
          inputs.push_back(
              builder_.anchor({emitter_.memory_of(product_.left.buffer), address},
                              {{x, across.position.extent()}, {y, down.position.extent()}}, zeros));
        }
        transform_lines(inputs, {half, row * side * kChunk, kChunk}, count,
                        &Winograd::transform_inputs);
      });
      builder_.loop(side, [&](const IntExpr& column) {
        transform_lines(lines_of(half, column * kChunk, side * kChunk),
                        {to.memory, to.start + column * to.stride + first, to.stride * side}, count,
                        &Winograd::transform_inputs, is_shared ? channels_ : 0);
      });
    });
  }

  /// `inputs` has the block's patches for each point.
  void convolve(const Scope& scope, const Span& patches, int64_t block, const Span& filters,
                const Strip& inputs) {
    const int width = tile_.width();
    const IntExpr stride = spaced(block * width);
    const int products = builder_.scratch(kDType, pin(stride) * method_.points());
    const int weights = emitter_.constant(weights_);

    builder_.loop(method_.points(), [&](const IntExpr& point) {
      const auto left = [&](const IntExpr& row, const Shape&) {
        return Strip{inputs.memory, inputs.start + point * inputs.stride + row * channels_, 1};
      };
      const IntExpr right =
          Layout::of(weights_).address({0, floor_div(filters.start, width), point * channels_, 0});
      multiply(builder_, tile_,
               {.rows = patches.length,
                .all_rows = patch_.extent(),
                .depth = {channels_},
                .left = left,
                .right = {weights, right, width},
                .sums = {products, point * stride, width},
                .prefetches = is_worth_prefetching(weights_)});
    });
    builder_.loop(patches.length, [&](const IntExpr& index) {
      finish_patch(scope, patches.start + index, filters, {products, index * width, stride});
    });
  }

  void finish_patch(Scope scope, const IntExpr& patch, const Span& filters, const Strip& products) {
    const int side = method_.side();
    const int outputs = method_.outputs();
    const int64_t width = tile_.width();
    const int half = builder_.scratch(kDType, width * outputs * side);
    const Strip line{builder_.scratch(kDType, outputs * width), 0, width};
    builder_.loop(side, [&](const IntExpr& column) {
      transform_lines(lines_of(products.memory, products.start + column * products.stride,
                               products.stride * side),
                      {half, column * width, side * width}, width, &Winograd::transform_products);
    });

    const Shape at = coordinates_of(patch);
    const auto inside = [&](int dim) {
      const IntExpr& all = convolution_.slides[dim].outputs;
      return block_length(all, outputs, at[dim + 1] * outputs);
    };
    scope.bindings.emplace_back(emitter_.nest.axes[0], 0);
    builder_.loop(inside(0), [&](const IntExpr& row) {
      transform_lines(lines_of(half, row * side * width, width), line, width,
                      &Winograd::transform_products);
      const IntExpr first =
          convolution_.rows().address({at[0], at[1] * outputs + row, at[2] * outputs});
      emitter_.finish_block(scope, line, {emitter_.nest.axes[1], 0, first, inside(1)}, filters,
                            tile_.lanes);
    });
  }

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Contraction& product_;
  const Convolution& convolution_;
  const Winograd& method_;
  Layout patches_;
  IntExpr patch_;
  const IntExpr& filter_;
  int64_t channels_;
  Tile tile_;
  Tensor weights_;
};

}  // namespace

bool winograd_pays(const Nest& nest) { return choose_method(nest) > 0; }

void schedule_winograd(Emitter& emitter) {
  WinogradSchedule(emitter, choose_method(emitter.nest)).emit();
}

}  // namespace fuseline::loops
