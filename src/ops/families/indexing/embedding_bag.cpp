// Embeddings that are reduced by bags, or kept within a norm.

#include <cmath>

#include "ops/compose.h"
#include "ops/families/gradients/gradients.h"
#include "ops/families/indexing/selection.h"
#include "ops/families/layers/standardization.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;
using OptionalSym = std::optional<Sym>;

// ATen's numbers for the modes.
constexpr int64_t kSum = 0;
constexpr int64_t kMean = 1;
constexpr int64_t kMax = 2;

/// Where bags start among `count` entries.
Sym checked_offsets(const Sym& given, const IntExpr& count) {
  const Sym offsets = as_index(given);
  const Sym earlier = padded(offsets, 0, 1, 0, offsets.like(0)).narrow(0, 0, offsets.size(0));
  const Sym is_bad = (offsets < earlier) | (offsets > offsets.tracer().size(count)) |
                     (equal(positions(offsets, 0), 0) & differ(offsets, 0));
  return checked(offsets, is_bad, "the offsets must rise from 0 to at most the number of indices");
}

/// The bag of each of `count` entries, which is the number of later bags that start at or before
/// it.
Sym bags_of(const Sym& offsets, const IntExpr& count) {
  const Sym starts = offsets.like(0).copy(DType::kInt64, Layout::row_major({count + 1}));
  slices(starts, 0, offsets).write(starts.like(1), kAdd);
  return aten("cumsum", starts.narrow(0, 0, count), 0) - 1;
}

/// For each of `count` bags and each column, the entry that first has the maximum. Eager keeps a
/// NaN only if it starts the bag. What belongs to no bag goes to one more, which is dropped.
Sym first_greatest(const Sym& rows, const Sym& bags, const Sym& is_padding, const IntExpr& count) {
  const Sym bag = where(is_padding | (bags < 0), bags.tracer().size(count), bags);
  const auto by_bag = [&](ScalarOp op, const Sym& values) {
    Shape sizes = values.sizes();
    sizes[0] = count + 1;
    const Sym results =
        values.like(identity_of(op, values.dtype())).copy(values.dtype(), Layout::row_major(sizes));
    slices(results, 0, bag).write(values, op);
    return results;
  };
  const Sym entry = positions(bag, 0);
  const Sym is_first = equal(entry, pick(by_bag(kMinimum, entry), 0, bag)).unsqueeze(1);
  const Sym keys = where(isnan(rows), where(is_first, rows.like(INFINITY), -INFINITY), rows);
  const Sym is_greatest = equal(keys, pick(by_bag(kMaximum, keys), 0, bag));
  return by_bag(kMinimum, where(is_greatest, entry.unsqueeze(1), Scalar(INT64_MAX)))
      .narrow(0, 0, count);
}

