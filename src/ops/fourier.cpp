// Any Fourier transform in terms of the primitive, which takes moderate lengths of small factors.
// Tensors here are `[outer, signals, numbers]`.

#include "ops/fourier.h"

#include <bit>

#include "ops/compose.h"
#include "ops/roots_of_unity.h"

namespace fuseline::ops {
namespace {

/// Fewer signals than this leave most lanes idle, so from this length on each is cut into many.
constexpr int64_t kFewSignals = 8;
constexpr int64_t kShortestCut = 256;

/// Which dimension of a result is innermost.
enum class Innermost : uint8_t { kNumbers, kSignals };

Sym transform_signals(const Sym& x, const Transform& transform, Innermost innermost);

Sym complex_table(const Sym& like, const Dims& sizes,
                  const std::function<Complex(int64_t)>& element) {
  return like.tracer().table(complex_dtype(like.dtype()), sizes, [&](const Tensor& table) {
    for (int64_t place = 0; place < table.numel(); ++place) table.set(place, element(place));
  });
}

Sym by_primitive(const Sym& x, const Transform& transform, Innermost innermost) {
  const bool is_to_real = transform.kind == Spectrum::kToReal;
  const Sym values = x.is_conjugate() ? x.copy(x.dtype(), preserved_layout(x.layout())) : x;
  const Shape sizes{
      x.size(0), x.size(1),
      transform.kind == Spectrum::kOfReal ? transform.length / 2 + 1 : transform.length,
      is_to_real ? 1 : 2};
  const Sym result = x.tracer().emit(
      {.kind = Primitive::Kind::kFourier,
       .dims = {transform.sign},
       .literal = transform.scale,
       .size = transform.length},
      {is_complex(x.dtype()) ? values.stored() : x.unsqueeze(3)}, real_dtype(x.dtype()),
      Layout::dense(sizes, innermost == Innermost::kNumbers ? Dims{0, 1, 2, 3} : Dims{0, 2, 1, 3}));
  return is_to_real ? result.drop({3}) : result.seen_as(complex_dtype(x.dtype()));
}

/// A real transform by a complex one of its whole length.
Sym by_complex(const Sym& x, const Transform& transform, Innermost innermost) {
  const Transform whole{transform.length, transform.sign, Spectrum::kWhole, transform.scale};
  if (transform.kind == Spectrum::kOfReal)
    return transform_signals(x.to(complex_dtype(x.dtype())), whole, innermost)
        .narrow(2, 0, transform.length / 2 + 1);
  // Each frequency also stands for its mirror image, but for those that are their own and are real.
  const Sym k = positions(x, 2);
  const Sym is_own_image = equal(k, 0) | equal(k * 2, Scalar(transform.length));
  const Sym doubled = make_complex(where(is_own_image, real_part(x), real_part(x) * 2),
                                   where(is_own_image, 0, imag_part(x) * 2));
  return real_part(transform_signals(doubled, whole, innermost));
}

/// The four-step method. A signal is a matrix, whose columns are transformed, then multiplied by
/// twiddle factors, and whose rows are transformed last and read by columns.
Sym by_matrix(const Sym& x, const Transform& transform, int64_t rows) {
  const int64_t columns = transform.length / rows;
  const IntExpr count = x.size(0) * x.size(1);
  const IntExpr filled = ceil_div(x.size(2), columns);
  const Sym matrix =
      padded(x, 2, 0, filled * columns - x.size(2), x.like(0)).reshape({count, filled, columns});
  const Sym first =
      transform_signals(matrix.transpose(1, 2), {rows, transform.sign}, Innermost::kNumbers);
  const Sym twiddles = complex_table(x, {columns, rows}, [&](int64_t place) {
    return root_of_unity(transform.sign * (place / rows) * (place % rows), transform.length);
  });
  const Sym second = transform_signals((first * twiddles).transpose(1, 2),
                                       {columns, transform.sign, Spectrum::kWhole, transform.scale},
                                       Innermost::kSignals);
  return second.transpose(1, 2).reshape({x.size(0), x.size(1), transform.length});
}

/// Bluestein's method: a convolution with a chirp, by transforms whose length is a power of two.
Sym by_chirp(const Sym& x, const Transform& transform, Innermost innermost) {
  const int64_t length = transform.length;
  const auto longer = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * length - 1)));
  const auto phase = [&](int64_t j) { return root_of_unity(transform.sign * j * j, 2 * length); };
  const Sym chirp = complex_table(x, {length}, phase);
  const Sym kernel = complex_table(x, {1, 1, longer}, [&](int64_t j) {
    const int64_t distance = std::min(j, longer - j);
    return distance < length ? std::conj(phase(distance)) : 0;
  });
  const Sym product =
      transform_signals(x * chirp.narrow(0, 0, x.size(2)), {longer, -1}, innermost) *
      transform_signals(kernel, {longer, -1}, Innermost::kNumbers);
  const Transform back{longer, 1, Spectrum::kWhole, transform.scale / static_cast<double>(longer)};
  return transform_signals(product, back, innermost).narrow(2, 0, length) * chirp;
}

/// The largest divisor up to the root.
int64_t squarest_divisor(int64_t length) {
  int64_t best = 1;
  for (int64_t divisor = 2; divisor * divisor <= length; ++divisor) {
    if (length % divisor == 0) best = divisor;
  }
  return best;
}

Sym transform_signals(const Sym& x, const Transform& transform, Innermost innermost) {
  const int64_t length = transform.length;
  const bool is_whole = transform.kind == Spectrum::kWhole;
  const bool is_cut = length > kLongestFourier || (estimate(x.size(1)) < kFewSignals &&
                                                   length >= (is_whole ? 1 : 4) * kShortestCut);
  if (!is_whole && (length % 2 == 1 || is_cut || !has_small_radices(length)))
    return by_complex(x, transform, innermost);
  if (!has_small_radices(length)) return by_chirp(x, transform, innermost);
  return is_cut ? by_matrix(x, transform, squarest_divisor(length))
                : by_primitive(x, transform, innermost);
}

}  // namespace

Sym fourier_transform(const Sym& given, int64_t dim, const Transform& transform) {
  const Sym x =
      transform.kind == Spectrum::kOfReal ? given : given.to(complex_dtype(given.dtype()));

  // The signals of a vector are those that lie inside `dim` in memory, if there are enough of them.
  Dims outer;
  Dims signals;
  for (int64_t other = 0; other < x.rank(); ++other) {
    const bool is_inside = estimate(x.layout().strides[other]) < estimate(x.layout().strides[dim]);
    if (other != dim) (is_inside ? signals : outer).push_back(other);
  }
  const auto count = [&](const Dims& dims) {
    return product(mapped(dims, [&](int64_t each) { return x.size(each); }));
  };
  const Innermost innermost =
      estimate(count(signals)) < kFewSignals ? Innermost::kNumbers : Innermost::kSignals;
  if (innermost == Innermost::kNumbers) append(signals, std::exchange(outer, {}));
  Dims order = outermost_first(x, outer);
  append(order, outermost_first(x, signals));
  order.push_back(dim);

  const Sym ordered = x.permute(order);
  const Sym result = transform_signals(ordered.reshape({count(outer), count(signals), x.size(dim)}),
                                       transform, innermost);
  Shape sizes = ordered.sizes();
  sizes.back() = result.size(2);
  Dims back(order.size());
  for (size_t place = 0; place < order.size(); ++place)
    back[order[place]] = static_cast<int64_t>(place);
  return result.reshape(sizes).permute(back);
}

}  // namespace fuseline::ops
