// Convolutions of 3 by 3 taps by Winograd's method, on square patches of the result. It has three
// stages:
//
//   input:   for each patch: transform its inputs, and note whether they are unsafe
//   GEMMs:   for each point: multiply the patches' channels by the transformed weights, in tiles
//   output:  for each unsafe patch: convolve it directly (see `winograd_patches.h`)
//            for each patch: transform the products, compute the epilogue, and store
//
// With many patches for each core, an item takes a block of them through all three, and what lies
// between stays in its cache. With fewer, the input stage is a kernel of its own, so that panels of
// filters can be items too. With fewer still, each stage is a kernel, and each point is an item.
// All three ways give equal results.

#include "fuseline/support/ranges.h"
#include "schedules/blocking.h"
#include "schedules/panel_gemm.h"
#include "schedules/winograd_choice.h"
#include "schedules/winograd_patches.h"
#include "schedules/winograd_transforms.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using DType::kFloat32;

/// With fewer patches to a block, the weights cannot come from L3 in time.
constexpr int64_t kLeastBlockPatches = 16;
constexpr int64_t kLeastBlocksPerCore = 4;

constexpr int64_t kChunk = WinogradPatches::kChunk;

class WinogradSchedule {
 public:
  WinogradSchedule(Emitter& emitter, int outputs)
      : emitter_(emitter),
        builder_(emitter.builder),
        target_(emitter.target),
        convolution_(emitter.nest.convolution.value()),
        method_(Winograd::with_outputs(outputs)),
        filter_(emitter.nest.axes.back()),
        channels_(pin(convolution_.channel.extent())),
        tile_(Tile::choose(target_, DotProduct::multiply_add(kFloat32), filter_.extent())),
        packing_{emitter.nest.gemm.value().weights.value(), 1, tile_.width(), outputs},
        weights_(emitter.add_panels(packing_)),
        panels_(packing_.sizes()[1]),
        patches_(emitter, packing_),
        patch_(IntExpr::variable("patch", patches_.layout().numel())),
        gemm_cycles_(estimate(patch_.extent()) * panels_ * tile_.vectors * method_.points() *
                     channels_) {}

  void emit() {
    // For each point, a block keeps its inputs and the products of one panel in L2.
    const int64_t patches = estimate(patch_.extent());
    const int64_t budget = target_.caches.l2_bytes / size_of(kFloat32) / method_.points();
    const int64_t fitting = budget / (channels_ + tile_.width());
    if (emitter_.tile_rows) return emit_in_group(fitting);
    const int64_t own = std::min(fitting, patches / (kLeastBlocksPerCore * target_.cores)) /
                        tile_.rows * tile_.rows;
    if (own >= kLeastBlockPatches) return emit_in_one_kernel(own);

    emit_input_kernel();
    const RowBlocks by_panel = choose_row_blocks(
        target_, tile_, {patches, panels_, method_.points() * channels_, budget / tile_.width()});
    const RowBlocks by_point =
        choose_row_blocks(target_, tile_,
                          {patches, panels_ * method_.points(), channels_,
                           max_block_rows(target_, tile_, channels_, false)});
    const int64_t bytes = patches * panels_ * tile_.width() * method_.points() * size_of(kFloat32);
    if (by_point.cycles + handover_cycles(target_, bytes) < by_panel.cycles) {
      emit_gemms_and_output_apart(by_point.size);
    } else {
      emit_gemms_with_output(by_panel.size);
    }
  }

 private:
  using Inspection =
      std::function<void(const std::vector<Register>&, const IntExpr&, const Lanes&)>;

  /// Points lie a little more than their size apart, so that they fall in other sets of the cache.
  IntExpr spaced(const IntExpr& elements) const {
    const int64_t line = target_.caches.line_bytes / size_of(kFloat32);
    return (ceil_div(elements, line) + 1) * line;
  }

  /// Scratch memory with `elements` for each point.
  Strip scratch_by_point(int64_t elements) {
    const IntExpr stride = spaced(elements);
    return {builder_.scratch(kFloat32, pin(stride) * method_.points()), 0, stride};
  }

  void emit_in_one_kernel(int64_t block) {
    const Strip inputs = scratch_by_point(block * channels_);
    const Strip flags{builder_.scratch(DType::kInt64, block)};
    emitter_.parallel({{patch_, block}}, [&](Scope& scope, const std::vector<Span>& spans) {
      const Span& patches = spans[0];
      builder_.loop(patches.length, [&](const IntExpr& index) {
        transform_patch(patches.start + index, {inputs.memory, index * channels_, inputs.stride},
                        {flags.memory, index});
      });
      builder_.loop(panels_, [&](const IntExpr& panel) {
        const IntExpr start = panel * tile_.width();
        const IntExpr length = block_length(filter_.extent(), tile_.width(), start);
        convolve(scope, patches, block, {filter_, 0, start, length}, inputs, flags);
      });
    });
    emitter_.finish_kernel("winograd", gemm_cycles_);
  }

