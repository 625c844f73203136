#pragma once

// Winograd's method gets `outputs` neighbouring results of 3 taps from `outputs + 2` products. It
// takes the taps and the results for polynomials, and multiplies at the points 0, some pairs ±p,
// and infinity. In two dimensions, each transform runs down the columns and then along the rows.

#include <cstdint>
#include <optional>
#include <vector>

namespace fuseline::backend {

class Winograd {
 public:
  /// The method for 2 or for 4 outputs.
  static const Winograd& with_outputs(int outputs);

  int outputs() const { return 2 * static_cast<int>(pairs_.size()); }
  int side() const { return outputs() + 2; }
  int points() const { return side() * side(); }

  /// From 9 runs of `count` elements, `from_stride` apart, to `points()` runs.
  void transform_taps(const float* from, int64_t from_stride, int64_t count, float* to,
                      int64_t to_stride) const;

  /// The positive point of each pair.
  const std::vector<double>& pairs() const { return pairs_; }

  /// The coefficients of the product of `y - p²` over all pairs but `skipped`, lowest first.
  std::vector<double> vanishing(std::optional<size_t> skipped = std::nullopt) const;

 private:
  explicit Winograd(std::vector<double> pairs) : pairs_(std::move(pairs)) {}

  std::vector<double> pairs_;
};

}  // namespace fuseline::backend
