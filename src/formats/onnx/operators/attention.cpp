// Attention, and the rotation of its queries and keys.

#include <limits>

#include "formats/onnx/tensors.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// From (batch, length, heads * width) to (batch, heads, length, width).
Term split_heads(const Term& x, int64_t heads) {
  require(heads > 0, "it needs a positive number of heads");
  const Terms sizes{size(x, 0), size(x, 1), heads, floordiv(size(x, 2), heads)};
  return aten("transpose", reshape(x, sizes), 1, 2);
}

Term join_heads(const Term& x) {
  return reshape(aten("transpose", x, 1, 2), {size(x, 0), size(x, 2), size(x, 1) * size(x, 3)});
}

/// Gives each of `heads` the keys or values of its group.
Term repeat_heads(const Term& x, const Term& heads) {
  const Terms sizes{size(x, 0), size(x, 1), floordiv(heads, size(x, 1)), size(x, 2), size(x, 3)};
  const Term repeated = aten("expand", aten("unsqueeze", x, 2), sizes).knowing(x.dtype(), 5);
  return reshape(repeated, {size(x, 0), heads, size(x, 2), size(x, 3)});
}

/// The bias of a key that is shown is 0, and that of the others -inf.
Term bias_for(const Term& is_shown, DType dtype) {
  return aten("where", is_shown, full(Terms(), 0, dtype), kHidden);
}

/// The masks that follow from the places of the queries and the keys. `past` keys come first.
Terms masks_by_place(Operation& op, const Term& scores, const Term& past) {
  const Term keys = arange(0, size(scores, 3));
  Term queries = along(arange(0, size(scores, 2)), scores, 2) + past;
  Terms masks;
  if (const Term lengths = op.optional_input(6); !lengths.is_none()) {
    masks.push_back(aten("lt", keys, along(lengths, scores, 0)));
    queries = queries + along(lengths, scores, 0) - size(scores, 2);
  }
  const int64_t left = op.integer("left_window_size", -1);
  const int64_t right = op.integer("right_window_size", -1);
  if (op.flag("is_causal")) masks.push_back(aten("le", keys, queries));
  if (left >= 0) masks.push_back(aten("le", queries - keys, left));
  if (right >= 0) masks.push_back(aten("le", keys - queries, right));
  return masks;
}

Term add_masks(Operation& op, Term scores, const Term& past) {
  const DType dtype = scores.dtype();
  if (const Term mask = op.optional_input(3); !mask.is_none()) {
    const Term bias = mask.dtype() == DType::kBool ? bias_for(mask, dtype) : cast(mask, dtype);
    scores = scores + pad(bias, {0}, {size(scores, 3) - size(mask, -1)}, kHidden);
  }
  for (const Term& is_shown : masks_by_place(op, scores, past))
    scores = scores + bias_for(is_shown, dtype);
  return scores;
}

Term attention(Operation& op) {
  const bool is_joined = op.input(0).rank() == 3;
  const auto heads_of = [&](size_t index, std::string_view count) {
    op.ignore(count);
    return is_joined ? split_heads(op.input(index), op.integer(count)) : op.input(index);
  };
  const auto with_past = [&](size_t index, size_t past) {
    const Term now = heads_of(index, "kv_num_heads");
    return op.optional_input(past).is_none() ? now : aten("cat", Terms{op.input(past), now}, 2);
  };
  const Term queries = heads_of(0, "q_num_heads");
  const Term keys = with_past(1, 4);
  const Term values = with_past(2, 5);
  const Term heads = size(queries, 1);
  const DType dtype = queries.dtype();

  // These are the stages of the scores, of which one may be an output.
  const Term scale = op.has("scale") ? op.real("scale", 1) : 1.0 / aten("sqrt", size(queries, 3));
  const Term raw =
      aten("matmul", queries, aten("transpose", repeat_heads(keys, heads), 2, 3)) * scale;
  const double cap = op.real("softcap", 0);
  const Term capped = cap > 0 ? aten("tanh", raw / cap) * cap : raw;
  const Term masked =
      add_masks(op, capped, op.optional_input(4).is_none() ? 0 : size(op.input(4), 2));
  const bool is_precise = op.has("softmax_precision") &&
                          dtype_of_code(op.integer("softmax_precision")) == DType::kFloat64;
  const Term weights =
      cast(aten("_safe_softmax", is_precise ? cast(masked, DType::kFloat64) : masked, -1), dtype);

  const int64_t stage = op.integer("qk_matmul_output_mode", 0);
  require<Unsupported>(stage >= 0 && stage <= 3, "its qk_matmul_output_mode {} is not supported",
                       stage);
  const Term mixed = aten("matmul", weights, repeat_heads(values, heads));
  return Terms{is_joined ? join_heads(mixed) : mixed, keys, values,
               Terms{raw, capped, masked, weights}[stage]};
}

Term rotary_embedding(Operation& op) {
  const Term input = op.input(0);
  op.ignore("num_heads");
  const Term x = input.rank() == 3 ? split_heads(input, op.integer("num_heads")) : input;
  const int64_t given = op.integer("rotary_embedding_dim", 0);
  const Term width = given > 0 ? given : size(x, 3);
  const Term half = floordiv(width, 2);
  const auto table = [&](size_t index) {
    const Term positions = op.optional_input(3);
    const Term rows = positions.is_none() ? op.input(index) : take(op.input(index), 0, positions);
    return aten("unsqueeze", slice(rows, -1, 0, half), 1);
  };

  // The two members of a pair are neighbours, or lie half of the width apart.
  const bool is_interleaved = op.flag("interleaved");
  const int pair_axis = is_interleaved ? 4 : 3;
  const Terms outer = sizes_of(x, 0, 3);
  const Term pairs = reshape(slice(x, 3, 0, width),
                             joined(outer, is_interleaved ? Terms{half, 2} : Terms{2, half}));
  const Term a = select(pairs, pair_axis, 0);
  const Term b = select(pairs, pair_axis, 1);
  const Term cos = table(1);
  const Term sin = table(2);
  Term result = reshape(aten("stack", Terms{a * cos - b * sin, a * sin + b * cos}, pair_axis),
                        joined(outer, {width}));
  if (given > 0) result = aten("cat", Terms{result, slice(x, 3, width, INT64_MAX)}, 3);
  return input.rank() == 3 ? join_heads(result) : result;
}

}  // namespace

void add_attention(Translations& table) {
  table.add("Attention", attention, Translations::kKeepsType | Translations::kWidens);
  table.add("RotaryEmbedding", rotary_embedding, Translations::kKeepsType | Translations::kWidens);
}

}  // namespace fuseline::onnx
