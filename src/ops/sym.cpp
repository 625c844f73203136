#include "ops/sym.h"

#include <numeric>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

/// Whether eager takes these strides for channels-last, even with gaps.
bool looks_channels_last(const Layout& layout) {
  if (layout.rank() != 4 && layout.rank() != 5) return false;
  const Dims order = layout.rank() == 4 ? Dims{0, 2, 3, 1} : Dims{0, 2, 3, 4, 1};
  int64_t least = 0;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    const int64_t stride = estimate(layout.strides[*dim]);
    if (layout.sizes[*dim] == 0 || stride < std::max<int64_t>(least, 1)) return false;
    if (*dim == 0 && least == estimate(layout.strides[1])) return false;
    least = stride * estimate(layout.sizes[*dim]);
  }
  return true;
}

}  // namespace

int64_t wrap_dim(int64_t dim, int64_t rank) {
  const int64_t count = std::max<int64_t>(rank, 1);
  require(dim >= -count && dim < count, "dimension {} is out of range [{}, {}]", dim, -count,
          count - 1);
  return dim < 0 ? dim + count : dim;
}

Shape broadcast_sizes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_sizes(b, a);
  Shape result = a;
  for (size_t back = 1; back <= b.size(); ++back) {
    IntExpr& size = result[a.size() - back];
    const IntExpr& other = b[b.size() - back];
    if (other == 1 || other == size) continue;
    if (size != 1 && decide_equal(size, other)) {
      if (other.is_constant()) size = other;
    } else if (decide_equal(size, 1)) {
      size = other;
    } else if (!decide_equal(other, 1)) {
      fail("the sizes {} and {} do not broadcast", to_string(a), to_string(b));
    }
  }
  return result;
}

Layout preserved_layout(const Layout& layout) {
  if (layout.dense_order()) return {layout.sizes, layout.strides, 0};
  return elementwise_layout({layout});
}

Layout suggested_layout(const std::vector<Sym>& sources, const Shape& sizes) {
  const bool channels_last =
      all_of(sources, [](const Sym& source) { return looks_channels_last(source.layout()); });
  return channels_last ? Layout::channels_last(sizes) : Layout::row_major(sizes);
}

Sym::Sym(Storage storage)
    : storage_(std::make_shared<Storage>(std::move(storage))),
      layout_(storage_->layout),
      dtype_(storage_->dtype),
      is_conjugate_(storage_->tensor.provenance.is_conjugate) {}

Sym Sym::base() const {
  Sym result = view(storage_->layout);
  result.dtype_ = storage_->dtype;
  result.is_conjugate_ = storage_->tensor.provenance.is_conjugate;
  return result;
}

Sym Sym::memory() const {
  const Layout& whole = storage_->layout;
  IntExpr span = 1;
  for (int64_t dim = 0; dim < whole.rank(); ++dim)
    span += (whole.sizes[dim] - 1) * whole.strides[dim];
  const IntExpr bytes = whole.is_empty() ? 0 : span * size_of(storage_->dtype);
  return view(Layout::row_major({floor_div(bytes, size_of(dtype_))}));
}

const std::optional<Scalar>& Sym::literal() const {
  static const std::optional<Scalar> none;
  const std::optional<Scalar>& known = storage_->literal;
  return known && known->dtype() == dtype_ && !is_conjugate_ ? known : none;
}

Sym Sym::conjugate() const {
  Sym result = *this;
  result.is_conjugate_ = is_complex(dtype_) && !is_conjugate_;
  return result;
}

Layout stored_layout(DType dtype, Layout layout) {
  if (!is_complex(dtype)) return layout;
  for (IntExpr& stride : layout.strides) stride *= 2;
  layout.offset *= 2;
  layout.sizes.emplace_back(2);
  layout.strides.emplace_back(1);
  return layout;
}

Sym Sym::stored() const {
  Sym result = view(stored_layout(dtype_, layout_));
  result.dtype_ = stored_dtype(dtype_);
  result.is_conjugate_ = false;
  return result;
}

Sym Sym::seen_as(DType dtype) const {
  require<InternalError>(stored_dtype(dtype) == dtype_, "{} is not stored so", name_of(dtype));
  Sym result = *this;
  result.dtype_ = dtype;
  if (!is_complex(dtype)) return result;
  require(rank() > 0 && decide_equal(size(-1), 2) && decide_equal(layout_.strides.back(), 1),
          "the last dimension must have the size 2 and the stride 1");
  Layout layout = drop({rank() - 1}).layout();
  for (int64_t dim = 0; dim < layout.rank(); ++dim) {
    require(layout.sizes[dim] == 1 || decide_equal(floor_mod(layout.strides[dim], 2), 0),
            "the other strides must be even");
    layout.strides[dim] = floor_div(layout.strides[dim], 2);
  }
  require<Unsupported>(decide_equal(floor_mod(layout.offset, 2), 0), "its offset is odd");
  layout.offset = floor_div(layout.offset, 2);
  return result.view(std::move(layout));
}

