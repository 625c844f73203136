// The contracts of the primitives. Graphs of primitives can be parsed from text, so the interpreter
// and the back end rely on these checks rather than on the operators' good conduct.

#include <array>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ops/roots_of_unity.h"
#include "ops/stored_forms.h"
#include "tensor/bounded_sizes.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

using Operands = std::vector<Sym>;

Shape with_size(Shape sizes, int64_t dim, const IntExpr& size) {
  if (dim >= 0 && dim < std::ssize(sizes)) sizes[dim] = size;
  return sizes;
}

bool is_valid_map(ScalarOp op, const Operands& operands, DType dtype, const Shape& sizes) {
  if (std::ssize(operands) != info(op).arity) return false;
  const DType common = operands.back().dtype();
  for (size_t index = 0; index < operands.size(); ++index) {
    const Sym& operand = operands[index];
    if (operand.dtype() != (op == ScalarOp::kWhere && index == 0 ? DType::kBool : common))
      return false;
    if (operand.rank() > 0 && operand.sizes() != sizes) return false;
  }
  if (op == ScalarOp::kBitCast)
    return is_defined(op, common) && is_defined(op, dtype) && size_of(common) == size_of(dtype);
  return is_defined(op, common) &&
         (op == ScalarOp::kCast || dtype == (is_comparison(op) ? DType::kBool : common));
}

bool is_valid_cat(int64_t dim, const Operands& operands, DType dtype, const Shape& sizes) {
  if (dim < 0 || dim >= std::ssize(sizes)) return false;
  IntExpr total;
  for (const Sym& part : operands) {
    if (!decide_equal(with_size(part.sizes(), dim, 0), with_size(sizes, dim, 0))) {
      fail("{} and {} differ outside dimension {}", operands[0].str(), part.str(), dim);
    }
    if (part.dtype() != dtype) return false;
    total += part.sizes()[dim];
  }
  return total == sizes[dim];
}

bool is_valid_gather(const Operands& operands, DType dtype, const Shape& sizes) {
  const Sym& source = operands[0];
  return source.dtype() == dtype && source.sizes().size() == sizes.size() + operands.size() - 1 &&
         std::equal(sizes.begin(), sizes.end(), source.sizes().begin()) &&
         std::all_of(operands.begin() + 1, operands.end(), [&](const Sym& index) {
           return index.dtype() == DType::kInt64 && index.sizes() == sizes;
         });
}

bool is_valid_write(ScalarOp op, Operands operands) {
  const Sym source = operands[1];
  operands.erase(operands.begin() + 1);
  const bool is_separate =
      !source.shares_storage(operands[0]) &&
      std::none_of(operands.begin() + 1, operands.end(),
                   [&](const Sym& index) { return index.shares_storage(operands[0]); });
  using enum ScalarOp;
  return is_separate && is_valid_gather(operands, source.dtype(), source.sizes()) &&
         (op == kCast ||
          (contains(std::array{kAdd, kMul, kMaximum, kMinimum}, op) && operands.size() > 1));
}

bool is_valid_sort(int64_t dim, const Sym& keys, DType dtype, const Shape& sizes) {
  if (dim < 0 || dim >= std::ssize(sizes) || with_size(keys.sizes(), dim, sizes[dim]) != sizes)
    return false;
  return dtype == DType::kInt64 &&
         (is_data_size(keys.sizes()[dim] - sizes[dim]) ||
          !decide_less(keys.sizes()[dim], sizes[dim])) &&
         (keys.dtype() == DType::kInt64 || keys.dtype() == DType::kInt32);
}

bool is_valid_reduce(const Primitive& primitive, const Sym& x, DType dtype, const Shape& sizes) {
  identity_of(primitive.op, dtype);
  Shape reduced = x.sizes();
  int64_t previous = -1;
  for (const int64_t dim : primitive.dims) {
    if (std::exchange(previous, dim) >= dim || dim >= x.rank()) return false;
    reduced[dim] = 1;
  }
  return x.dtype() == dtype && is_defined(primitive.op, dtype) && reduced == sizes;
}

bool is_valid_segment_sum(const Sym& x, const Sym& bounds, DType dtype, const Shape& sizes) {
  return !sizes.empty() && with_size(x.sizes(), 0, sizes[0]) == sizes && x.dtype() == dtype &&
         is_defined(ScalarOp::kAdd, dtype) && bounds.dtype() == DType::kInt64 &&
         decide_equal(bounds.sizes(), {sizes[0] + 1});
}

bool is_valid_matmul(const Sym& a, const Sym& b, DType dtype, const Shape& sizes) {
  const auto rank = std::ssize(sizes);
  return rank >= 2 && a.rank() == rank && b.rank() == rank && widens_to(a.dtype(), dtype) &&
         widens_to(b.dtype(), dtype) && is_defined(ScalarOp::kFma, dtype) &&
         with_size(a.sizes(), rank - 1, b.size(-1)) == sizes &&
         with_size(b.sizes(), rank - 2, a.size(-2)) == sizes &&
         decide_equal(a.size(-1), b.size(-2));
}

