// The operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in inference.

#include <cmath>

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/layers/standardization.h"

namespace fuseline::ops {
namespace {

using OptionalSym = std::optional<Sym>;
using MaskType = std::optional<int64_t>;

/// `scores` with -inf where `mask` is not 0. A mask of type 0 is `[queries, keys]`, one of type 1
/// `[batch, keys]`, and one of type 2 has the sizes of the scores.
Sym hide(const Sym& scores, const Sym& mask, MaskType type) {
  require(type.value_or(-1) >= 0 && type <= 2, "the mask's type must be 0, 1 or 2");
  Sym hidden = mask.to(DType::kBool);
  if (mask.rank() == 2 && scores.rank() == 4 && type != 2) {
    require(decide_equal(mask.sizes(), {scores.size(type == 0 ? 2 : 0), scores.size(3)}),
            "the mask {} does not suit the scores {}", mask.str(), scores.str());
    if (type == 1) hidden = hidden.unsqueeze(1).unsqueeze(1);
  } else {
    require(decide_equal(mask.sizes(), scores.sizes()), "the mask must have the sizes {}",
            to_string(scores.sizes()));
  }
  return where(hidden, -INFINITY, scores);
}

Sym masked_softmax(const Sym& x, const Sym& mask, std::optional<int64_t> dim, MaskType type) {
  require(mask.dtype() == DType::kBool, "the mask must be bool");
  const Sym scores = hide(widened_float(x), mask, type.value_or(2));
  return softmax(scores, x.wrap(dim.value_or(-1)), false).to(x.dtype()).contiguous();
}

/// The result, and if asked for, the weights of each head or their mean.
Arg multi_head_attention(const Sym& query, const Sym& key, const Sym& value, const IntExpr& width,
                         int64_t heads, const Sym& in_weight, const Sym& in_bias,
                         const Sym& out_weight, const Sym& out_bias, const OptionalSym& mask,
                         bool gives_weights, bool averages, MaskType type) {
  require(query.rank() == 3 && decide_equal(query.size(2), width) &&
              decide_equal(key.sizes(), query.sizes()) &&
              decide_equal(value.sizes(), query.sizes()),
          "the query, key and value must all be [batch, tokens, {}]", width.str());
  require(decide_equal(in_weight.sizes(), {width * 3, width}) &&
              decide_equal(in_bias.sizes(), {width * 3}),
          "the first weight and bias must have {} rows", (width * 3).str());
  require(heads > 0 && pin(width) % heads == 0, "{} heads do not divide {}", heads, width.str());

  const int64_t head_size = pin(width) / heads;
  const auto by_head = [&](const Sym& x, int64_t part) {
    return aten("linear", x, in_weight.narrow(0, width * part, width),
                in_bias.narrow(0, width * part, width))
        .reshape({x.size(0), x.size(1), heads, head_size})
        .transpose(1, 2);
  };
  const Sym queries = by_head(query, 0);
  const Sym keys = by_head(key, 1);
  const Sym values = by_head(value, 2);
  Sym scores = widened_float(matmul(queries, keys.transpose(2, 3))) * (1 / std::sqrt(head_size));
  if (mask) scores = hide(scores, *mask, type);

  const Sym weights = softmax(scores, 3, false).contiguous();
  const Sym mixed = matmul(weights, values.widened()).to(query.dtype());
  const Sym result =
      aten("linear", mixed.transpose(1, 2).reshape(query.sizes()), out_weight, out_bias);
  if (!gives_weights) return Arg::tuple({result, {}});
  return Arg::tuple(
      {result, (averages ? mean_over(weights, {1}).drop({1}) : weights).to(query.dtype())});
}

Sym encoder_layer(const Sym& source, const IntExpr& width, int64_t heads, const Sym& in_weight,
                  const Sym& in_bias, const Sym& out_weight, const Sym& out_bias, bool uses_gelu,
                  bool norms_first, const Arg& eps, const Sym& first_gain, const Sym& first_shift,
                  const Sym& second_gain, const Sym& second_shift, const Sym& up_weight,
                  const Sym& up_bias, const Sym& down_weight, const Sym& down_bias,
                  const OptionalSym& mask, MaskType type) {
  const auto attend = [&](const Sym& x) {
    return multi_head_attention(x, x, x, width, heads, in_weight, in_bias, out_weight, out_bias,
                                mask, false, false, type)
        .items()[0]
        .tensor();
  };
  const auto feed_forward = [&](const Sym& x) -> Sym {
    return Eager{x}
        .then("linear", up_weight, up_bias)
        .then(uses_gelu ? "gelu" : "relu")
        .then("linear", down_weight, down_bias);
  };
  const auto residual = [&](const Sym& x, const auto& block, const Sym& gain, const Sym& shift) {
    const auto norm = [&](const Sym& y) {
      return aten("layer_norm", y, Shape{width}, gain, shift, eps);
    };
    const Sym sum = aten("add", block(norms_first ? norm(x) : x), x);
    return norms_first ? sum : norm(sum);
  };
  return residual(residual(source, attend, first_gain, first_shift), feed_forward, second_gain,
                  second_shift);
}

}  // namespace

void add_transformer(Table& table) {
  table.add(
      "aten::_masked_softmax(Tensor self, Tensor mask, int? dim=None, int? mask_type=None) -> "
      "Tensor",
      masked_softmax);
  table.add(
      "aten::_native_multi_head_attention(Tensor query, Tensor key, Tensor value, int embed_dim, "
      "int num_head, Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, "
      "Tensor? mask=None, bool need_weights=True, bool average_attn_weights=True, "
      "int? mask_type=None) -> (Tensor, Tensor)",
      multi_head_attention);
  table.add(
      "aten::_transformer_encoder_layer_fwd(Tensor src, int embed_dim, int num_heads, "
      "Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, bool use_gelu, "
      "bool norm_first, float eps, Tensor norm_weight_1, Tensor norm_bias_1, Tensor norm_weight_2, "
      "Tensor norm_bias_2, Tensor ffn_weight_1, Tensor ffn_bias_1, Tensor ffn_weight_2, "
      "Tensor ffn_bias_2, Tensor? mask=None, int? mask_type=None) -> Tensor",
      encoder_layer);
}

}  // namespace fuseline::ops