  /// The tile has whole images, or else whole lines of patches.
  void emit_in_group(int64_t fitting) {
    Span& part = emitter_.tile_rows.value();
    const IntExpr& height = convolution_.spatial[0].outputs;
    const IntExpr& width = convolution_.spatial[1].outputs;
    const bool by_line = has_whole_lines_of_patches(convolution_, method_.outputs());
    const IntExpr rows = width * (by_line ? method_.outputs() : height);
    const IntExpr patches = patches_.layout().strides[by_line ? 1 : 0];
    part = {patch_, 0, floor_div(part.start, rows) * patches,
            ceil_div(part.length, rows) * patches};
    const int64_t most = std::max(fitting, kLeastBlockPatches);
    emit_in_one_kernel(block_size(part.length.range().high, most, tile_.rows));
  }

  // What the input kernel has left for these patches.
  Strip inputs_of(const Span& patches) {
    return {emitter_.memory_of(inputs_), patches.start * channels_,
            spaced(patch_.extent() * channels_)};
  }
  Strip flags_of(const Span& patches) { return {emitter_.memory_of(flags_), patches.start}; }

  void emit_input_kernel() {
    const IntExpr elements = spaced(patch_.extent() * channels_) * method_.points();
    inputs_ = emitter_.add_temporary(kFloat32, elements);
    flags_ = emitter_.add_temporary(DType::kInt64, patch_.extent());
    emitter_.parallel({{patch_}}, [&](Scope&, const std::vector<Span>& spans) {
      const Strip inputs = inputs_of(spans[0]);
      transform_patch(spans[0].start, inputs, flags_of(spans[0]));
    });
    emitter_.finish_kernel("winograd input", estimate(elements) / 2);
  }

  void emit_gemms_with_output(int64_t block) {
    emitter_.parallel({{filter_, tile_.width()}, {patch_, block}},
                      [&](Scope& scope, const std::vector<Span>& spans) {
                        const Strip inputs = inputs_of(spans[1]);
                        convolve(scope, spans[1], block, spans[0], inputs, flags_of(spans[1]));
                      });
    emitter_.finish_kernel("winograd", gemm_cycles_);
  }

  void emit_gemms_and_output_apart(int64_t block) {
    const int width = tile_.width();
    const IntExpr stride = spaced(patch_.extent() * width);
    const IntExpr elements = stride * method_.points() * panels_;
    const int buffer = emitter_.add_temporary(kFloat32, elements);
    const auto products_of = [&](const Span& patches, const Span& filters) {
      const IntExpr panel = floor_div(filters.start, width);
      return Strip{emitter_.memory_of(buffer),
                   panel * method_.points() * stride + patches.start * width, stride};
    };

    // In this order, each thread reads a run of the packed weights that no other does.
    const IntExpr point = IntExpr::variable("point", method_.points());
    emitter_.parallel({{filter_, width}, {point}, {patch_, block}},
                      [&](Scope&, const std::vector<Span>& spans) {
                        const Strip inputs = inputs_of(spans[2]);
                        multiply_point(spans[1].start, spans[2], spans[0], inputs,
                                       products_of(spans[2], spans[0]));
                      });
    emitter_.finish_kernel("winograd", gemm_cycles_);

    emitter_.parallel({{filter_, width}, {patch_}},
                      [&](Scope& scope, const std::vector<Span>& spans) {
                        const Strip products = products_of(spans[1], spans[0]);
                        finish_patches(scope, spans[1], spans[0], products, flags_of(spans[1]));
                      });
    emitter_.finish_kernel("winograd output", estimate(elements) / 2);
  }

