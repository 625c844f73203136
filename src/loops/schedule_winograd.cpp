// Convolutions of 3 by 3 taps by Winograd's method, on square patches of the result:
//
//   for each patch, in parallel: transform its inputs, and note whether they are unsafe
//   for each panel of filters and block of patches, in parallel:
//     for each point: multiply the patches' channels by the transformed weights, in tiles
//     for each unsafe patch: convolve it directly (see `winograd_patches.h`)
//     for each patch: transform the products, compute what follows, and store
//
// If there are many blocks, each transforms its own inputs, which then stay in the cache.

#include "loops/panel_product.h"
#include "loops/winograd_patches.h"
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

constexpr int64_t kChunk = WinogradPatches::kChunk;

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
        cycles_for(estimate(product(WinogradPatches::count(convolution, outputs))),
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
        filter_(emitter.nest.axes.back()),
        channels_(pin(convolution_.channel.extent())),
        tile_(Tile::choose(emitter.target, kDType, filter_.extent())),
        panels_(pack_panels(product_.weights.value(), {1, tile_.width(), outputs},
                            emitter.target.threads)),
        weights_(panels_.tensor),
        patches_(emitter, method_, panels_.channel_energies),
        patch_(IntExpr::variable("patch", patches_.layout().numel())) {}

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
  using Inspection =
      std::function<void(const std::vector<Register>&, const IntExpr&, const Lanes&)>;

  /// Points lie a little more than their size apart, so that they fall in other sets of the cache.
  static IntExpr spaced(const IntExpr& elements) {
    constexpr int64_t kLine = kCacheLine / size_of(kDType);
    return (ceil_div(elements, kLine) + 1) * kLine;
  }

  void emit_in_one(int64_t block) {
    const IntExpr stride = spaced(block * channels_);
    const int memory = builder_.scratch(kDType, pin(stride) * method_.points());
    const Strip flags{builder_.scratch(DType::kInt64, block)};
    emitter_.parallel({{patch_, block}}, [&](Scope& scope, const std::vector<Span>& spans) {
      const Span& patches = spans[0];
      builder_.loop(patches.length, [&](const IntExpr& index) {
        transform_patch(patches.start + index, {memory, index * channels_, stride},
                        {flags.memory, index});
      });
      const IntExpr& all = filter_.extent();
      builder_.loop(ceil_div(all, tile_.width()), [&](const IntExpr& panel) {
        const IntExpr start = panel * tile_.width();
        const IntExpr length = block_length(all, tile_.width(), start);
        convolve(scope, patches, block, {filter_, 0, start, length}, {memory, 0, stride}, flags);
      });
    });
  }

  void emit_in_two(int64_t block) {
    const IntExpr stride = spaced(patch_.extent() * channels_);
    const auto buffer = static_cast<int>(emitter_.buffers.size());
    emitter_.buffers.push_back({Buffer::Kind::kTemporary, kDType, stride * method_.points()});
    emitter_.buffers.push_back({Buffer::Kind::kTemporary, DType::kInt64, patch_.extent()});
    const auto flags_from = [&](const Span& patches) {
      return Strip{emitter_.memory_of(buffer + 1), patches.start};
    };
    emitter_.parallel({{patch_}}, [&](Scope&, const std::vector<Span>& spans) {
      transform_patch(spans[0].start,
                      {emitter_.memory_of(buffer), spans[0].start * channels_, stride},
                      flags_from(spans[0]));
    });
    emitter_.set_total_cycles(estimate(patch_.extent()) * method_.points() * channels_ / 2);
    emitter_.start_next_kernel();

    emitter_.parallel({{filter_, tile_.width()}, {patch_, block}},
                      [&](Scope& scope, const std::vector<Span>& spans) {
                        convolve(scope, spans[1], block, spans[0],
                                 {emitter_.memory_of(buffer), spans[1].start * channels_, stride},
                                 flags_from(spans[1]));
                      });
  }

  /// Applies `transform` to the vectors at each offset in `span` of the `from` strips. `inspect` is
  /// shown them too, with their offset.
  template <class Transform>
  void transform_lines(const std::vector<Strip>& from, const Strip& to, const IntExpr& length,
                       Transform transform, int64_t ahead = 0, const Inspection& inspect = {}) {
    const int lanes = lanes_for(length, emitter_.target.lanes(kDType));
    const IntExpr axis = IntExpr::variable("channel", length);
    emitter_.vectorized({}, {axis, 0, 0, length}, lanes, lanes, [&](Scope& step) {
      const IntExpr offset = step.resolve(axis);
      const auto values =
          mapped(from, [&](const Strip& line) { return builder_.load(line, offset, step.lanes); });
      if (inspect) inspect(values, offset, step.lanes);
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

  /// `to` has a row of channels for each point, and `flag` is told whether the patch is unsafe.
  void transform_patch(const IntExpr& patch, const Strip& to, const Strip& flag) {
    const bool is_shared = builder_.kernel.memories[to.memory].elements == 0;
    const int side = method_.side();
    const int64_t chunk = std::min(channels_, kChunk);
    const int half = builder_.scratch(kDType, method_.points() * kChunk);
    const Shape at = patches_.coordinates_of(patch);
    const WinogradPatches::Energies energies = patches_.start_measuring();

    builder_.loop(ceil_div(channels_, chunk), [&](const IntExpr& index) {
      const IntExpr first = index * chunk;
      const IntExpr count = block_length(channels_, chunk, first);
      builder_.loop(side, [&](const IntExpr& row) {
        std::vector<Strip> inputs;
        inputs.reserve(side);
        for (int column = 0; column < side; ++column)
          inputs.push_back(patches_.input(at, row, column, first));
        transform_lines(inputs, {half, row * side * kChunk, kChunk}, count,
                        &Winograd::transform_inputs, 0,
                        [&](const auto& values, const IntExpr& offset, const Lanes& lanes) {
                          patches_.measure(energies, values, first + offset, lanes);
                        });
      });
      patches_.measure_centres(energies, at, first, count);
      builder_.loop(side, [&](const IntExpr& column) {
        transform_lines(lines_of(half, column * kChunk, side * kChunk),
                        {to.memory, to.start + column * to.stride + first, to.stride * side}, count,
                        &Winograd::transform_inputs, is_shared ? channels_ : 0);
      });
    });
    builder_.store(flag.memory, flag.start, patches_.is_unsafe(energies), {});
  }

  /// `inputs` has the block's patches for each point.
  void convolve(const Scope& scope, const Span& patches, int64_t block, const Span& filters,
                const Strip& inputs, const Strip& flags) {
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
    patches_.redo_unsafe(tile_, patches, flags, filters, {products, 0, stride});
    builder_.loop(patches.length, [&](const IntExpr& index) {
      finish_patch(scope, patches.start + index, filters, {products, index * width, stride},
                   {flags.memory, flags.start + index});
    });
  }

  void finish_patch(Scope scope, const IntExpr& patch, const Span& filters, const Strip& products,
                    const Strip& flag) {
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

    const Shape at = patches_.coordinates_of(patch);
    const auto inside = [&](int dim) {
      const IntExpr& all = convolution_.slides[dim].outputs;
      return block_length(all, outputs, at[dim + 1] * outputs);
    };
    scope.bindings.emplace_back(emitter_.nest.axes[0], 0);
    builder_.loop(inside(0), [&](const IntExpr& row) {
      transform_lines(lines_of(half, row * side * width, width), line, width,
                      &Winograd::transform_products);
      patches_.when_unsafe(flag, 0, [&] {
        const Lanes lanes = Lanes::of(tile_.lanes, tile_.lanes);
        fill(builder_, tile_, line, outputs, [&](const IntExpr& column, int filter) {
          const IntExpr point = row * outputs + column;
          return builder_.load(products, point * products.stride + filter + lanes.variable, lanes);
        });
      });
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
  const IntExpr& filter_;
  int64_t channels_;
  Tile tile_;
  Panels panels_;
  const Tensor& weights_;
  WinogradPatches patches_;
  IntExpr patch_;
};

}  // namespace

bool winograd_pays(const Nest& nest) { return choose_method(nest) > 0; }

void schedule_winograd(Emitter& emitter) {
  WinogradSchedule(emitter, choose_method(emitter.nest)).emit();
}

}  // namespace fuseline::loops
