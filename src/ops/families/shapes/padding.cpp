// `pad` in all its modes and forms, and the padding of sequences to one length.

#include <array>

#include "ops/compose.h"
#include "ops/families/checks.h"
#include "ops/families/vision/pooling.h"

namespace fuseline::ops {
namespace {

/// In the order of ATen's numbers.
constexpr std::array kModes = {"reflect", "replicate", "circular", "constant"};

/// The `width` elements that `mode` puts before or after `x` along `dim`.
Sym margin(const Sym& x, int64_t dim, const IntExpr& width, bool before, const std::string& mode,
           const Sym& value) {
  Shape sizes = x.sizes();
  const IntExpr size = std::exchange(sizes[dim], width);
  if (mode == "constant") return value.expand(sizes);

  const IntExpr needed = mode == "replicate" ? 1 : (mode == "reflect" ? width + 1 : width);
  require(!decide_less(size, needed), "the padding is too wide for the size {}", size.str());
  if (mode == "replicate") return x.narrow(dim, before ? 0 : size - 1, 1).expand(sizes);
  if (mode == "reflect") return reversed(x.narrow(dim, before ? 1 : size - needed, width), dim);
  require(mode == "circular", "there is no padding mode '{}'", mode);
  return x.narrow(dim, before ? size - width : 0, width);
}

Sym pad(const Sym& x, const Shape& widths, const std::string& mode, const Arg& fill) {
  require(widths.size() % 2 == 0 && std::ssize(widths) <= 2 * x.rank(),
          "it needs two widths for each padded dimension");
  require(mode == "constant" || fill.is<None>() || fill.number().real() == 0,
          "only constant padding takes a value");
  const int64_t count = std::ssize(widths) / 2;
  require(
      mode == "constant" || (count >= 1 && count <= 3 && x.rank() > count && x.rank() <= count + 2),
      "this mode pads one to three dimensions, after one or two others");
  if (mode == "reflect" || mode == "replicate") spatial_dims(x, count);
  require_kernel(x.dtype() != DType::kBool || mode == "constant" || mode == "circular", x.dtype());
  const Sym value = checked_cast(x.tracer(), fill.is<None>() ? Arg(0.0) : fill, x.dtype());
  Sym result = x;
  bool grows = false;
  for (int64_t pair = 0; 2 * pair < std::ssize(widths); ++pair) {
    const int64_t dim = x.rank() - 1 - pair;
    const IntExpr& before = widths[2 * pair];
    const IntExpr& after = widths[2 * pair + 1];
    const auto cut = [](const IntExpr& width) { return decide_less(width, 0) ? -width : 0; };
    const IntExpr length = x.size(dim) - cut(before) - cut(after);
    // A reflection or a replication may cut on into the margin of the other side.
    const bool cuts_margin = decide_less(length, 0);
    require(!cuts_margin || ((mode == "reflect" || mode == "replicate") &&
                             !decide_less(x.size(dim) + before + after, 0)),
            "the padding cuts off more than there is");

    std::vector<Sym> parts{
        result.narrow(dim, cuts_margin ? 0 : cut(before), cuts_margin ? 0 : length)};
    const Sym source = mode == "circular" ? parts[0] : result;
    if (decide_less(0, before))
      parts.insert(parts.begin(), margin(source, dim, before, true, mode, value));
    if (decide_less(0, after)) parts.push_back(margin(source, dim, after, false, mode, value));
    grows |= parts.size() > 1;
    result = parts.size() > 1 ? concatenate(parts, dim) : parts[0];
    if (cuts_margin)
      result =
          result.narrow(dim, decide_less(before, 0) ? -length : 0, x.size(dim) + before + after);
  }
  require(mode == "constant" || mode == "circular" ||
              any_of(Shape(result.sizes().end() - count, result.sizes().end()),
                     [](const IntExpr& size) { return decide_less(0, size); }),
          "the padding leaves no output");
  if (mode == "circular") return result.copy(x.dtype(), Layout::row_major(result.sizes()));
  const bool is_slice = !grows && mode == "constant";
  return result.copy(x.dtype(), is_slice ? preserved_layout(result.layout())
                                         : suggested_layout({x}, result.sizes()));
}

template <int mode, int count>
Sym pad_image(const Sym& x, const Shape& widths) {
  spatial_dims(x, count);
  require(std::ssize(widths) == int64_t{2} * count, "it needs {} widths", 2 * count);
  return aten("pad", x, widths, kModes[mode]);
}

Sym pad_sequences(const std::vector<Sym>& sequences, bool has_batch_first, const Arg& value,
                  const std::string& side) {
  require(!sequences.empty(), "it needs at least one sequence");
  require(side == "left" || side == "right", "the side must be 'left' or 'right'");
  IntExpr longest = 0;
  for (const Sym& sequence : sequences) {
    require(sequence.rank() > 0, "a sequence needs at least one dimension");
    if (decide_less(longest, sequence.size(0))) longest = sequence.size(0);
  }

  Shape sizes = sequences[0].sizes();
  const DType dtype = sequences[0].dtype();
  const Sym fill = checked_cast(sequences[0].tracer(), value, dtype);
  const int64_t dim = has_batch_first ? 0 : 1;
  const auto to_longest = [&](const Sym& sequence) {
    sizes[0] = sequence.size(0);
    const IntExpr missing = longest - sizes[0];
    const IntExpr before = side == "left" ? missing : 0;
    return padded(sequence.to(dtype).expand(sizes), 0, before, missing - before, fill)
        .unsqueeze(dim);
  };
  return concatenate(mapped(sequences, to_longest), dim).contiguous();
}

template <int count>
void add_paddings_in(Table& table) {
  const auto schema = [](std::string_view mode) {
    return fmt::format("aten::{}_pad{}d(Tensor self, SymInt[{}] padding) -> Tensor", mode, count,
                       2 * count);
  };
  table.add(schema("reflection"), pad_image<0, count>);
  table.add(schema("replication"), pad_image<1, count>);
}

}  // namespace

void add_padding(Table& table) {
  table.add(
      "aten::pad(Tensor self, SymInt[] pad, str mode='constant', float? value=None) -> Tensor",
      pad);
  table.add("aten::constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor",
            [](const Sym& x, const Shape& widths, const Arg& value) {
              return pad(x, widths, "constant", value);
            });
  add_paddings_in<1>(table);
  add_paddings_in<2>(table);
  add_paddings_in<3>(table);
  table.add("aten::_pad_circular(Tensor self, SymInt[] pad) -> Tensor",
            [](const Sym& x, const Shape& widths) { return aten("pad", x, widths, "circular"); });
  table.add("aten::_pad_enum(Tensor self, SymInt[] pad, int mode, float? value=None) -> Tensor",
            [](const Sym& x, const Shape& widths, int64_t mode, const Arg& value) {
              require(mode >= 0 && mode < std::ssize(kModes), "there is no padding mode {}", mode);
              return aten("pad", x, widths, kModes.at(mode), value);
            });
  table.add(
      "aten::pad_sequence(Tensor[] sequences, bool batch_first=False, float padding_value=0., "
      "str padding_side='right') -> Tensor",
      pad_sequences);
}

}  // namespace fuseline::ops
