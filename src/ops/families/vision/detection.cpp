// torchvision's operators for detectors: non-maximum suppression and RoIAlign.

#include <array>

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

/// `[count, coordinates]` as a row for each coordinate.
std::vector<Sym> coordinate_rows(const Sym& boxes) {
  const Sym rows =
      boxes.transpose(0, 1).copy(boxes.dtype(), Layout::row_major({boxes.size(1), boxes.size(0)}));
  std::vector<Sym> result;
  for (int64_t row = 0; row < pin(rows.size(0)); ++row)
    result.push_back(rows.narrow(0, row, 1).drop({0}));
  return result;
}

Sym stable_order(const Sym& keys, bool descending) {
  return aten_results("sort", keys, true, 0, descending)[1];
}

/// Whether each box is kept. It is dropped if it overlaps too much with an earlier one that is
/// kept, and that has it among the `rivals` after it.
Sym survivors(const Sym& boxes, const Sym& rivals, const Sym& threshold) {
  const IntExpr count = boxes.size(0);
  const std::vector<Sym> sides = coordinate_rows(boxes);
  const Sym areas = (sides[2] - sides[0]) * (sides[3] - sides[1]);
  // A box that has been dropped has no rivals left, and -1 for their number.
  const Sym left = rivals.copy(DType::kInt32, Layout::row_major({count}));
  Tracer& tracer = boxes.tracer();
  tracer.loop(count, [&](const IntExpr& box) {
    const IntExpr reach =
        tracer.read_bounded(maximum(slice_at(left, 0, box), 0).to(DType::kInt64), count);
    const auto later = [&](const Sym& x) { return x.narrow(0, box + 1, reach); };
    const auto overlap = [&](const Sym& low, const Sym& high) {
      return larger(
          smaller(later(high), slice_at(high, 0, box)) - larger(later(low), slice_at(low, 0, box)),
          0);
    };
    const Sym shared = overlap(sides[0], sides[2]) * overlap(sides[1], sides[3]);
    const Sym ratio = shared / (slice_at(areas, 0, box) + later(areas) - shared);
    write(later(left), where(ratio > threshold, -1, later(left)));
  });
  return left >= 0;
}

/// The greatest number of `dtype` that is at most the float64 `x`. What exceeds one exceeds both.
Sym rounded_down(const Sym& x, DType dtype) {
  const Sym nearest = x.to(dtype);
  return where(nearest.to(DType::kFloat64) > x, aten("nextafter", nearest, nearest.like(-INFINITY)),
               nearest);
}

/// The numbers of the boxes that are kept, from the best score on. Boxes compete only within their
/// class, if there are classes.
Sym suppress(const Sym& boxes, const Sym& scores, const std::optional<Sym>& classes,
             const Sym& threshold) {
  require(boxes.rank() == 2 && decide_equal(boxes.size(1), 4),
          "the boxes must have the sizes [N, 4]");
  const IntExpr count = boxes.size(0);
  require(decide_equal(scores.sizes(), {count}) && scores.dtype() == boxes.dtype(),
          "it needs a score of the same dtype for each box");
  require(!classes || decide_equal(classes->sizes(), {count}), "it needs a class for each box");
  require(is_floating(boxes.dtype()) && !is_half(boxes.dtype()), "it is not defined for {}",
          name_of(boxes.dtype()));
  if (count == 0) return boxes.tracer().iota(0);

  const Sym limit = rounded_down(threshold.to(DType::kFloat64), boxes.dtype());
  const Sym by_score = stable_order(scores, true);
  const Sym places = positions(scores, 0);
  if (!classes) {
    const Sym rivals = boxes.tracer().size(count - 1) - places;
    return aten("masked_select", by_score, survivors(pick(boxes, 0, by_score), rivals, limit));
  }

  // Each class makes a run, whose end is found by a scan from the back.
  const Sym by_class = stable_order(pick(*classes, 0, by_score), false);
  const Sym order = pick(by_score, 0, by_class);
  const Sym sorted = pick(*classes, 0, order).widened();
  const Sym last = boxes.tracer().size(count - 1);
  const Sym ends = where(differ(sorted, pick(sorted, 0, minimum(places + 1, last))), places, last);
  const Sym from_back =
      boxes.tracer().emit({.kind = Primitive::Kind::kScan, .op = ScalarOp::kMinimum, .dims = {0}},
                          {reversed(ends, 0)}, DType::kInt64, Layout::row_major({count}));
  const Sym is_kept = survivors(pick(boxes, 0, order), reversed(from_back, 0) - places, limit);
  const Sym in_score_order = is_kept.like(false).copy(DType::kBool, Layout::row_major({count}));
  advanced(in_score_order, {0}, {by_class}, false).write(is_kept, ScalarOp::kCast);
  return aten("masked_select", by_score, in_score_order);
}

/// A place along one axis of an image, and its share in a bin. Both are `[regions, bins]`.
struct RegionTap {
  Sym pixel;
  Sym weight;
};

