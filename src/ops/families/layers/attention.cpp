// Scaled dot-product attention, written as two matmuls and a softmax. Fusion makes one kernel of
// them, as it does where a model spells them out.

#include "ops/families/layers/attention.h"

#include <cmath>

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

Sym masked(const Sym& scores, const Sym& mask, DType dtype) {
  mask.expand(scores.sizes());  // Refuses a mask that is larger than the scores.
  if (mask.dtype() == DType::kBool) return scores + where(mask, scores.like(0), -INFINITY);
  require(mask.dtype() == dtype || mask.dtype() == DType::kFloat32,
          "the mask must be bool, float32 or of the query's dtype");
  return scores + mask.to(scores.dtype());
}

/// Eager's fused kernel lays the result out like the query; its general path, row-major.
bool eager_fuses(const Sym& query, const Sym& key, const Sym& value, const std::optional<Sym>& mask,
                 bool grouped) {
  const auto suits = [&](const Sym& x) {
    return x.rank() == 4 && decide_equal(x.layout().strides[3], 1) &&
           decide_equal(x.size(0), query.size(0)) &&
           (grouped || decide_equal(x.size(1), query.size(1))) &&
           decide_equal(x.size(3), query.size(3));
  };
  return suits(query) && suits(key) && suits(value) &&
         (!mask || mask->rank() == 2 || mask->rank() == 4);
}

/// Only eager's fused kernel takes a mask together with `is_causal`.
void require_one_mask(const std::optional<Sym>& mask, bool causal) {
  require(!mask || !causal, "it takes either a mask or is_causal for these tensors");
}

/// The result and the weights, in the dtype of the computation. Dropout keeps those of `kept`, if
/// that is given.
std::pair<Sym, Sym> attend(const Sym& query, Sym key, Sym value, const std::optional<Sym>& mask,
                           double dropout, bool causal, const std::optional<Sym>& kept,
                           const std::optional<Sym>& scale, bool grouped) {
  const DType dtype = query.dtype();
  require(is_floating(dtype) && key.dtype() == dtype && value.dtype() == dtype,
          "the query, key and value must have one floating-point dtype");
  require(std::min({query.rank(), key.rank(), value.rank()}) >= 2,
          "the query, key and value need at least two dimensions");
  if (grouped) {
    key = for_each_query_head(key, query);
    value = for_each_query_head(value, query);
  }

  const Sym scores = attention_scores(query, key, mask, causal, scale);
  Sym weights = softmax(scores, scores.rank() - 1, true).contiguous();
  if (dropout > 0) {
    weights =
        kept ? where(kept->to(DType::kBool), weights, 0) : aten("dropout", weights, dropout, true);
    if (kept) value = value.widened() * (1 / (1 - dropout));
  }
  return {mixed_matmul(weights, value), weights};
}

Sym attention(const Sym& query, const Sym& key, const Sym& value, const std::optional<Sym>& mask,
              double dropout, bool causal, const std::optional<Sym>& scale, bool grouped) {
  const Sym result = attend(query, key, value, mask, dropout, causal, {}, scale, grouped).first;
  if (dropout > 0 || !eager_fuses(query, key, value, mask, grouped)) {
    if (!result.layout().is_empty()) require_one_mask(mask, causal);
    return result.to(query.dtype());
  }
  require(dropout == 0, "the probability of dropout must be between 0 and 1");
  return result.copy(query.dtype(), preserved_layout(query.layout()));
}

Arg with_weights(const Sym& query, const Sym& key, const Sym& value, const std::optional<Sym>& mask,
                 double dropout, bool causal, const std::optional<Sym>& kept,
                 const std::optional<Sym>& scale, bool grouped) {
  require_one_mask(mask, causal);
  // This form adds a mask of any dtype.
  const std::optional<Sym> addend =
      mask && mask->dtype() == DType::kBool ? mask->to(query.dtype()) : mask;
  const auto [result, weights] =
      attend(query, key, value, addend, dropout, causal, kept, scale, grouped);
  return Arg::tuple({result.to(query.dtype()), weights.to(query.dtype())});
}

}  // namespace

Sym for_each_query_head(const Sym& x, const Sym& query) {
  require(x.rank() >= 3 && query.rank() >= 3, "grouped heads need a dimension of heads");
  const int64_t heads = pin(x.size(-3));
  const int64_t query_heads = pin(query.size(-3));
  if (heads == query_heads) return x;
  require(heads > 0 && query_heads % heads == 0, "{} heads do not divide {}", heads, query_heads);
  return repeat_interleave(x, query_heads / heads, -3);
}

Sym attention_scale(const Sym& query, const std::optional<Sym>& given) {
  const DType dtype = computation_dtype(query.dtype());
  return (given ? *given : query.tracer().literal(1 / std::sqrt(pin(query.size(-1))))).to(dtype);
}

Sym attention_scores(const Sym& query, const Sym& key, const std::optional<Sym>& mask, bool causal,
                     const std::optional<Sym>& scale) {
  Sym scores = matmul(query, key.transpose(-2, -1)) * attention_scale(query, scale);
  if (causal) scores = where(positions(scores, -1) <= positions(scores, -2), scores, -INFINITY);
  return mask ? masked(scores, *mask, query.dtype()) : scores;
}

void add_attention(Table& table) {
  table.add(
      "aten::scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
      "Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, *, float? scale=None, "
      "bool enable_gqa=False) -> Tensor",
      attention);
  table.add(
      "aten::_scaled_dot_product_attention_math(Tensor query, Tensor key, Tensor value, "
      "Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, "
      "Tensor? dropout_mask=None, *, float? scale=None, bool enable_gqa=False) -> (Tensor, Tensor)",
      with_weights);
  table.mark_draws("aten::scaled_dot_product_attention", "dropout_p");
  table.mark_draws("aten::_scaled_dot_product_attention_math", "dropout_p");
}

}  // namespace fuseline::ops