int64_t Sym::wrap(int64_t dim) const { return wrap_dim(dim, rank()); }

IntExpr Sym::size(int64_t dim) const {
  const int64_t wrapped = wrap(dim);
  return rank() == 0 ? IntExpr(1) : sizes()[wrapped];
}

std::string Sym::str() const {
  return fmt::format("{}({})", info(dtype()).ir_name,
                     join(sizes(), [](const IntExpr& size) { return size.str(); }));
}

Sym Sym::view(Layout layout) const {
  layout.sizes = settled(std::move(layout.sizes));
  check_sizes(layout.sizes);
  Sym result = *this;
  result.layout_ = std::move(layout);
  return result;
}

Sym Sym::expand(const Shape& new_sizes) const {
  if (new_sizes == sizes()) return *this;
  const int64_t added = std::ssize(new_sizes) - rank();
  Layout result{new_sizes, Shape(new_sizes.size()), layout_.offset};
  for (int64_t dim = 0; dim < rank(); ++dim) {
    const IntExpr& size = sizes()[dim];
    if (added >= 0 &&
        (size == 1 ? new_sizes[dim + added] == 1 : decide_equal(size, new_sizes[dim + added]))) {
      result.strides[dim + added] = layout_.strides[dim];
    } else if (added < 0 || !decide_equal(size, 1)) {
      fail("cannot expand the sizes {} to {}", to_string(sizes()), to_string(new_sizes));
    }
  }
  return view(std::move(result));
}

Sym Sym::permute(const Dims& order) const {
  return view({mapped(order, [&](int64_t dim) { return sizes()[dim]; }),
               mapped(order, [&](int64_t dim) { return layout_.strides[dim]; }), layout_.offset});
}

Sym Sym::transpose(int64_t a, int64_t b) const {
  if (wrap(a) == wrap(b)) return *this;
  Dims order(rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[wrap(a)], order[wrap(b)]);
  return permute(order);
}

Sym Sym::unsqueeze(int64_t dim) const {
  dim = wrap_dim(dim, rank() + 1);
  Layout result = layout_;
  result.sizes.insert(result.sizes.begin() + dim, 1);
  result.strides.insert(result.strides.begin() + dim,
                        dim == rank() ? IntExpr(1) : sizes()[dim] * layout_.strides[dim]);
  return view(std::move(result));
}

Sym Sym::narrow(int64_t dim, const IntExpr& start, const IntExpr& length) const {
  require(rank() > 0, "a tensor without dimensions cannot be sliced");
  Layout result = layout_;
  result.sizes[wrap(dim)] = length;
  result.offset += start * layout_.strides[wrap(dim)];
  return view(std::move(result));
}

Sym Sym::drop(const Dims& dims) const {
  Dims kept;
  for (int64_t dim = 0; dim < rank(); ++dim) {
    if (!contains(dims, dim)) kept.push_back(dim);
  }
  return permute(kept);
}

Sym Sym::to(DType new_dtype) const {
  if (new_dtype == dtype()) return *this;
  if (literal()) return tracer().literal(literal()->to(new_dtype)).expand(sizes());
  return copy(new_dtype, preserved_layout(layout_));
}

Sym Sym::contiguous() const {
  return layout_.is_row_major() ? *this : copy(dtype(), Layout::row_major(sizes()));
}

Sym Sym::reshape(const Shape& new_sizes) const {
  if (std::optional<Layout> layout = layout_.reshaped(new_sizes)) return view(*std::move(layout));
  return copy(dtype(), Layout::row_major(sizes())).view(Layout::row_major(new_sizes));
}

Sym Sym::copy(DType new_dtype, const Layout& layout) const {
  return tracer().emit({Primitive::Kind::kMap, ScalarOp::kCast},
                       {rank() == 0 ? *this : expand(layout.sizes)}, new_dtype, layout);
}

Sym Sym::like(const Scalar& value) const { return tracer().literal(value.to(dtype())); }

Sym apply(ScalarOp op, const std::vector<Sym>& operands) {
  Shape sizes;
  for (const Sym& operand : operands) sizes = broadcast_sizes(sizes, operand.sizes());

  std::vector<Sym> expanded;
  std::vector<Layout> layouts;
  for (const Sym& operand : operands) {
    expanded.push_back(operand.rank() == 0 ? operand : operand.expand(sizes));
    if (operand.rank() > 0) layouts.push_back(expanded.back().layout());
  }

  const DType dtype = operands.back().dtype();
  if (dtype == DType::kBool && op == ScalarOp::kAdd) op = ScalarOp::kOr;
  if (dtype == DType::kBool && op == ScalarOp::kMul) op = ScalarOp::kAnd;
  const DType result = op == ScalarOp::kAbs ? real_dtype(dtype) : dtype;
  return operands[0].tracer().emit({Primitive::Kind::kMap, op}, expanded,
                                   is_comparison(op) ? DType::kBool : result,
                                   layouts.empty() ? Layout() : elementwise_layout(layouts));
}

