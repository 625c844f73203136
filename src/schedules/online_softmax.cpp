#include "schedules/online_softmax.h"

#include <cmath>

namespace fuseline::backend {
namespace {

using enum ScalarOp;

}  // namespace

OnlineSoftmax::OnlineSoftmax(Emitter& emitter, int lanes, int sum_lanes)
    : emitter_(emitter),
      builder_(emitter.builder),
      dtype_(emitter.nest.exprs[emitter.nest.attention.value().scores].dtype),
      zero_rows_(emitter.nest.attention.value().zero_rows),
      columns_(emitter.nest.axes.back().extent()),
      lanes_(lanes),
      sum_lanes_(sum_lanes) {}

/// Replaces each vector among the first `length` elements of a row.
void OnlineSoftmax::update(const Strip& strip, const IntExpr& row, const IntExpr& length, int lanes,
                           const Change& change) {
  const Lanes all = Lanes::of(lanes, lanes);
  builder_.loop(ceil_div(length, lanes), [&](const IntExpr& index) {
    const IntExpr column = index * lanes + all.variable;
    const IntExpr offset = row * strip.stride + column;
    builder_.store(strip, offset, change(builder_.load(strip, offset, all), column, all), all);
  });
}

void OnlineSoftmax::scale(const Strip& strip, const IntExpr& row, const IntExpr& length, int lanes,
                          const Register& factor) {
  update(strip, row, length, lanes, [&](const Register& value, const IntExpr&, const Lanes&) {
    return builder_.apply(kMul, {value, factor});
  });
}

void OnlineSoftmax::clear(const State& state, const IntExpr& rows) {
  const auto zero = [&](const Register&, const IntExpr&, const Lanes&) { return number(0); };
  builder_.loop(rows, [&](const IntExpr& row) {
    builder_.store(state.largest, row * state.largest.stride, number(-INFINITY));
    update(state.totals, row, lanes_, lanes_, zero);
    update(state.sums, row, state.sums.stride, sum_lanes_, zero);
  });
}

Register OnlineSoftmax::exp_below(const Register& score, const Register& shift) {
  return builder_.apply(emitter_.exact ? kExp : kDecay, {builder_.apply(kSub, {score, shift})});
}

/// Where an undefined row is to give zeros, only its total keeps the NaN. Its sums then stay finite
/// unless a value is not, just as the products of those zeros and the values would.
Register OnlineSoftmax::for_sums(const Register& weight) {
  if (zero_rows_ != ZeroRows::kAllUndefined) return weight;
  return builder_.apply(kWhere,
                        {builder_.apply(kLessEqual, {weight, number(2)}), weight, number(0)});
}

/// A row that has seen only -inf has exponentials of 0, and not NaN.
Register OnlineSoftmax::shift_for(const Register& largest) {
  return builder_.apply(kWhere,
                        {builder_.apply(kEqual, {largest, number(-INFINITY)}), number(0), largest});
}

void OnlineSoftmax::raise_largest(const State& state, const IntExpr& row, Register largest,
                                  bool continues) {
  const IntExpr place = row * state.largest.stride;
  if (!continues) return builder_.store(state.largest, place, largest);
  const Register before = builder_.load(state.largest, place);
  largest = builder_.apply(kLarger, {largest, before});
  builder_.store(state.largest, place, largest);
  const Register factor = exp_below(before, shift_for(largest));
  scale(state.sums, row, columns_, sum_lanes_, for_sums(factor));
  scale(state.totals, row, lanes_, lanes_, factor);
}

void OnlineSoftmax::exponentiate(const State& state, const IntExpr& row, const Strip& scores,
                                 const IntExpr& count, bool continues) {
  const Register shift = shift_for(builder_.load(state.largest, row * state.largest.stride));
  const Register total = builder_.variable(Scalar(0).to(dtype_), lanes_);
  const Lanes all = Lanes::of(lanes_, lanes_);
  const IntExpr place = row * state.totals.stride + all.variable;
  if (continues) builder_.set(total, builder_.load(state.totals, place, all));
  const auto weigh = [&](const Register& score, const IntExpr&, const Lanes&) {
    const Register weight = exp_below(score, shift);
    builder_.set(total,
                 builder_.apply(kAdd, {builder_.fold(kAdd, weight, lanes_), builder_.get(total)}));
    return for_sums(weight);
  };

  // One exponential is a long chain, so several vectors go side by side.
  const int wide = lanes_ * emitter_.target.vector_registers / 8;
  const IntExpr padded = ceil_div(count, lanes_) * lanes_;
  const IntExpr most = floor_div(padded, wide) * wide;
  update(scores, row, most, wide, weigh);
  update({scores.memory, scores.start + most, scores.stride}, row, padded - most, lanes_, weigh);
  builder_.store(state.totals, place, builder_.get(total), all);
}

void OnlineSoftmax::merge(const State& state, const State& other, const IntExpr& row) {
  const Register largest = builder_.load(other.largest, row * other.largest.stride);
  raise_largest(state, row, largest, true);
  const Register factor =
      exp_below(largest, shift_for(builder_.load(state.largest, row * state.largest.stride)));
  const auto add = [&](const Strip& to, const Strip& from, const IntExpr& length, int count,
                       const Register& weight) {
    update(to, row, length, count,
           [&](const Register& sum, const IntExpr& column, const Lanes& lanes) {
             const Register term = builder_.load(from, row * from.stride + column, lanes);
             return builder_.apply(kFma, {term, weight, sum});
           });
  };
  add(state.totals, other.totals, lanes_, lanes_, factor);
  add(state.sums, other.sums, columns_, sum_lanes_, for_sums(factor));
}

void OnlineSoftmax::normalize(const State& state, const IntExpr& row) {
  const Lanes all = Lanes::of(lanes_, lanes_);
  const Register totals =
      builder_.load(state.totals, row * state.totals.stride + all.variable, all);
  const Register total = builder_.fold(kAdd, totals, 1);
  Register factor = builder_.apply(kDiv, {number(1), total});
  if (zero_rows_ == ZeroRows::kOnlyNegativeInfinity)
    factor =
        builder_.apply(kWhere, {builder_.apply(kEqual, {total, number(0)}), number(0), factor});
  if (zero_rows_ == ZeroRows::kAllUndefined)
    factor = builder_.apply(kWhere, {builder_.apply(kLess, {number(0), total}), factor, number(0)});
  scale(state.sums, row, columns_, sum_lanes_, factor);
}

}  // namespace fuseline::backend
