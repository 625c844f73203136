// Convolutions that keep their channels apart, or mix them only within small groups:
//
//   for each run of neighbouring outputs and block of channels, in parallel:
//     for each vector of channels:
//       for each line of taps that lies within the input:
//         load each input that the run meets once, and add it to all the outputs that it belongs
//         to; in groups, a shuffle gives each filter the group's first channel, then its second,
//         and so on
//     for each output: for each vector of the sums: compute the epilogue, and store

#include "fuseline/support/ranges.h"
#include "schedules/blocking.h"
#include "schedules/tile.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using SpatialAxis = Convolution::SpatialAxis;

constexpr int64_t kMaxRun = 8;

/// A longer line of taps is a loop, in which each input is loaded for each output.
constexpr int64_t kMaxUnrolledTaps = 32;

class DepthwiseSchedule {
 public:
  explicit DepthwiseSchedule(Emitter& emitter)
      : emitter_(emitter),
        builder_(emitter.builder),
        gemm_(emitter.nest.gemm.value()),
        convolution_(emitter.nest.convolution.value()),
        spatial_(convolution_.spatial),
        channel_(emitter.nest.axes.back()),
        dtype_(gemm_.sums),
        group_(static_cast<int>(pin(convolution_.channel.extent()))),
        lanes_(std::max(group_, Tile::choose(emitter.target, DotProduct::multiply_add(dtype_),
                                             channel_.extent())
                                    .lanes)),
        run_(spatial_.back().outputs.is_constant()
                 ? block_size(pin(spatial_.back().outputs), kMaxRun, 1)
                 : kMaxRun),
        block_(choose_block()),
        zeros_(emitter.zeros(gemm_.left.dtype, lanes_)) {
    // Packed, the taps of a vector of channels lie together.
    weights_ = gemm_.weights ? emitter.memory_of(emitter.add_panels({*gemm_.weights, 1, lanes_}))
                             : emitter.memory_of(gemm_.right.buffer);
  }

