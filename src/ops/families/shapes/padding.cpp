// The forms of `pad` that name their mode, and the padding of sequences to one length.

#include <array>

#include "ops/compose.h"
#include "ops/families/vision/pooling.h"

namespace fuseline::ops {
namespace {

/// In the order of ATen's numbers.
constexpr std::array kModes = {"reflect", "replicate", "circular", "constant"};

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
