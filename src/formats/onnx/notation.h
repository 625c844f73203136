#pragma once

// The vocabulary that ONNX's operators are translated in. Arithmetic works on tensors and numbers.

#include "formats/onnx/emitter.h"
#include "fuseline/support/ranges.h"

namespace fuseline::onnx {

template <class... Operands>
Term aten(std::string_view name, const Operands&... operands) {
  return NodeEmitter::current().call(name, Terms{Term(operands)...});
}

/// For an operator that draws numbers, makes or writes a sequence, or raises an error.
template <class... Operands>
Term with_effect(std::string_view name, const Operands&... operands) {
  return NodeEmitter::current().insert(name, Terms{Term(operands)...});
}

Term operator+(const Term& a, const Term& b);
Term operator-(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
Term operator/(const Term& a, const Term& b);

// These are for numbers alone.
inline Term floordiv(const Term& a, const Term& b) { return aten("floordiv", a, b); }
inline Term ceildiv(const Term& a, const Term& b) { return floordiv(a + b - 1, b); }
inline Term least(const Term& a, const Term& b) { return aten("prim::min", a, b); }
inline Term most(const Term& a, const Term& b) { return aten("prim::max", a, b); }
Term product(const Terms& numbers);

/// 1 if the `comparison`, such as `lt`, holds of two numbers, and else 0.
Term holds(std::string_view comparison, const Term& a, const Term& b);

/// One of two results, by a bool. Only the one that is chosen is computed.
Term choose(const Term& condition, const std::function<Term()>& when_true,
            const std::function<Term()>& when_false);

/// Makes a call fail with `message` unless the bool `condition` holds.
void check(const Term& condition, const std::string& message);

Term size(const Term& x, const Term& axis);

/// The sizes of `x` from the dimension `first` on, and before `end`.
Terms sizes_of(const Term& x, int64_t first = 0, int64_t end = kMaxRank);

/// The numbers from `first` on, and before `end`.
Dims count_from(int64_t first, int64_t end);

Terms joined(Terms first, const Terms& second);

/// The elements of a tensor of ints or bools, as ints. Their number must be known.
Terms integers_in(const Term& x);

/// The one element of a tensor.
Term integer_in(const Term& x);
Term number_in(const Term& x);

/// A constant of one element as a number, which kernels need not load. Any other tensor stays.
Term as_literal(const Term& x);

Term cast(const Term& x, DType dtype);
Term full(const Term& sizes, const Term& fill, DType dtype);
Term arange(const Term& first, const Term& end, const Term& step = 1, DType dtype = DType::kInt64);
Term reshape(const Term& x, const Terms& sizes);
Term select(const Term& x, int64_t axis, const Term& index);
Term slice(const Term& x, const Term& axis, const Term& start, const Term& end);

/// The slices of `x` at `indices` along `axis`. Those may count from the end.
Term take(const Term& x, int64_t axis, const Term& indices);

/// `x` with `fill` before and after each of its last dimensions. A negative amount crops.
Term pad(const Term& x, const Terms& before, const Terms& after, const Term& fill);

/// A vector, shaped so that it lies along the `axis` of `x`.
Term along(const Term& vector, const Term& x, int64_t axis);

/// A new sequence.
Term sequence_of(const Terms& tensors);

}  // namespace fuseline::onnx
