#include "ops/stored_forms.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ops/complex_math.h"
#include "ops/notation.h"

namespace fuseline::ops {
namespace {

using Tensors = std::vector<Sym>;

/// Memory that holds the elements of `x` as they are.
Sym stored_values(const Sym& x) {
  return (x.is_conjugate() ? x.copy(x.dtype(), preserved_layout(x.layout())) : x).stored();
}

Sym stored_literal(Tracer& tracer, const Scalar& value) {
  const auto stored = [&](const Scalar& part) {
    return tracer.literal(part.to(stored_dtype(value.dtype())));
  };
  const Sym result = is_complex(value.dtype()) ? make_complex(stored(value), stored(value.imag()))
                                               : stored(value).seen_as(value.dtype());
  if (is_complex(value.dtype())) result.storage().literal = value;
  return result;
}

Sym stored_cast(const Sym& x, DType dtype, const Layout& layout) {
  if (x.dtype() == dtype && is_wide_unsigned(dtype))
    return x.stored().copy(stored_dtype(dtype), layout).seen_as(dtype);
  if (is_wide_unsigned(x.dtype())) {
    const DType wider = x.dtype() == DType::kUInt16 ? DType::kInt32 : DType::kInt64;
    return (x.stored().to(wider) & Scalar::highest(x.dtype())).copy(dtype, layout);
  }
  if (is_complex(dtype)) {
    const DType part = real_dtype(dtype);
    const Sym imag = imag_part(x).to(part);
    return make_complex(real_part(x).to(part), imag, layout);
  }
  if (is_complex(x.dtype()))
    return (dtype == DType::kBool ? differ(x, 0) : real_part(x)).copy(dtype, layout);
  const Sym whole = x.to(dtype == DType::kUInt16 ? DType::kInt32 : DType::kInt64);
  return whole.copy(stored_dtype(dtype), layout).seen_as(dtype);
}

Sym unsigned_map(ScalarOp op, const Tensors& operands, DType dtype, const Layout& layout) {
  using enum ScalarOp;
  const bool ignores_signs =
      contains(std::array{kWhere, kEqual, kNotEqual, kAnd, kOr, kXor, kMul}, op);
  require<Unsupported>(ignores_signs, "Fuseline lacks {} for {}", info(op).name,
                       name_of(operands.back().dtype()));
  const Tensors stored = mapped(operands, [](const Sym& x) { return x.stored(); });
  const Sym result = apply(op, stored);
  return result.copy(result.dtype(), layout).seen_as(dtype);
}

Sym complex_map(ScalarOp op, const Tensors& operands, DType dtype, const Layout& layout) {
  const Parts b = Parts::of(operands.back());
  if (op == ScalarOp::kAbs) return hypot(b.real, b.imag).copy(dtype, layout);
  if (op == ScalarOp::kWhere) {
    const Parts a = Parts::of(operands[1]);
    return make_complex(where(operands[0], a.real, b.real), where(operands[0], a.imag, b.imag),
                        layout);
  }
  if (op == ScalarOp::kEqual || op == ScalarOp::kNotEqual) {
    const Parts a = Parts::of(operands[0]);
    const Sym is_equal = equal(a.real, b.real) & equal(a.imag, b.imag);
    return (op == ScalarOp::kEqual ? is_equal : !is_equal).copy(dtype, layout);
  }
  const Parts result = apply_to_parts(op, mapped(operands, Parts::of));
  return make_complex(result.real, result.imag, layout);
}

/// A matmul or a convolution, as up to four real ones.
Sym complex_product(const Primitive& primitive, const Sym& left, const Sym& right,
                    const Layout& layout) {
  // The innermost loop of a GEMM wants its operands without gaps.
  const auto planes = [](const Sym& x) {
    const Parts parts = Parts::of(x);
    return Parts{parts.real.contiguous(), parts.imag.contiguous()};
  };
  const Parts a = planes(left);
  const Parts b = planes(right);
  const auto product = [&](const Sym& x, const Sym& y) {
    return x.tracer().emit(primitive, {x, y}, x.dtype(), layout);
  };
  const Sym real = product(a.real, b.real) - product(a.imag, b.imag);
  return make_complex(real, product(a.real, b.imag) + product(a.imag, b.real), layout);
}

/// The operands of a gather or a write. The parts of a complex number become the last of the
/// dimensions that the indices do not select along.
Tensors indexed_operands(const Sym& window, const Tensors& indices) {
  Tensors operands{window.stored()};
  append(operands, indices);
  if (!is_complex(window.dtype()) || indices.empty()) return operands;
  Dims order(window.rank() + 1);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.end() - std::ssize(indices) - 1, order.end() - 1, order.end());
  operands[0] = operands[0].permute(order);
  for (Sym& index : std::span(operands).subspan(1))
    index = index.unsqueeze(-1).expand(stored_layout(window.dtype(), index.layout()).sizes);
  return operands;
}

}  // namespace

Sym emit_on_stored_forms(Tracer& tracer, const Primitive& primitive, const Tensors& operands,
                         DType dtype, const Layout& layout) {
  const auto emit = [&](const Tensors& stored) {
    return tracer.emit(primitive, stored, stored_dtype(dtype), stored_layout(dtype, layout))
        .seen_as(dtype);
  };
  const bool is_linear =
      primitive.op == ScalarOp::kCast || (primitive.op == ScalarOp::kAdd && is_complex(dtype));
  using enum Primitive::Kind;
  switch (primitive.kind) {
    case kLiteral: return stored_literal(tracer, primitive.literal);
    case kMap:
      if (primitive.op == ScalarOp::kCast) return stored_cast(operands[0], dtype, layout);
      return (is_complex(operands.back().dtype()) ? complex_map : unsigned_map)(
          primitive.op, operands, dtype, layout);
    case kCat:
    case kReduce:
    case kScan:
      if (is_linear) return emit(mapped(operands, stored_values));
      break;
    case kGather: {
      const Sym result =
          emit(indexed_operands(operands[0], {operands.begin() + 1, operands.end()}));
      return operands[0].is_conjugate() ? result.conjugate().copy(dtype, layout) : result;
    }
    case kWrite: {
      if (!is_linear) break;
      Tensors stored = indexed_operands(operands[0], {operands.begin() + 2, operands.end()});
      stored.insert(
          stored.begin() + 1,
          stored_values(operands[0].is_conjugate() ? operands[1].conjugate() : operands[1]));
      return tracer.emit(primitive, stored, stored_dtype(dtype), {});
    }
    case kMatmul:
    case kConvolution:
      if (is_complex(dtype) && operands[0].dtype() == dtype && operands[1].dtype() == dtype)
        return complex_product(primitive, operands[0], operands[1], layout);
      break;
    default: break;
  }
  fail<Unsupported>("Fuseline lacks {} for {}", primitive.node_kind(),
                    name_of(operands.empty() ? dtype : operands[0].dtype()));
}

}  // namespace fuseline::ops
