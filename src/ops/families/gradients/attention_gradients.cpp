// The pair of operators as which autograd records attention on the CPU. Between the two it keeps
// only the logarithm of each row's sum, from which the weights are computed again.

#include <cmath>

#include "ops/families/gradients/gradients.h"
#include "ops/families/layers/attention.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;
using OptionalSym = std::optional<Sym>;

void check_heads(const Sym& query, const Sym& key, const Sym& value, double dropout) {
  require(dropout == 0, "it has no dropout");
  for (const Sym& x : {query, key, value}) {
    require(x.rank() == 4 && is_floating(x.dtype()) && x.dtype() == query.dtype(),
            "the query, key and value must have four dimensions and one floating-point dtype");
  }
}

/// Eager lays out each of these with the tokens outside the heads.
Sym tokens_outside(const Sym& x, DType dtype) {
  Dims order = dims_between(0, x.rank());
  std::swap(order[1], order[2]);
  return x.copy(dtype, Layout::dense(x.sizes(), order));
}

Arg attention_forward(const Sym& query, const Sym& key, const Sym& value, double dropout,
                      bool causal, const OptionalSym& mask, const OptionalSym& scale) {
  check_heads(query, key, value, dropout);
  const Sym scores = attention_scores(query, for_each_query_head(key, query), mask, causal, scale);
  const Sym result =
      matmul(softmax(scores, 3, true).contiguous(), for_each_query_head(value, query).widened());

  // These are the softmax's own steps, so they are computed once. A hidden row gives 0.
  const Sym largest = reduce(kLarger, scores, {3});
  const Sym shift = where(equal(largest, -INFINITY), 0, largest);
  const Sym total = reduce(kAdd, exp(scores - shift), {3});
  const Sym logarithm = where(equal(total, 0), 0, shift + log(total));
  return Arg::tuple({result.copy(query.dtype(), preserved_layout(query.layout())),
                     tokens_outside(logarithm.drop({3}), scores.dtype())});
}

/// The gradient of `x`, from that of its copy for each query head.
Sym of_shared_heads(const Sym& grad, const Sym& x) {
  const int64_t sharing = pin(grad.size(1)) / pin(x.size(1));
  const Shape sizes{grad.size(0), x.size(1), sharing, grad.size(2), grad.size(3)};
  return tokens_outside(sharing == 1 ? grad : summed(grad.reshape(sizes), {2}), x.dtype());
}

Arg attention_backward(const Sym& grad, const Sym& query, const Sym& key, const Sym& value,
                       const Sym& result, const Sym& logarithm, double dropout, bool causal,
                       const OptionalSym& mask, const OptionalSym& scale) {
  check_heads(query, key, value, dropout);
  const Sym wide = incoming(grad, query.sizes());
  const Sym keys = for_each_query_head(key, query);
  const Sym values = for_each_query_head(value, query).widened();

  const Sym weights =
      exp(attention_scores(query, keys, mask, causal, scale) - logarithm.unsqueeze(-1));
  const Sym mean = reduce(kAdd, wide * result.widened(), {3});
  const Sym of_scores =
      weights * (matmul(wide, values.transpose(2, 3)) - mean) * attention_scale(query, scale);
  return Arg::tuple({tokens_outside(matmul(of_scores, keys.widened()), query.dtype()),
                     of_shared_heads(matmul(of_scores.transpose(2, 3), query.widened()), key),
                     of_shared_heads(matmul(weights.transpose(2, 3), wide), value)});
}

}  // namespace

void add_attention_gradients(Table& table) {
  table.add(
      "aten::_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, "
      "float dropout_p=0., bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) -> "
      "(Tensor output, Tensor logsumexp)",
      attention_forward);
  table.add(
      "aten::_scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, Tensor query, "
      "Tensor key, Tensor value, Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, *, "
      "Tensor? attn_mask=None, float? scale=None) -> "
      "(Tensor grad_query, Tensor grad_key, Tensor grad_value)",
      attention_backward);
}

}  // namespace fuseline::ops
