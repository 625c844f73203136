// A transposed convolution, as ordinary ones whose results are interleaved.

#include <numeric>

#include "ops/families/indexing/selection.h"
#include "ops/families/vision/convolution.h"

namespace fuseline::ops {
namespace {

/// The outputs of a transposed convolution whose positions leave one remainder by the stride, their
/// phase, meet the same taps. So each phase is a channel of an ordinary convolution.
class Transposition {
 public:
  Transposition(const Sym& x, const Sym& weight, const Geometry& geometry)
      : x_(x), weight_(weight), geometry_(geometry), count_(x.rank() - 2) {
    require(pin(weight.size(0)) % geometry.groups == 0 && decide_equal(x.size(1), weight.size(0)),
            "the weight does not suit {} channels in {} groups", x.size(1).str(), geometry.groups);
    for (int64_t dim = 0; dim < count_; ++dim) {
      const IntExpr end = (x.size(dim + 2) - 1) * geometry.strides[dim] +
                          (weight.size(dim + 2) - 1) * geometry.dilations[dim] + 1 -
                          geometry.after[dim];
      lengths_.push_back(end - geometry.before[dim]);
      require(decide_less(0, lengths_.back()), "the padding leaves no output");
      steps_.push_back(ceil_div(end, geometry.strides[dim]));
    }
  }

  Sym result() const {
    for (int64_t dim = 0; is_half(x_.dtype()) && dim < count_; ++dim) {
      if (geometry_.before[dim] - geometry_.after[dim] >= geometry_.strides[dim])
        return scattered();
    }
    Dims interleaved{0, 1};
    Shape sizes{x_.size(0), filters()};
    for (int64_t dim = 0; dim < count_; ++dim) {
      append(interleaved, Dims{2 + count_ + dim, 2 + dim});
      sizes.push_back(steps_[dim] * geometry_.strides[dim]);
    }
    return cropped(join({}).permute(interleaved).reshape(sizes));
  }

 private:
  /// Neighbouring phases that have equally many taps, at the same inputs.
  struct Run {
    int64_t phases;
    int64_t taps = 0;
    int64_t first_tap = 0;  ///< Of the first phase.
    int64_t lag = 0;        ///< How far the input of that tap lies behind the output's step.
  };

  IntExpr filters() const { return weight_.size(1) * geometry_.groups; }
  int64_t common(int64_t dim) const {
    return std::gcd(geometry_.strides[dim], geometry_.dilations[dim]);
  }

  Sym cropped(Sym whole) const {
    for (int64_t dim = 0; dim < count_; ++dim)
      whole = whole.narrow(dim + 2, geometry_.before[dim], lengths_[dim]);
    return whole;
  }

  /// For an output padding of a stride or more, eager adds each tap's products to the result in
  /// turn. In a 16-bit float, the rounding of those sums is far from that of one.
  Sym scattered() const {
    const int64_t groups = geometry_.groups;
    const IntExpr channels = floor_div(x_.size(1), groups);
    const Shape taps(weight_.sizes().begin() + 2, weight_.sizes().end());
    const Shape inputs(x_.sizes().begin() + 2, x_.sizes().end());
    const Sym products =
        matmul(weight_.reshape({groups, channels, weight_.size(1) * product(taps)}).transpose(1, 2),
               x_.reshape({x_.size(0), groups, channels, product(inputs)}));

    Shape sizes{x_.size(0), filters()};
    for (int64_t dim = 0; dim < count_; ++dim)
      sizes.push_back(geometry_.before[dim] + lengths_[dim] +
                      std::max<int64_t>(geometry_.after[dim], 0));
    const Sym sums = x_.like(0).copy(x_.dtype(), Layout::row_major(sizes));
    Layout places{taps};
    append(places.sizes, inputs);
    for (const Dims& steps : {geometry_.dilations, geometry_.strides}) {
      for (int64_t dim = 0; dim < count_; ++dim)
        places.strides.push_back(sums.layout().strides[dim + 2] * steps[dim]);
    }
    const IntExpr volume = sums.layout().strides[1];
    const Selection targets = slices(sums.reshape({sizes[0], sizes[1], volume}), 2,
                                     flattened(x_.tracer().iota(volume).view(places)));
    targets.write(products.to(x_.dtype()).reshape(targets.sizes()), ScalarOp::kAdd);
    return cropped(sums).widened();
  }

