// Cooley and Tukey's FFT with radices of about 32, whose butterflies are matmuls. That is more
// arithmetic than radix 4 takes, but it runs at the speed of a GEMM for any length, fuses with its
// neighbours, and needs nothing more in a built library.
//
// With `length = radix * rest`, input `j1 * rest + j2` and output `k1 + radix * k2`:
//
//   1. For each `j2`, transform along `j1`, which gives `k1`.
//   2. Multiply by the twiddle factor of `k1 * j2`.
//   3. For each `k1`, transform along `j2`, which gives `k2`.

#include "ops/fourier.h"

#include <bit>
#include <numbers>

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

/// The longest transforms that are one matmul: of any length, and of a prime one.
constexpr int64_t kLongestDirect = 64;
constexpr int64_t kLongestPrime = 256;

/// Both parts of this many outputs fill a register tile.
constexpr int64_t kRadix = 32;

/// `exp(2πi * turns / length)`, exactly where that lies on an axis.
Complex root_of_unity(int64_t turns, int64_t length) {
  constexpr Complex kAxes[] = {{1, 0}, {0, 1}, {-1, 0}, {0, -1}};
  turns = (turns % length + length) % length;
  if (4 * turns % length == 0) return kAxes[4 * turns / length];
  return std::polar(1.0, 2 * std::numbers::pi * static_cast<double>(turns) / static_cast<double>(length));
}

/// The largest divisor up to `kRadix`, else the least, which is `length` itself for a prime.
int64_t choose_radix(int64_t length) {
  for (int64_t radix = kRadix; radix > 1; --radix) {
    if (length % radix == 0) return radix;
  }
  for (int64_t radix = kRadix + 1; radix * radix <= length; ++radix) {
    if (length % radix == 0) return radix;
  }
  return length;
}

int64_t parts_in(const Sym& x) { return is_complex(x.dtype()) ? 2 : 1; }

/// The real matrix of a transform of `inputs` numbers of `parts` parts each, as `[input, its part,
/// output, its part]`. In memory the dimensions nest in `order`, and are then merged in pairs.
Sym dft_matrix(const Sym& x, int64_t inputs, int64_t parts, const Fourier& transform,
               const Dims& order) {
  const Shape sizes{inputs, parts, transform.outputs, transform.is_real ? 1 : 2};
  const Dims strides = pin(Layout::dense(sizes, order).strides);
  const Dims merged = pin(Shape{sizes[order[0]] * sizes[order[1]], sizes[order[2]] * sizes[order[3]]});
  return x.tracer().table(real_dtype(x.dtype()), merged, [&](const Tensor& matrix) {
    for (int64_t pair = 0; pair < inputs * transform.outputs; ++pair) {
      const auto [j, k] = std::div(pair, transform.outputs);
      Complex factor = transform.scale * root_of_unity(transform.sign * j * k, transform.length);
      for (int64_t part = 0; part < parts; ++part, factor *= Complex(0, 1)) {
        const int64_t place = j * strides[0] + part * strides[1] + k * strides[2];
        matrix.set(place, factor.real());
        if (!transform.is_real) matrix.set(place + strides[3], factor.imag());
      }
    }
  });
}

/// The factors of `rows` by `columns`, with the real parts before all the imaginary ones.
Parts factor_table(const Sym& x, int64_t rows, int64_t columns,
                   const std::function<Complex(int64_t, int64_t)>& factor) {
  const Sym table = x.tracer().table(real_dtype(x.dtype()), {2, rows, columns}, [&](const Tensor& planes) {
    for (int64_t place = 0; place < rows * columns; ++place) {
      const Complex value = factor(place / columns, place % columns);
      planes.set(place, value.real());
      planes.set(rows * columns + place, value.imag());
    }
  });
  return {table.narrow(0, 0, 1).drop({0}), table.narrow(0, 1, 1).drop({0})};
}

Sym select_part(const Sym& planes, int64_t dim, int64_t part) {
  return planes.narrow(dim, part, 1).drop({dim});
}

/// The complex tensor whose parts lie along `dim`, or the real one if there is only one.
Sym from_planes(const Sym& planes, int64_t dim) {
  if (planes.size(dim) == 1) return planes.drop({dim});
  return make_complex(select_part(planes, dim, 0), select_part(planes, dim, 1));
}