  void emit() {
    const Layout rows = convolution_.rows();
    const IntExpr& width = rows.sizes.back();
    const Layout lines = Layout::row_major({rows.sizes.begin(), rows.sizes.end() - 1});
    const IntExpr line = IntExpr::variable("line", lines.numel());
    if (std::optional<Span>& part = emitter_.tile_rows)
      part = {line, 0, floor_div(part->start, width), floor_div(part->length, width)};
    const std::vector<Emitter::Tiling> tilings{
        {line}, {IntExpr::variable("output", width), run_}, {channel_, block_}};
    const Strip sums{builder_.scratch(dtype_, run_ * block_), 0, block_};

    emitter_.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
      outputs_ = lines.coordinates(spans[0].start);
      for (size_t dim = 0; dim < outputs_.size(); ++dim)
        outputs_[dim] = builder_.let(outputs_[dim], lines.sizes[dim]);
      outputs_.push_back(spans[1].start);
      const Span& channels = spans.back();
      emitter_.vectorized(scope, channels, lanes_, lanes_, [&](Scope& step) {
        totals_.clear();
        for (int64_t output = 0; output < run_; ++output)
          totals_.push_back(builder_.variable(Scalar(0).to(dtype_), lanes_));
        walk(step, {});

        const Lanes all = Lanes::of(lanes_, lanes_);
        for (int64_t output = 0; output < run_; ++output) {
          builder_.store(sums.memory,
                         output * block_ + first_channel(step) - channels.start + all.variable,
                         builder_.get(totals_[output]), all);
        }
      });
      scope.bindings.emplace_back(emitter_.nest.axes[0], 0);
      const Span run{emitter_.nest.axes[1], 0, rows.address(outputs_), spans.end()[-2].length};
      emitter_.emit_epilogue(scope, sums, run, channels, lanes_);
    });

    const int64_t vectors = estimate(count_points(emitter_.nest.axes)) / lanes_;
    emitter_.finish_kernel("depthwise", vectors * (estimate(gemm_.k.extent()) + emitter_.cost()));
  }

 private:
  /// The channels of an item. Its sums take a quarter of L1 at most, and each core gets a few
  /// items.
  int64_t choose_block() const {
    constexpr int64_t kItemsPerCore = 4;
    const Target& target = emitter_.target;
    const int64_t channels = pin(channel_.extent());
    const int64_t runs = estimate(convolution_.rows().numel()) / run_;
    const int64_t fitting = target.caches.l1_bytes / 4 / (kMaxRun * size_of(dtype_));
    const int64_t sharing = channels * runs / (kItemsPerCore * target.cores);
    return block_size(channels, std::max<int64_t>(std::min(fitting, sharing), lanes_), lanes_);
  }

  IntExpr first_channel(const Scope& step) const {
    return step.resolve(channel_).substitute(step.lanes.variable, 0);
  }

  /// Loops over the taps of each spatial axis after `taps`.
  void walk(const Scope& step, const Shape& taps) {
    const SpatialAxis& axis = spatial_[taps.size()];
    const bool is_last = taps.size() + 1 == spatial_.size();
    const int64_t unrolled = is_last && axis.taps * group_ <= kMaxUnrolledTaps ? axis.taps : 1;
    builder_.loop(axis.taps / unrolled, [&](const IntExpr& tap) {
      Shape more = taps;
      more.push_back(tap);
      for (int member = 0; is_last && member < group_; ++member)
        add_line(step, more, unrolled, member);
      if (is_last) return;
      const IntExpr place = axis.place(outputs_[more.size()], tap);
      builder_.when(axis.is_padded ? min(place + 1, axis.position.extent() - place) : 1,
                    [&] { walk(step, more); });
    });
  }

  Register weight(const Scope& step, const Shape& taps, int64_t later, int member) {
    const Shape counts =
        mapped(spatial_, [](const SpatialAxis& axis) { return IntExpr(axis.taps); });
    const IntExpr tap = (Layout::row_major(counts).address(taps) + later) * group_ + member;
    const IntExpr address =
        gemm_.weights ? first_channel(step) * gemm_.k.extent() + tap * lanes_ + step.lanes.variable
                      : step.resolve(gemm_.right.address.substitute(gemm_.k, tap));
    return builder_.cast(builder_.load(weights_, address, step.lanes), dtype_);
  }

  /// Adds `count` taps of the last spatial axis, from `taps` on, for one `member` of each group.
  void add_line(const Scope& step, const Shape& taps, int64_t count, int member) {
    const SpatialAxis& last = spatial_.back();
    Scope line = step;
    line.bindings.emplace_back(convolution_.image, outputs_[0]);
    line.bindings.emplace_back(convolution_.channel, 0);
    for (size_t dim = 0; dim + 1 < spatial_.size(); ++dim)
      line.bindings.emplace_back(spatial_[dim].position,
                                 spatial_[dim].place(outputs_[dim + 1], taps[dim]));

    // The outputs and the taps that meet each input, by its distance from the first.
    std::map<int64_t, std::vector<std::pair<int64_t, int64_t>>> meetings;
    for (int64_t output = 0; output < run_; ++output) {
      for (int64_t tap = 0; tap < count; ++tap)
        meetings[output * last.stride + tap * last.dilation].emplace_back(output, tap);
    }

    std::vector<int> picks(lanes_);
    for (int lane = 0; lane < lanes_; ++lane) picks[lane] = lane / group_ * group_ + member;
    std::vector<std::optional<Register>> weights(count);
    for (const auto& [distance, pairs] : meetings) {
      const IntExpr place = last.place(outputs_.back(), taps.back()) + distance;
      const IntExpr address = line.resolve(gemm_.left.address.substitute(last.position, place));
      Strip input{emitter_.memory_of(gemm_.left.buffer),
                  address.substitute(step.lanes.variable, 0)};
      if (!provably_at_most(0, place) || !provably_at_most(place + 1, last.position.extent()))
        input = builder_.anchor(input, {{place, last.position.extent()}}, zeros_);
      Register value = builder_.cast(builder_.load(input, step.lanes.variable, step.lanes), dtype_);
      if (group_ > 1) value = builder_.shuffle(value, value, picks);

      for (const auto& [output, tap] : pairs) {
        std::optional<Register>& factor = weights[tap];
        if (!factor) factor = weight(step, taps, tap, member);
        const Register& total = totals_[output];
        builder_.set(total, builder_.apply(ScalarOp::kFma, {value, *factor, builder_.get(total)}));
      }
    }
  }

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Gemm& gemm_;
  const Convolution& convolution_;
  const std::vector<SpatialAxis>& spatial_;
  const IntExpr& channel_;
  DType dtype_;
  int group_;
  int lanes_;
  int64_t run_;
  int64_t block_;
  int zeros_;
  int weights_;

  Shape outputs_;  ///< The image, and the first output of the run along each spatial axis.
  std::vector<Register> totals_;
};

}  // namespace

void schedule_depthwise(Emitter& emitter) { DepthwiseSchedule(emitter).emit(); }

}  // namespace fuseline::backend