bool is_valid_nibble_matmul(const Operands& operands, DType dtype, const Shape& sizes) {
  const Sym& a = operands[0];
  const auto rank = std::ssize(sizes);
  if (rank < 2 || a.rank() != rank || floor_mod(a.size(-1), kNibbleGroup) != 0) return false;
  const auto is_right = [&](const Sym& x, int steps) {
    return x.dtype() == DType::kInt8 &&
           x.sizes() == with_size(sizes, rank - 2, floor_div(a.size(-1), steps));
  };
  return dtype == DType::kInt32 && widens_to(a.dtype(), dtype) &&
         with_size(a.sizes(), rank - 1, sizes.back()) == sizes && is_right(operands[1], 2) &&
         is_right(operands[2], kNibbleGroup);
}

bool is_valid_rotation(const IntExpr& block, const Sym& x, DType dtype, const Shape& sizes) {
  return dtype == DType::kFloat32 && x.dtype() == dtype && x.sizes() == sizes && !sizes.empty() &&
         sizes.back().is_constant() && contains(Shape{16, 32, 64}, block) &&
         floor_mod(sizes.back(), block) == 0;
}

bool is_valid_fourier(const Primitive& primitive, const Sym& x, DType dtype, const Shape& sizes) {
  const int64_t length = primitive.size.is_constant() ? primitive.size.constant_term() : 0;
  if (length < 1 || length > kLongestFourier || !has_small_radices(length) || x.rank() != 4 ||
      sizes.size() != 4 || !x.size(2).is_constant())
    return false;
  const bool is_from_real = x.size(3) == 1;
  const bool is_to_real = sizes[3] == 1;
  const int64_t inputs = x.size(2).constant_term();
  return x.dtype() == dtype && is_defined(ScalarOp::kExp, dtype) &&
         std::abs(primitive.dims[0]) == 1 && (is_from_real || x.size(3) == 2) &&
         (length % 2 == 0 || !(is_from_real || is_to_real)) && inputs >= 1 &&
         inputs <= (is_to_real ? length / 2 + 1 : length) &&
         sizes == Shape{x.size(0), x.size(1), is_from_real ? length / 2 + 1 : length,
                        is_to_real && !is_from_real ? 1 : 2};
}

bool is_valid_convolution(const Primitive::Window& window, const Sym& x, const Sym& weight,
                          DType dtype, const Shape& sizes) {
  const auto is_within = [&](const Dims& numbers, int64_t least) {
    return numbers.size() + 2 == sizes.size() &&
           all_of(numbers, [&](int64_t number) { return number >= least && number <= INT32_MAX; });
  };
  // Only the number of images may depend on the data, and then be 0.
  const auto is_empty_batch = [](const Shape& all) {
    return Layout{{all.begin() + is_data_size(all[0]), all.end()}}.is_empty();
  };
  const auto is_positive = [](const IntExpr& size) { return size.is_constant() && size != 0; };
  if (sizes.size() < 3 || x.sizes().size() != sizes.size() || weight.rank() != x.rank() ||
      !all_of(weight.sizes(), is_positive) || !is_positive(x.size(1)) ||
      floor_mod(x.size(1), weight.size(1)) != 0)
    return false;
  return is_within(window.strides, 1) && is_within(window.before, 0) &&
         is_within(window.after, -INT32_MAX) && is_within(window.dilations, 1) &&
         !is_empty_batch(x.sizes()) && !is_empty_batch(sizes) &&
         sizes == window.result_sizes(x.sizes(), weight.sizes()) &&
         floor_mod(sizes[1], floor_div(x.size(1), weight.size(1))) == 0 &&
         widens_to(x.dtype(), dtype) && widens_to(weight.dtype(), dtype) &&
         is_defined(ScalarOp::kFma, dtype);
}

