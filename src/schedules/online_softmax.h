#pragma once

#include "schedules/emitter.h"

namespace fuseline::backend {

/// The softmax of attention, taken over one block of keys at a time. Exponentials are relative to
/// the greatest score so far. When that grows, all that has been summed is scaled down.
class OnlineSoftmax {
 public:
  /// Each strip has a row for each query of a block, with room for whole vectors.
  struct State {
    Strip sums;     ///< The values, weighted by the exponentials.
    Strip largest;  ///< The greatest score.
    Strip totals;   ///< A vector whose lanes add up to the sum of the exponentials.
  };

  /// Scores and totals are taken in vectors of `lanes`, and the sums in vectors of `sum_lanes`.
  OnlineSoftmax(Emitter& emitter, int lanes, int sum_lanes);

  /// Sets the first `rows` rows to what they are before any key.
  void clear(const State& state, const IntExpr& rows);

  /// Takes note of the greatest of a row's new scores. Unless the state `continues` from earlier
  /// keys, it starts with these.
  void raise_largest(const State& state, const IntExpr& row, Register largest, bool continues);

  /// After that, replaces the row's `count` scores by their exponentials.
  void exponentiate(const State& state, const IntExpr& row, const Strip& scores,
                    const IntExpr& count, bool continues);

  /// Takes in a row of the state of other keys.
  void merge(const State& state, const State& other, const IntExpr& row);

  /// Divides the sums of a row by its total.
  void normalize(const State& state, const IntExpr& row);

 private:
  /// It is given a vector, and the columns and lanes of that.
  using Change = std::function<Register(const Register&, const IntExpr&, const Lanes&)>;

  void update(const Strip& strip, const IntExpr& row, const IntExpr& length, int lanes,
              const Change& change);
  void scale(const Strip& strip, const IntExpr& row, const IntExpr& length, int lanes,
             const Register& factor);
  Register for_sums(const Register& weight);
  Register shift_for(const Register& largest);
  Register exp_below(const Register& score, const Register& shift);
  Register number(double value) { return builder_.literal(Scalar(value).to(dtype_)); }

  const Emitter& emitter_;
  KernelBuilder& builder_;
  DType dtype_;
  ZeroRows zero_rows_;
  IntExpr columns_;
  int lanes_;
  int sum_lanes_;
};

}  // namespace fuseline::backend
