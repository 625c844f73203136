#pragma once

#include "ops/table.h"

namespace fuseline::ops {

/// Keys or values, with each head repeated for the query heads that share it.
Sym for_each_query_head(const Sym& x, const Sym& query);

/// The factor on the scores, in the dtype of the computation.
Sym attention_scale(const Sym& query, const std::optional<Sym>& given);

/// What the softmax is taken of, in the dtype of the computation. A hidden key has -inf.
Sym attention_scores(const Sym& query, const Sym& key, const std::optional<Sym>& mask, bool causal,
                     const std::optional<Sym>& scale);

}  // namespace fuseline::ops