/// One axis of the regions, each of which is cut into `bins`.
struct RegionAxis {
  RegionAxis(const Sym& low, const Sym& high, const IntExpr& size, const IntExpr& bins,
             int64_t ratio, bool is_aligned)
      : size(size),
        bins(bins),
        start(low),
        step(low),
        samples(low.like(Scalar(ratio)).expand(low.sizes())) {
    step =
        (is_aligned ? high - low : larger(high - low, 1)) / low.tracer().size(bins).to(low.dtype());
    if (ratio <= 0) samples = apply(ScalarOp::kCeil, {step});
  }

  /// The two pixels around sample `number` of each bin.
  std::array<RegionTap, 2> taps(const IntExpr& number) const {
    Tracer& tracer = start.tracer();
    const DType dtype = start.dtype();
    const auto each = [](const Sym& x) { return x.unsqueeze(1); };
    const Sym sample = tracer.size(number).to(dtype);
    const Sym place = each(start) + tracer.iota(bins).to(dtype) * each(step) +
                      (sample + 0.5) * each(step) / each(samples);
    const Sym end = tracer.size(size).to(dtype);
    const Sym is_inside = (place >= -1) & (place <= end) & (sample < each(samples));
    const Sym within = where(is_inside, clamp(place, 0, end - 1), 0);
    const Sym low = floor(within);
    return {RegionTap{low.to(DType::kInt64), where(is_inside, 1 - (within - low), 0)},
            RegionTap{smaller(low + 1, end - 1).to(DType::kInt64), within - low}};
  }

  IntExpr size;
  IntExpr bins;
  Sym start;
  Sym step;
  Sym samples;  ///< In each bin.
};

Sym roi_align(const Sym& x, const Sym& regions, const Sym& scale, const IntExpr& height,
              const IntExpr& width, int64_t ratio, bool is_aligned) {
  require(x.rank() == 4 && regions.rank() == 2 && decide_equal(regions.size(1), 5),
          "it needs images, and regions of the sizes [K, 5]");
  require(is_floating(x.dtype()) && regions.dtype() == x.dtype(),
          "the images and the regions must have one floating-point dtype");
  require<Unsupported>(!is_half(x.dtype()) && !x.layout().is_empty(),
                       "Fuseline lacks it for 16 bits and for empty images");
  Tracer& tracer = x.tracer();
  const std::vector<Sym> given = coordinate_rows(regions);
  const auto scaled = [&](int side) {
    return given[side] * scale.to(x.dtype()) - (is_aligned ? 0.5 : 0);
  };
  const RegionAxis rows(scaled(2), scaled(4), x.size(2), height, ratio, is_aligned);
  const RegionAxis columns(scaled(1), scaled(3), x.size(3), width, ratio, is_aligned);

  // With the channels innermost, each tap reads a run of memory.
  const Sym pixels =
      x.permute({0, 2, 3, 1}).contiguous().reshape({x.size(0), x.size(2) * x.size(3), x.size(1)});
  const Sym images = extended(given[0].to(DType::kInt64), 3);
  const auto add_sample = [&](Sym sums, const IntExpr& row, const IntExpr& column) {
    for (const RegionTap& down : rows.taps(row)) {
      for (const RegionTap& across : columns.taps(column)) {
        const Sym place =
            down.pixel.unsqueeze(2) * tracer.size(x.size(3)) + across.pixel.unsqueeze(1);
        const Sym weight = down.weight.unsqueeze(2) * across.weight.unsqueeze(1);
        sums =
            fma(advanced(pixels, {0, 1}, {images, place}, false).read(), weight.unsqueeze(3), sums);
      }
    }
    return sums;
  };

  const Shape sizes{regions.size(0), height, width, x.size(1)};
  Sym sums = x.like(0).copy(x.dtype(), Layout::row_major(sizes));
  if (ratio == 1 || ratio == 2) {
    for (int64_t sample = 0; sample < ratio * ratio; ++sample)
      sums = add_sample(sums, sample / ratio, sample % ratio);
  } else {
    // The largest region says how many samples there are.
    const auto most = [&](const RegionAxis& axis) {
      return tracer.read_integer(
          maximum(reduce(ScalarOp::kMaximum, axis.samples, {0}), 0).reshape({}).to(DType::kInt64));
    };
    const IntExpr across = most(columns);
    tracer.loop(most(rows), [&](const IntExpr& row) {
      tracer.loop(across,
                  [&](const IntExpr& column) { write(sums, add_sample(sums, row, column)); });
    });
  }
  const Sym means = sums / extended(larger(rows.samples * columns.samples, 1), 4);
  return means.permute({0, 3, 1, 2})
      .copy(x.dtype(), Layout::row_major({sizes[0], sizes[3], height, width}));
}

}  // namespace

void add_detection(Table& table) {
  table.add(
      "torchvision::nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
      [](const Sym& boxes, const Sym& scores, const Sym& threshold) {
        return suppress(boxes, scores, {}, threshold);
      },
      kReadsData);
  // In torchvision this is a function of Python, which branches and loops on its data.
  table.add(
      "torchvision::batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> "
      "Tensor",
      suppress, kReadsData);
  table.add(
      "torchvision::roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt "
      "pooled_height, "
      "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor",
      roi_align);
}

}  // namespace fuseline::ops