  std::vector<Run> runs_of(int64_t dim) const {
    const int64_t stride = geometry_.strides[dim];
    const int64_t taps = pin(weight_.size(dim + 2));
    const int64_t period = stride / common(dim);
    std::map<int64_t, Run> by_phase;
    for (int64_t tap = 0; tap < std::min(taps, period); ++tap) {
      const int64_t reach = tap * geometry_.dilations[dim];
      by_phase[reach % stride] = {1, (taps - tap + period - 1) / period, tap, reach / stride};
    }

    std::vector<Run> runs;
    int64_t next = 0;
    for (const auto& [phase, run] : by_phase) {
      if (phase > next) runs.push_back({phase - next});
      if (!runs.empty() && runs.back().taps == run.taps && runs.back().lag == run.lag &&
          runs.back().first_tap + runs.back().phases == run.first_tap) {
        ++runs.back().phases;
      } else {
        runs.push_back(run);
      }
      next = phase + 1;
    }
    if (next < stride) runs.push_back({stride - next});
    return runs;
  }

  /// `[batch, filters, phases..., steps...]`, for `chosen` and all phases of the later dimensions.
  Sym join(const std::vector<Run>& chosen) const {
    const auto dim = std::ssize(chosen);
    if (dim == count_) return convolve_runs(chosen);
    const auto parts = mapped(runs_of(dim), [&](const Run& run) {
      std::vector<Run> more = chosen;
      more.push_back(run);
      return join(more);
    });
    return parts.size() == 1 ? parts[0] : concatenate(parts, 2 + dim);
  }

  Sym convolve_runs(const std::vector<Run>& runs) const {
    Shape phased{x_.size(0), filters()};
    for (const Run& run : runs) phased.emplace_back(run.phases);
    const IntExpr channels = floor_div(weight_.size(0), geometry_.groups);
    Shape sizes{product({phased.begin() + 1, phased.end()}), channels};
    append(phased, steps_);
    if (any_of(runs, [](const Run& run) { return run.taps == 0; }))
      return x_.like(0).widened().copy(computation_dtype(x_.dtype()), Layout::row_major(phased));

    // The weights as [group, filter, phases..., channel, taps...].
    const Shape& strides = weight_.layout().strides;
    Layout taps{{geometry_.groups, weight_.size(1)},
                {channels * strides[0], strides[1]},
                weight_.layout().offset};
    for (int64_t dim = 0; dim < count_; ++dim) {
      taps.sizes.emplace_back(runs[dim].phases);
      taps.strides.push_back(strides[dim + 2]);
    }
    taps.sizes.push_back(channels);
    taps.strides.push_back(strides[0]);

    // Later taps meet earlier inputs. Turning the positions around, and not the taps, lets the sums
    // run in eager's order.
    Primitive::Window window{Dims(count_, 1)};
    Sym input = x_;
    for (int64_t dim = 0; dim < count_; ++dim) {
      const Run& run = runs[dim];
      const int64_t period = geometry_.strides[dim] / common(dim);
      taps.sizes.push_back(sizes.emplace_back(run.taps));
      taps.strides.push_back(strides[dim + 2] * period);
      taps.offset += strides[dim + 2] * run.first_tap;
      window.dilations.push_back(geometry_.dilations[dim] / common(dim));
      window.after.push_back(run.lag + (run.taps - 1) * window.dilations.back());
      const int64_t beyond = pin(steps_[dim] - x_.size(dim + 2)) - run.lag;
      window.before.push_back(std::max<int64_t>(beyond, 0));
      input = reversed(input.narrow(dim + 2, 0, x_.size(dim + 2) + std::min<int64_t>(beyond, 0)),
                       dim + 2);
    }
    Sym result =
        convolve(input, weight_.view(taps).contiguous().reshape(sizes), window).reshape(phased);
    for (int64_t dim = 0; dim < count_; ++dim) result = reversed(result, 2 + count_ + dim);
    return result;
  }

  const Sym& x_;
  const Sym& weight_;
  const Geometry& geometry_;
  int64_t count_;
  Shape lengths_;
  Shape steps_;  ///< The outputs of each phase, up to the last that is wanted.
};

}  // namespace

Sym convolve_transposed(const Sym& x, const Sym& weight, const Geometry& geometry) {
  return Transposition(x, weight, geometry).result();
}

}  // namespace fuseline::ops