Sym twiddled(const Parts& x, const Parts& factors) {
  const Parts product = apply_to_parts(ScalarOp::kMul, {x, factors});
  return make_complex(product.real, product.imag);
}

/// `x`, of `[batch, inputs, columns]`, with zeros after the inputs up to a multiple of `rest`.
Sym split_inputs(const Sym& x, int64_t rest) {
  const IntExpr count = ceil_div(x.size(1), rest);
  return padded(x, 1, 0, count * rest - x.size(1), x.like(0)).reshape({x.size(0), count, rest, x.size(2)});
}

// Each of the following transforms the middle dimension of `[batch, inputs, columns]`.
Sym transform_middle(const Sym& x, const Fourier& transform);

/// One matmul, whose vectors run along the outputs. There is one column.
Sym direct_along_rows(const Sym& x, const Fourier& transform) {
  const int64_t inputs = pin(x.size(1));
  const Sym rows = (x.is_conjugate() ? make_complex(real_part(x), imag_part(x)) : x).stored().reshape({x.size(0), inputs * parts_in(x)});
  const Sym result = matmul(rows, dft_matrix(x, inputs, parts_in(x), transform, {0, 1, 2, 3}));
  if (transform.is_real) return result.unsqueeze(2);
  return result.reshape({x.size(0), transform.outputs, 1, 2}).seen_as(complex_dtype(x.dtype()));
}

/// One matmul, whose vectors run along the columns. It returns `[batch, outputs, parts, columns]`.
Sym direct_along_columns(const Sym& x, const Fourier& transform) {
  const int64_t inputs = pin(x.size(1));
  const Shape sizes{x.size(0), inputs, parts_in(x), x.size(2)};
  Sym planes = x.unsqueeze(2);
  if (is_complex(x.dtype())) {
    planes = x.tracer().emit({.kind = Primitive::Kind::kCat, .dims = {2}}, {real_part(planes), imag_part(planes)},
                             real_dtype(x.dtype()), Layout::row_major(sizes));
  }
  const Sym matrix = dft_matrix(x, inputs, parts_in(x), transform, {2, 3, 0, 1});
  const Sym right = planes.reshape({x.size(0), inputs * parts_in(x), x.size(2)});
  return mixed_matmul(matrix.expand({x.size(0), matrix.size(0), matrix.size(1)}), right)
      .reshape({x.size(0), transform.outputs, transform.is_real ? 1 : 2, x.size(2)});
}

/// The transform of step 3.
Fourier remainder_of(const Fourier& transform, int64_t radix) {
  Fourier rest = transform;
  rest.length /= radix;
  rest.outputs = (transform.outputs + radix - 1) / radix;
  return rest;
}

/// There is one column. Step 1 takes each part of the input as a real signal, and turns its outputs
/// into the columns of step 3.
Sym split_along_rows(const Sym& x, const Fourier& transform, int64_t radix) {
  const int64_t rest = transform.length / radix;
  const Sym blocks = split_inputs(x.is_conjugate() ? make_complex(real_part(x), imag_part(x)) : x, rest).stored();
  const int64_t count = pin(blocks.size(1));
  const Sym left = blocks.reshape({x.size(0), count, rest * parts_in(x)}).transpose(1, 2);
  const Sym matrix = dft_matrix(x, count, 1, {radix, transform.sign, radix}, {0, 1, 3, 2});
  const Sym sums = x.tracer()
                       .emit({Primitive::Kind::kMatmul}, {left, matrix.expand({x.size(0), count, 2 * radix})}, left.dtype(),
                             Layout::row_major({x.size(0), left.size(1), 2 * radix}))
                       .reshape({x.size(0), rest, parts_in(x), 2, radix});
  const auto sum = [&](int64_t from, int64_t to) { return select_part(select_part(sums, 2, from), 2, to); };
  const Parts first = parts_in(x) == 1 ? Parts{sum(0, 0), sum(0, 1)} : Parts{sum(0, 0) - sum(1, 1), sum(0, 1) + sum(1, 0)};
  const Parts factors = factor_table(x, rest, radix, [&](int64_t j, int64_t k) {
    return root_of_unity(transform.sign * j * k, transform.length);
  });
  const Sym result = transform_middle(twiddled(first, factors), remainder_of(transform, radix));
  return result.reshape({x.size(0), result.size(1) * radix, 1}).narrow(1, 0, transform.outputs);
}