bool is_valid(const Primitive& primitive, const Operands& operands, DType dtype,
              const Shape& sizes) {
  const size_t count = operands.size();
  switch (primitive.kind) {
    case Primitive::Kind::kMap: return is_valid_map(primitive.op, operands, dtype, sizes);
    case Primitive::Kind::kLiteral: return count == 0 && sizes.empty();
    case Primitive::Kind::kSize: return count == 0 && sizes.empty() && dtype == DType::kInt64;
    case Primitive::Kind::kIota: return count == 0 && sizes.size() == 1 && dtype == DType::kInt64;
    case Primitive::Kind::kCat:
      return count > 0 && is_valid_cat(primitive.dims[0], operands, dtype, sizes);
    case Primitive::Kind::kGather: return count >= 2 && is_valid_gather(operands, dtype, sizes);
    case Primitive::Kind::kReduce:
      return count == 1 && is_valid_reduce(primitive, operands[0], dtype, sizes);
    case Primitive::Kind::kMatmul:
      return count == 3 ? is_valid_nibble_matmul(operands, dtype, sizes)
                        : count == 2 && is_valid_matmul(operands[0], operands[1], dtype, sizes);
    case Primitive::Kind::kConvolution:
      return count == 2 &&
             is_valid_convolution(primitive.window, operands[0], operands[1], dtype, sizes);
    case Primitive::Kind::kScan:
      identity_of(primitive.op, dtype);
      return count == 1 && operands[0].dtype() == dtype && operands[0].sizes() == sizes &&
             is_defined(primitive.op, dtype) && primitive.dims.size() == 1 &&
             primitive.dims[0] >= 0 && primitive.dims[0] < std::ssize(sizes);
    case Primitive::Kind::kSort:
      return count == 1 && is_valid_sort(primitive.dims[0], operands[0], dtype, sizes);
    case Primitive::Kind::kRotate:
      return count == 1 && is_valid_rotation(primitive.size, operands[0], dtype, sizes);
    case Primitive::Kind::kSegmentSum:
      return count == 2 && is_valid_segment_sum(operands[0], operands[1], dtype, sizes);
    case Primitive::Kind::kFourier:
      return count == 1 && is_valid_fourier(primitive, operands[0], dtype, sizes);
    case Primitive::Kind::kWrite: return count >= 2 && is_valid_write(primitive.op, operands);
  }
  return false;
}

}  // namespace

Sym Tracer::emit(const Primitive& primitive, const std::vector<Sym>& operands, DType dtype,
                 const Layout& wanted) {
  const Layout layout{settled(wanted.sizes), wanted.strides, wanted.offset};
  check_sizes(layout.sizes);
  const auto is_primitive = [](const Sym& x) { return stored_dtype(x.dtype()) == x.dtype(); };
  if (stored_dtype(dtype) != dtype || !all_of(operands, is_primitive))
    return ops::emit_on_stored_forms(*this, primitive, operands, dtype, layout);
  if (!is_valid(primitive, operands, dtype, layout.sizes) || !layout.dense_order()) {
    fail("{} cannot make {} from ({})", primitive.node_kind(), Type::tensor(dtype, layout).str(),
         join(operands, [](const Sym& operand) { return operand.str(); }));
  }
  Storage result{this, dtype, layout};
  if (primitive.kind == Primitive::Kind::kLiteral) result.literal = primitive.literal;
  if (primitive.kind == Primitive::Kind::kWrite) operands[0].storage().literal.reset();
  perform(primitive, operands, result);
  return Sym(std::move(result));
}

Sym Tracer::literal(const Scalar& value) {
  return emit({.kind = Primitive::Kind::kLiteral, .literal = value}, {}, value.dtype(), {});
}

Sym Tracer::table(DType dtype, const Dims& sizes, const std::function<void(const Tensor&)>& fill) {
  const Tensor tensor = Tensor::empty(dtype, sizes);
  fill(tensor);
  return constant(tensor);
}

Sym Tracer::size(const IntExpr& value) {
  if (value.is_constant()) return literal(value.constant_term());
  return emit({.kind = Primitive::Kind::kSize, .size = value}, {}, DType::kInt64, {});
}

Sym Tracer::iota(const IntExpr& count) {
  return emit({Primitive::Kind::kIota}, {}, DType::kInt64, Layout::row_major({count}));
}

Scalar Tracer::read(const Sym& /*tensor*/) {
  fail<Undecided>("it needs the value of a tensor's element");
}

IntExpr Tracer::read_integer(const Sym& tensor) { return read(tensor).integer(); }

IntExpr Tracer::read_bounded(const Sym& tensor, const IntExpr& /*most*/) {
  return read(tensor).integer();
}

void Tracer::require_less(const IntExpr& a, const IntExpr& b, const std::string& message) {
  if (!is_data_size(b - a)) return require(decide_less(a, b), "{}", message);
  if (!provably_at_most(a + 1, b)) check(apply(ScalarOp::kLess, {size(a), size(b)}), message);
}

IntExpr Tracer::read_size(const Sym& tensor, const std::optional<IntExpr>& most) {
  if (most && bounds_sizes && !answers)
    return *most == 0 ? *most : read_bounded(tensor.reshape({}), *most);
  if (!answers) return read(tensor).integer();
  if (answers->empty()) throw Question{tensor.reshape({}).copy(DType::kInt64, {})};
  IntExpr answer = answers->back();
  answers->pop_back();
  return answer;
}

void Tracer::check(const Sym& condition, const std::string& message) {
  require<ExecutionError>(read(condition).integer() != 0, "{}", message);
}

void Tracer::loop(const IntExpr& count, const LoopBody& iteration,
                  const std::optional<Sym>& goes_on) {
  if (!has_data()) return iteration(0);
  for (int64_t number = 0; number < pin(count); ++number) {
    if (goes_on && read(*goes_on).integer() == 0) return;
    iteration(number);
  }
}

Sym Tracer::seed() { return literal(0); }

void Tracer::pin_floats(uint64_t /*inputs*/) { fail<Undecided>("a float input is not known"); }

}  // namespace fuseline
