// Operators that move the elements of images between their positions and their channels.

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/checks.h"
#include "ops/families/vision/pooling.h"

namespace fuseline::ops {
namespace {

Dims pair_of(const Arg& given, std::string_view what, int64_t least) {
  return per_dimension(pin(exactly(given, 2, what)), 2, what, least);
}

/// Where patches lie in a padded image.
class Patches {
 public:
  Patches(const Shape& image, const Arg& kernel, const Arg& dilation, const Arg& padding,
          const Arg& stride)
      : margins(pair_of(padding, "padding", 0)),
        taps_(pair_of(kernel, "kernel size", 1)),
        dilations_(pair_of(dilation, "dilation", 1)),
        strides_(pair_of(stride, "stride", 1)) {
    require(image.size() == 2, "it needs a height and a width");
    for (const int dim : {0, 1}) {
      canvas.push_back(image[dim] + 2 * margins[dim]);
      const IntExpr slack = canvas[dim] - (taps_[dim] - 1) * dilations_[dim] - 1;
      require(!decide_less(slack, 0), "the kernel is larger than the padded image");
      counts_.push_back(floor_div(slack, strides_[dim]) + 1);
    }
  }

  IntExpr taps() const { return taps_[0] * taps_[1]; }
  IntExpr count() const { return product(counts_); }

  /// `x`, whose last sizes are the canvas's, as `[..., taps down, taps across, rows, columns]`.
  Sym of(const Sym& x) const {
    Layout layout = x.drop({x.rank() - 2, x.rank() - 1}).layout();
    const IntExpr& down = x.layout().strides.end()[-2];
    const IntExpr& across = x.layout().strides.back();
    append(layout.sizes, Shape{taps_[0], taps_[1], counts_[0], counts_[1]});
    append(layout.strides, Shape{down * dilations_[0], across * dilations_[1], down * strides_[0],
                                 across * strides_[1]});
    return x.view(layout);
  }

  Dims margins;
  Shape canvas;  ///< The image with its margins.

 private:
  Dims taps_;
  Dims dilations_;
  Dims strides_;
  Shape counts_;
};

Sym image_to_columns(const Sym& x, const Arg& kernel, const Arg& dilation, const Arg& padding,
                     const Arg& stride) {
  spatial_dims(x, 2);
  require_kernel(!is_integer(x.dtype()), x.dtype());
  const Patches patches({x.size(-2), x.size(-1)}, kernel, dilation, padding, stride);
  Sym canvas = x;
  for (const int dim : {0, 1})
    canvas =
        padded(canvas, x.rank() - 2 + dim, patches.margins[dim], patches.margins[dim], x.like(0));
  const Sym windows = patches.of(canvas);
  return windows.copy(x.dtype(), Layout::row_major(windows.sizes()))
      .reshape(ending_in(x, 3, {x.size(-3) * patches.taps(), patches.count()}));
}

Sym columns_to_image(const Sym& x, const Shape& image, const Arg& kernel, const Arg& dilation,
                     const Arg& padding, const Arg& stride) {
  spatial_dims(x, 1);
  require_kernel(!is_integer(x.dtype()), x.dtype());
  const Patches patches(image, kernel, dilation, padding, stride);
  const IntExpr channels = floor_div(x.size(-2), patches.taps());
  require(decide_equal({channels * patches.taps(), patches.count()}, {x.size(-2), x.size(-1)}),
          "it needs {} columns, with {} rows for each channel", patches.count().str(),
          patches.taps().str());

  const IntExpr area = product(patches.canvas);
  const IntExpr entries = patches.taps() * patches.count();
  const Sym places = patches.of(x.tracer().iota(area).view(Layout::row_major(patches.canvas)));
  const Sym values = x.widened().reshape(ending_in(x, 2, {channels, entries}));
  const Sym zeros = values.like(0).expand(ending_in(values, 1, {area}));
  const Sym sum = aten("index_add", zeros, -1, places.reshape({entries}), values)
                      .reshape(ending_in(values, 1, patches.canvas))
                      .narrow(-2, patches.margins[0], image[0])
                      .narrow(-1, patches.margins[1], image[1]);
  return sum.copy(x.dtype(), Layout::row_major(sum.sizes()));
}

/// Splits the last three dimensions of `x` into `split`, puts those in `order`, and merges them
/// into `merged`. The result keeps the channels last if `x` has them so.
Sym regroup(const Sym& x, const Shape& split, const Dims& order, const Shape& merged) {
  const int64_t first = x.rank() - 3;
  Dims dims = dims_between(0, first);
  for (const int64_t dim : order) dims.push_back(first + dim);
  const Sym result =
      x.reshape(ending_in(x, 3, split)).permute(dims).reshape(ending_in(x, 3, merged));
  return result.copy(x.dtype(), suggested_layout({x}, result.sizes()));
}

Sym pixel_shuffle(const Sym& x, int64_t factor) {
  require(x.rank() >= 3 && factor > 0 && factor <= INT32_MAX &&
              decide_equal(floor_mod(x.size(-3), factor * factor), 0),
          "it needs a positive factor whose square divides the channels");
  const IntExpr channels = floor_div(x.size(-3), factor * factor);
  return regroup(x, {channels, factor, factor, x.size(-2), x.size(-1)}, {0, 3, 1, 4, 2},
                 {channels, x.size(-2) * factor, x.size(-1) * factor});
}

Sym pixel_unshuffle(const Sym& x, int64_t factor) {
  require(
      x.rank() >= 3 && factor > 0 && factor <= INT32_MAX &&
          decide_equal({floor_mod(x.size(-2), factor), floor_mod(x.size(-1), factor)}, Shape(2)),
      "it needs a positive factor that divides the height and the width");
  const IntExpr height = floor_div(x.size(-2), factor);
  const IntExpr width = floor_div(x.size(-1), factor);
  return regroup(x, {x.size(-3), height, factor, width, factor}, {0, 2, 4, 1, 3},
                 {x.size(-3) * factor * factor, height, width});
}

Sym channel_shuffle(const Sym& x, int64_t groups) {
  require(x.rank() > 2 && groups > 0 && decide_equal(floor_mod(x.size(1), groups), 0),
          "it needs more than two dimensions, and channels that divide into {} groups", groups);
  Shape split{x.size(0), groups, floor_div(x.size(1), groups)};
  append(split, sizes_between(x, 2, x.rank()));
  return x.reshape(split).transpose(1, 2).reshape(x.sizes()).copy(x.dtype(),
                                                                  suggested_layout({x}, x.sizes()));
}

}  // namespace

void add_patches(Table& table) {
  constexpr std::string_view kWindow =
      "int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> Tensor";
  table.add(fmt::format("aten::im2col(Tensor self, {}", kWindow), image_to_columns);
  table.add(fmt::format("aten::col2im(Tensor self, SymInt[2] output_size, {}", kWindow),
            columns_to_image);

  table.add("aten::pixel_shuffle(Tensor self, int upscale_factor) -> Tensor", pixel_shuffle);
  table.add("aten::pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor", pixel_unshuffle);
  table.add(for_each_name("channel_shuffle native_channel_shuffle",
                          "aten::{0}(Tensor self, SymInt groups) -> Tensor"),
            channel_shuffle);
}

}  // namespace fuseline::ops