Sym split_along_columns(const Sym& x, const Fourier& transform, int64_t radix) {
  const int64_t rest = transform.length / radix;
  const IntExpr batch = x.size(0);
  const IntExpr columns = x.size(2);
  const Sym blocks = split_inputs(x, rest);
  const Sym first = transform_middle(blocks.reshape({batch, blocks.size(1), rest * columns}), {radix, transform.sign, radix});
  const Parts factors = factor_table(x, radix, rest, [&](int64_t k, int64_t j) {
    return root_of_unity(transform.sign * j * k, transform.length);
  });
  const Sym turned = twiddled(Parts::of(first.reshape({batch, radix, rest, columns})),
                              {factors.real.unsqueeze(-1), factors.imag.unsqueeze(-1)});
  const Sym result = transform_middle(turned.reshape({batch * radix, rest, columns}), remainder_of(transform, radix));
  return result.reshape({batch, radix, result.size(1), columns})
      .transpose(1, 2)
      .reshape({batch, result.size(1) * radix, columns})
      .narrow(1, 0, transform.outputs);
}

/// Bluestein's method for a prime length: a convolution with a chirp, by FFTs of a power of two.
Sym convolve_with_chirp(const Sym& x, const Fourier& transform) {
  const int64_t length = transform.length;
  const auto longer = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * length - 1)));
  const auto chirp = [&](int64_t count, const std::function<Complex(int64_t)>& factor) {
    const Parts parts = factor_table(x, count, 1, [&](int64_t j, int64_t) { return factor(j); });
    return make_complex(parts.real, parts.imag).unsqueeze(0);
  };
  const auto phase = [&](int64_t j) { return root_of_unity(transform.sign * j * j, 2 * length); };
  const Sym kernel = chirp(longer, [&](int64_t j) {
    const int64_t distance = std::min(j, longer - j);
    return distance < length ? std::conj(phase(distance)) : 0;
  });
  const Fourier forward{longer, -1, longer};
  const Sym product = transform_middle(x.to(kernel.dtype()) * chirp(pin(x.size(1)), phase), forward) * transform_middle(kernel, forward);
  const Sym result = transform_middle(product, {longer, 1, transform.outputs, transform.scale / static_cast<double>(longer)}) * chirp(transform.outputs, phase);
  return transform.is_real ? real_part(result) : result;
}

Sym transform_middle(const Sym& x, const Fourier& transform) {
  const bool has_one_column = x.size(2) == 1;
  const int64_t radix = choose_radix(transform.length);
  if (radix == transform.length && radix > kLongestPrime) return convolve_with_chirp(x, transform);
  if (radix == transform.length || transform.length <= kLongestDirect)
    return has_one_column ? direct_along_rows(x, transform) : from_planes(direct_along_columns(x, transform), 2);
  const bool is_first_step_direct = radix <= kLongestPrime;
  return (has_one_column && is_first_step_direct ? split_along_rows : split_along_columns)(x, transform, radix);
}

}  // namespace

Sym fourier_transform(const Sym& x, int64_t dim, const Fourier& transform) {
  // The dimensions that lie inside `dim` in memory are the columns, if those fill a vector.
  Dims outer;
  Dims inner;
  for (int64_t other = 0; other < x.rank(); ++other) {
    const bool is_inside = estimate(x.layout().strides[other]) < estimate(x.layout().strides[dim]);
    if (other != dim) (is_inside ? inner : outer).push_back(other);
  }
  const auto count = [&](const Dims& dims) {
    return product(mapped(dims, [&](int64_t each) { return x.size(each); }));
  };
  if (estimate(count(inner)) < kRadix / 4) append(outer, std::exchange(inner, {}));
  Dims order = outermost_first(x, outer);
  order.push_back(dim);
  append(order, outermost_first(x, inner));

  const Sym ordered = x.permute(order);
  Shape sizes = ordered.sizes();
  sizes[outer.size()] = transform.outputs;
  Dims back(order.size());
  for (size_t place = 0; place < order.size(); ++place) back[order[place]] = static_cast<int64_t>(place);
  return transform_middle(ordered.reshape({count(outer), x.size(dim), count(inner)}), transform).reshape(sizes).permute(back);
}

}  // namespace fuseline::ops