/// The result, and for the gradient the bag of each entry, the bags' sizes, and the maxima's rows.
template <bool has_gradient>
Arg embedding_bag(const Sym& weight, const Sym& given, const Sym& offsets,
                  const Arg& /*by_frequency*/, int64_t mode, const Arg& /*sparse*/,
                  const OptionalSym& factors, bool has_last_offset, int64_t padding) {
  require(weight.rank() == 2 && offsets.rank() == 1 && (given.rank() == 1 || given.rank() == 2),
          "it needs a matrix of weights, and vectors of indices and offsets");
  require(mode >= kSum && mode <= kMax, "the mode must be 0, 1 or 2");
  require(!has_last_offset || !decide_equal(offsets.size(0), 0), "there is no last offset");
  const Sym indices = as_index(flattened(given));
  const IntExpr count = offsets.size(0) - int64_t{has_last_offset};
  const Sym starts = checked_offsets(offsets, indices.size(0));
  const Sym bounds =
      has_last_offset ? starts : padded(starts, 0, 0, 1, starts.tracer().size(indices.size(0)));
  const Sym bag = bags_of(starts, indices.size(0));
  const Sym is_padding = equal(indices, Scalar(padding));

  Sym rows = widened_float(pick(weight, 0, indices));
  if (factors) {
    require(mode == kSum && factors->dtype() == weight.dtype() &&
                decide_equal(factors->sizes(), indices.sizes()),
            "weights by sample need the mode 'sum', the weight's dtype and the indices' size");
    rows = rows * factors->widened().unsqueeze(1);
  }

  const Sym zero = bag.like(0);
  const Sym sizes = mode == kSum ? zero.expand({has_gradient ? count : offsets.size(0)})
                                 : segment_sums((!is_padding).to(DType::kInt64), bounds);
  Sym result = zero.expand({count, weight.size(1)});
  Sym winners = mode == kMax ? result : sizes;
  if (mode != kMax) {
    result = segment_sums(padding < 0 ? rows : where(is_padding.unsqueeze(1), 0, rows), bounds);
    if (mode == kMean) result = result / larger(sizes, 1).to(rows.dtype()).unsqueeze(1);
  } else if (!rows.layout().is_empty()) {
    const Sym is_filled = sizes.unsqueeze(1) > 0;
    const Sym entries = first_greatest(rows, bag, is_padding, count);
    winners = where(is_filled, pick(indices, 0, where(is_filled, entries, 0)), 0);
    result = where(is_filled, aten("gather", weight, 0, winners), 0);
  }

  // Eager's fastest kernel does not need the entries' bags, and gives none.
  const bool skips_bags = mode == kSum && padding < 0 && weight.dtype() != DType::kFloat64 &&
                          weight.layout().strides[1] == 1 &&
                          (!factors || factors->layout().strides[0] == 1);
  const Sym owners = skips_bags ? zero.expand({0}) : smaller(bag, bag.tracer().size(count - 1));
  const auto fresh = [](const Sym& x, DType dtype) {
    return x.copy(dtype, Layout::row_major(x.sizes()));
  };
  const DType index_dtype = promote_types(given.dtype(), offsets.dtype());
  return Arg::tuple({fresh(result, weight.dtype()), fresh(owners, index_dtype),
                     fresh(sizes, index_dtype), fresh(winners, index_dtype)});
}

Arg with_padding(const Sym& weight, const Sym& indices, const Sym& offsets, const Arg& by_frequency,
                 int64_t mode, const Arg& sparse, const OptionalSym& factors, bool has_last_offset,
                 std::optional<int64_t> padding) {
  if (padding) {
    const int64_t rows = pin(weight.size(0));
    require(*padding >= -rows && *padding < rows,
            "the padding's index must be one of the weight's");
    if (*padding < 0) *padding += rows;
  }
  return embedding_bag<false>(weight, indices, offsets, by_frequency, mode, sparse, factors,
                              has_last_offset, padding.value_or(-1));
}

/// For each entry, the row of `of_bags` for its bag, or zeros if it is padding or in no bag.
Sym by_entry(const Sym& of_bags, const Sym& indices, const Sym& offsets, int64_t padding) {
  if (of_bags.layout().is_empty())
    return of_bags.like(0).expand({indices.size(0), of_bags.size(1)});
  const Sym bag = bags_of(checked_offsets(offsets, indices.size(0)), indices.size(0));
  const Sym counts = differ(indices, Scalar(padding)) & (bag < bag.tracer().size(of_bags.size(0)));
  return where(counts.unsqueeze(1), pick(of_bags, 0, where(counts, bag, 0)), 0);
}

Sym gradient_of_weight(const Sym& grad, const Sym& given, const Sym& offsets, const Arg& /*bags*/,
                       const Sym& sizes, const Sym& winners, const IntExpr& entries,
                       bool by_frequency, int64_t mode, bool sparse, const OptionalSym& factors,
                       int64_t padding) {
  require<Unsupported>(!sparse && !by_frequency, "sparse or scaled gradients are not supported");
  require(grad.rank() == 2, "the gradient must have two dimensions");
  Sym shares = widened_float(grad);
  if (mode != kSum) {
    const Sym size = sizes.narrow(0, 0, grad.size(0)).unsqueeze(1);
    if (mode == kMax)
      return scattered(where(size > 0, shares, 0), 0, as_index(winners), entries).to(grad.dtype());
    shares = shares / larger(size, 1).to(shares.dtype());
  }
  const Sym indices = as_index(flattened(given));
  Sym rows = by_entry(shares, indices, offsets, padding);
  if (factors) rows = rows * flattened(*factors).widened().unsqueeze(1);
  return scattered(rows, 0, indices.unsqueeze(1), entries).to(grad.dtype());
}