  /// Applies `transform` to the vectors at each offset in `span` of the `from` strips. `inspect` is
  /// shown them too, with their offset.
  template <class Transform>
  void transform_lines(const std::vector<Strip>& from, const Strip& to, const IntExpr& length,
                       Transform transform, int64_t ahead = 0, const Inspection& inspect = {}) {
    const int lanes = lanes_for(length, target_.lanes(kFloat32));
    const IntExpr axis = IntExpr::variable("channel", length);
    emitter_.vectorized({}, {axis, 0, 0, length}, lanes, lanes, [&](Scope& step) {
      const IntExpr offset = step.resolve(axis);
      const auto values =
          mapped(from, [&](const Strip& line) { return builder_.load(line, offset, step.lanes); });
      if (inspect) inspect(values, offset, step.lanes);
      IntExpr address = to.start + offset;
      for (const Register& result : transform(builder_, method_, values)) {
        builder_.store(to.memory, address, result, step.lanes);
        if (ahead > 0)
          builder_.prefetch(to.memory, address.substitute(step.lanes.variable, 0) + ahead,
                            MemoryUse::kWrite);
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
    const int half = builder_.scratch(kFloat32, method_.points() * kChunk);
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
        transform_lines(inputs, {half, row * side * kChunk, kChunk}, count, transform_inputs, 0,
                        [&](const auto& values, const IntExpr& offset, const Lanes& lanes) {
                          patches_.measure(energies, values, first + offset, lanes);
                        });
      });
      patches_.measure_centres(energies, at, first, count);
      builder_.loop(side, [&](const IntExpr& column) {
        transform_lines(lines_of(half, column * kChunk, side * kChunk),
                        {to.memory, to.start + column * to.stride + first, to.stride * side}, count,
                        transform_inputs, is_shared ? channels_ : 0);
      });
    });
    builder_.store(flag.memory, flag.start, patches_.is_unsafe(energies), {});
  }

  /// `inputs` and `products` have the block's patches for each point.
  void multiply_point(const IntExpr& point, const Span& patches, const Span& filters,
                      const Strip& inputs, const Strip& products) {
    const int width = tile_.width();
    const auto left = [&](const IntExpr& row, const Shape&) {
      return Strip{inputs.memory, inputs.start + point * inputs.stride + row * channels_, 1};
    };
    const IntExpr right =
        panel_layout(packing_).address({0, floor_div(filters.start, width), point * channels_, 0});
    multiply(emitter_, tile_,
             {.rows = patches.length,
              .all_rows = patch_.extent(),
              .cut_rows = emitter_.cut_length(patch_),
              .k = {channels_},
              .left = left,
              .right = {emitter_.memory_of(weights_), right, width},
              .sums = {products.memory, products.start + point * products.stride, width},
              .fetch = choose_fetch(emitter_, packing_, tile_, patch_.extent())});
  }

  /// Emits the last two stages, for at most `block` patches and a panel of filters.
  void convolve(const Scope& scope, const Span& patches, int64_t block, const Span& filters,
                const Strip& inputs, const Strip& flags) {
    const Strip products = scratch_by_point(block * tile_.width());
    builder_.loop(method_.points(), [&](const IntExpr& point) {
      multiply_point(point, patches, filters, inputs, products);
    });
    finish_patches(scope, patches, filters, products, flags);
  }

  void finish_patches(const Scope& scope, const Span& patches, const Span& filters,
                      const Strip& products, const Strip& flags) {
    patches_.redo_unsafe(tile_, patches, flags, filters, products);
    builder_.loop(patches.length, [&](const IntExpr& index) {
      finish_patch(scope, patches.start + index, filters,
                   {products.memory, products.start + index * tile_.width(), products.stride},
                   {flags.memory, flags.start + index});
    });
  }

  void finish_patch(Scope scope, const IntExpr& patch, const Span& filters, const Strip& products,
                    const Strip& flag) {
    const int side = method_.side();
    const int outputs = method_.outputs();
    const int64_t width = tile_.width();
    const int half = builder_.scratch(kFloat32, width * outputs * side);
    const Strip line{builder_.scratch(kFloat32, outputs * width), 0, width};
    builder_.loop(side, [&](const IntExpr& column) {
      transform_lines(lines_of(products.memory, products.start + column * products.stride,
                               products.stride * side),
                      {half, column * width, side * width}, width, transform_products);
    });

    const Shape at = patches_.coordinates_of(patch);
    const auto inside = [&](int dim) {
      const IntExpr& all = convolution_.spatial[dim].outputs;
      return block_length(all, outputs, at[dim + 1] * outputs);
    };
    scope.bindings.emplace_back(emitter_.nest.axes[0], 0);
    builder_.loop(inside(0), [&](const IntExpr& row) {
      transform_lines(lines_of(half, row * side * width, width), line, width, transform_products);
      patches_.when_unsafe(flag, 0, [&] {
        const Lanes lanes = Lanes::of(tile_.lanes, tile_.lanes);
        fill(builder_, tile_, line, outputs, [&](const IntExpr& column, int filter) {
          const IntExpr point = row * outputs + column;
          return builder_.load(products, point * products.stride + filter + lanes.variable, lanes);
        });
      });
      const IntExpr first =
          convolution_.rows().address({at[0], at[1] * outputs + row, at[2] * outputs});
      emitter_.emit_epilogue(scope, line, {emitter_.nest.axes[1], 0, first, inside(1)}, filters,
                             tile_.lanes);
    });
  }

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Target& target_;
  const Convolution& convolution_;
  const Winograd& method_;
  const IntExpr& filter_;
  int64_t channels_;
  Tile tile_;
  Packing packing_;
  int weights_;  ///< A buffer.
  int64_t panels_;
  WinogradPatches patches_;
  IntExpr patch_;
  int64_t gemm_cycles_;

  // The buffers that the input kernel fills, if there is one.
  int inputs_ = -1;
  int flags_ = -1;
};

}  // namespace

void schedule_winograd(Emitter& emitter, int outputs) { WinogradSchedule(emitter, outputs).emit(); }

}  // namespace fuseline::backend