Sym reduce(ScalarOp op, const Sym& x, const Dims& dims) {
  Primitive primitive{Primitive::Kind::kReduce, op};
  Shape sizes = x.sizes();
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    if (!contains(dims, dim)) continue;
    primitive.dims.push_back(dim);
    sizes[dim] = 1;
  }
  if (x.dtype() == DType::kBool && op == ScalarOp::kAdd) primitive.op = ScalarOp::kMaximum;
  if (x.dtype() == DType::kBool && op == ScalarOp::kMul) primitive.op = ScalarOp::kMinimum;
  return x.tracer().emit(primitive, {x}, x.dtype(), Layout::row_major(sizes));
}

Sym segment_sums(const Sym& x, const Sym& bounds) {
  Shape sizes = x.sizes();
  sizes[0] = bounds.size(0) - 1;
  return x.tracer().emit({Primitive::Kind::kSegmentSum}, {x, bounds}, x.dtype(),
                         Layout::row_major(sizes));
}

Sym concatenate(const std::vector<Sym>& parts, int64_t dim) {
  const Sym& first = parts.front();
  Shape sizes = first.sizes();
  sizes[dim] = 0;
  for (const Sym& part : parts) {
    if (part.rank() != first.rank())
      fail("{} and {} differ in their number of dimensions", first.str(), part.str());
    sizes[dim] += part.size(dim);
  }

  return first.tracer().emit({.kind = Primitive::Kind::kCat, .dims = {dim}}, parts, first.dtype(),
                             suggested_layout(parts, sizes));
}

Sym extended(Sym x, int64_t rank) {
  while (x.rank() < rank) x = x.unsqueeze(-1);
  return x;
}

Sym take_padding(Sym x, Primitive::Window& window, double fill) {
  for (int64_t dim = 2; dim < x.rank(); ++dim) {
    int64_t& after = window.after[dim - 2];
    x = padded(x, dim, std::exchange(window.before[dim - 2], 0), std::max<int64_t>(after, 0),
               x.like(fill));
    after = std::min<int64_t>(after, 0);
  }
  return x;
}

Sym padded(const Sym& x, int64_t dim, const IntExpr& before, const IntExpr& after,
           const Sym& fill) {
  const auto margin = [&](const IntExpr& width) {
    Shape sizes = x.sizes();
    sizes[dim] = width;
    return fill.expand(sizes);
  };
  std::vector<Sym> parts{x};
  if (before != 0) parts.insert(parts.begin(), margin(before));
  if (after != 0) parts.push_back(margin(after));
  if (parts.size() == 1) return x;

  // The dimensions nest as those of `x` do, so that the copy runs along memory.
  Layout layout = x.layout();
  layout.sizes[dim] += before + after;
  Dims order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  order = outermost_first(x.view(preserved_layout(x.layout())), order);
  return x.tracer().emit({.kind = Primitive::Kind::kCat, .dims = {dim}}, parts, x.dtype(),
                         Layout::dense(layout.sizes, order));
}

Sym bit_cast(const Sym& x, DType dtype) {
  return x.tracer().emit({Primitive::Kind::kMap, ScalarOp::kBitCast}, {x}, dtype,
                         preserved_layout(x.layout()));
}

Sym checked(const Sym& x, const Sym& is_bad, std::string complaint) {
  // A gather from one element has only one good index.
  const Sym yes = x.tracer().literal(true).expand(is_bad.sizes()).unsqueeze(-1);
  const Sym passed = x.tracer().emit(
      {.kind = Primitive::Kind::kGather, .complaint = std::move(complaint)},
      {yes, is_bad.to(DType::kInt64)}, DType::kBool, preserved_layout(is_bad.layout()));
  return apply(ScalarOp::kWhere, {passed, x, x.like(0)});
}

Dims outermost_first(const Sym& x, Dims dims) {
  const Dims given = dims;
  std::ranges::sort(dims, {}, [&](int64_t dim) {
    return std::pair(-estimate(x.layout().strides[dim]), std::ranges::find(given, dim));
  });
  return dims;
}

Sym positions(const Sym& x, int64_t dim) {
  Layout layout{x.sizes(), Shape(x.rank()), 0};
  if (x.rank() > 0) layout.strides[x.wrap(dim)] = 1;
  return x.tracer().iota(x.size(dim)).view(std::move(layout));
}

}  // namespace fuseline