Sym gradient_of_factors(const Sym& grad, const Sym& weight, const Sym& given, const Sym& offsets,
                        const Arg& /*bags*/, int64_t mode, int64_t padding) {
  require(mode == kSum && grad.rank() == 2, "it needs the mode 'sum', and a matrix of gradients");
  const Sym indices = as_index(flattened(given));
  const Sym rows = by_entry(widened_float(grad), indices, offsets, padding);
  return summed(rows * pick(weight, 0, indices).widened(), {1}).to(grad.dtype());
}

/// Scales down those of the indexed rows whose norm is above `limit`.
Arg renormalize(const Arg& self, const Sym& indices, double limit, const Arg& order) {
  const Sym& weight = self.tensor();
  require(weight.rank() == 2, "the weight must have two dimensions");
  const Selection selection = slices(weight, 0, flattened(indices), true);
  const Sym rows = selection.read();
  if (indices.layout().is_empty()) return self;
  const Sym norm = aten("linalg_vector_norm", rows, order, Dims{1}, true).to(DType::kFloat64);
  constexpr double kMargin = 1e-7;
  const Sym factor = where(norm > limit, limit / (norm + kMargin), 1);
  selection.write((rows.widened() * factor.to(computation_dtype(rows.dtype()))).to(rows.dtype()));
  return self;
}

}  // namespace

void add_embedding_bag(Table& table) {
  const auto schema = [](std::string_view name, std::string_view options) {
    return fmt::format(
        "aten::{}(Tensor weight, Tensor indices, Tensor offsets, {}) -> (Tensor, Tensor, Tensor, "
        "Tensor)",
        name, options);
  };
  const std::string options =
      "bool scale_grad_by_freq=False, int mode=0, bool sparse=False, "
      "Tensor? per_sample_weights=None, bool include_last_offset=False";
  table.add(schema("_embedding_bag", options + ", int padding_idx=-1"), embedding_bag<true>);
  table.add(schema("_embedding_bag_forward_only", options + ", int padding_idx=-1"),
            embedding_bag<false>);
  table.add(
      schema("embedding_bag", options),
      [](const Sym& weight, const Sym& indices, const Sym& offsets, const Arg& by_frequency,
         int64_t mode, const Arg& sparse, const OptionalSym& factors, bool has_last_offset) {
        return with_padding(weight, indices, offsets, by_frequency, mode, sparse, factors,
                            has_last_offset, {});
      },
      kTakesEmpty);
  table.add(schema("embedding_bag.padding_idx",
                   "bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, "
                   "bool include_last_offset, int? padding_idx"),
            with_padding, kTakesEmpty);

  table.add(
      "aten::_embedding_bag_backward(Tensor grad, Tensor indices, Tensor offsets, "
      "Tensor offset2bag, Tensor bag_size, Tensor maximum_indices, SymInt num_weights, "
      "bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, "
      "int padding_idx=-1) -> Tensor",
      gradient_of_weight);
  table.add(
      "aten::_embedding_bag_per_sample_weights_backward(Tensor grad, Tensor weight, "
      "Tensor indices, Tensor offsets, Tensor offset2bag, int mode, int padding_idx=-1) -> Tensor",
      gradient_of_factors);

  table.add(
      "aten::embedding_renorm_(Tensor(a!) self, Tensor indices, float max_norm, float norm_type) "
      "-> Tensor(a!) "
      "aten::_no_grad_embedding_renorm_(Tensor weight, Tensor input, float max_norm, "
      "float norm_type) -> Tensor",
      renormalize);
  table.add_on_a_copy("aten::embedding_renorm_", false);
  table.mark_writes("aten::_no_grad_embedding_renorm_", {"weight"});
}

}  // namespace fuseline::ops
