// Convolutions that keep their channels apart, or mix them only within small groups:
//
//   for each run of neighbouring outputs and block of channels, in parallel:
//     for each vector of channels:
//       for each line of taps that lies within the input:
//         load each input that the run meets once, and add it to all the outputs that it belongs
//         to; in groups, a shuffle gives each filter the group's first channel, then its second,
//         and so on
//     for each output: for each vector of the sums: compute what follows, and store

#include "loops/tile.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::loops {
namespace {

using Slide = Convolution::Slide;

constexpr int64_t kMaxRun = 8;
constexpr int64_t kMaxBlockChannels = 256;

/// A longer line of taps is a loop, in which each input is loaded for each output.
constexpr int64_t kMaxUnrolledTaps = 32;

class DepthwiseSchedule {
 public:
  explicit DepthwiseSchedule(Emitter& emitter)
      : emitter_(emitter),
        builder_(emitter.builder),
        product_(emitter.nest.contraction.value()),
        convolution_(emitter.nest.convolution.value()),
        slides_(convolution_.slides),
        channel_(emitter.nest.axes.back()),
        dtype_(emitter.buffers[product_.left.buffer].dtype),
        group_(static_cast<int>(pin(convolution_.channel.extent()))),
        lanes_(std::max(group_, Tile::choose(emitter.target, dtype_, channel_.extent()).lanes)),
        run_(slides_.back().outputs.is_constant()
                 ? block_size(pin(slides_.back().outputs), kMaxRun, 1)
                 : kMaxRun),
        block_(block_size(pin(channel_.extent()), kMaxBlockChannels, lanes_)),
        zeros_(emitter.zeros(dtype_, lanes_)) {
    // Packed, the taps of a vector of channels lie together.
    weights_ = product_.weights
                   ? emitter.constant(
                         pack_panels(*product_.weights, {1, lanes_}, emitter.target.threads).tensor)
                   : emitter.memory_of(product_.right.buffer);
  }

  void emit() {
    const Layout rows = convolution_.rows();
    std::vector<Emitter::Tiling> tilings;
    for (const IntExpr& size : rows.sizes) tilings.push_back({IntExpr::variable("output", size)});
    tilings.back().block = run_;
    tilings.push_back({channel_, block_});
    const Strip sums{builder_.scratch(dtype_, run_ * block_), 0, block_};

    emitter_.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
      outputs_ = mapped(spans, [](const Span& span) { return span.start; });
      outputs_.pop_back();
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
      emitter_.finish_block(scope, sums, run, channels, lanes_);
    });

    const int64_t vectors = estimate(count_points(emitter_.nest.axes)) / lanes_;
    emitter_.set_total_cycles(vectors * (estimate(product_.depth.extent()) + emitter_.cost()));
  }

 private:
  IntExpr first_channel(const Scope& step) const {
    return step.resolve(channel_).substitute(step.lanes.variable, 0);
  }

  /// Loops over the taps of each slide after `taps`.
  void walk(const Scope& step, const Shape& taps) {
    const Slide& slide = slides_[taps.size()];
    const bool is_last = taps.size() + 1 == slides_.size();
    const int64_t unrolled = is_last && slide.taps * group_ <= kMaxUnrolledTaps ? slide.taps : 1;
    builder_.loop(slide.taps / unrolled, [&](const IntExpr& tap) {
      Shape more = taps;
      more.push_back(tap);
      for (int member = 0; is_last && member < group_; ++member)
        add_line(step, more, unrolled, member);
      if (is_last) return;
      const IntExpr place = slide.place(outputs_[more.size()], tap);
      builder_.when(slide.is_padded ? min(place + 1, slide.position.extent() - place) : 1,
                    [&] { walk(step, more); });
    });
  }

  Register weight(const Scope& step, const Shape& taps, int64_t later, int member) {
    const Shape counts = mapped(slides_, [](const Slide& slide) { return IntExpr(slide.taps); });
    const IntExpr tap = (Layout::row_major(counts).address(taps) + later) * group_ + member;
    const IntExpr address =
        product_.weights
            ? first_channel(step) * product_.depth.extent() + tap * lanes_ + step.lanes.variable
            : step.resolve(product_.right.address.substitute(product_.depth, tap));
    return builder_.cast(builder_.load(weights_, address, step.lanes), dtype_);
  }

  /// Adds `count` taps of the last slide, from `taps` on, for one `member` of each group.
  void add_line(const Scope& step, const Shape& taps, int64_t count, int member) {
    const Slide& last = slides_.back();
    Scope line = step;
    line.bindings.emplace_back(convolution_.image, outputs_[0]);
    line.bindings.emplace_back(convolution_.channel, 0);
    for (size_t dim = 0; dim + 1 < slides_.size(); ++dim)
      line.bindings.emplace_back(slides_[dim].position,
                                 slides_[dim].place(outputs_[dim + 1], taps[dim]));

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
      const IntExpr address = line.resolve(product_.left.address.substitute(last.position, place));
      Strip input{emitter_.memory_of(product_.left.buffer),
                  address.substitute(step.lanes.variable, 0)};
      if (!provably_at_most(0, place) || !provably_at_most(place + 1, last.position.extent()))
        input = builder_.anchor(input, {{place, last.position.extent()}}, zeros_);
      Register value = builder_.load(input, step.lanes.variable, step.lanes);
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
  const Contraction& product_;
  const Convolution& convolution_;
  const std::vector<Slide>& slides_;
  const IntExpr& channel_;
  DType dtype_;
  int group_;
  int lanes_;
  int64_t run_;
  int64_t block_;
  int zeros_;
  int weights_;

  Shape outputs_;  ///< The image, and the first output of the run along each slide.
  std::vector<Register> totals_;
};

}  // namespace

void schedule_depthwise(Emitter& emitter) { DepthwiseSchedule(emitter).emit(); }

}  // namespace fuseline::loops
