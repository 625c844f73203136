#include "interp/evaluator.h"

#include <algorithm>
#include <numeric>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "interp/fourier.h"
#include "interp/scalar_ops.h"
#include "ops/seed.h"
#include "runtime/interface.h"
#include "tensor/guards.h"

namespace fuseline::interp {
namespace {

using Tensors = std::vector<Tensor>;

/// The dimensions `[first, last)` of `tensor`, at position 0 in the others.
Tensor part(const Tensor& tensor, ptrdiff_t first, ptrdiff_t last) {
  return tensor.view({tensor.sizes().begin() + first, tensor.sizes().begin() + last},
                     {tensor.strides().begin() + first, tensor.strides().begin() + last});
}

std::vector<Dims> offsets_of(const Tensors& tensors) {
  return mapped(tensors, [](const Tensor& tensor) { return tensor.offsets(); });
}

void map(ScalarOp op, const Tensors& operands, const Tensor& result) {
  // Whole weights are folded so, as under autocast. The result has no gaps.
  if (op == ScalarOp::kCast && operands[0].strides() == result.strides() && result.numel() > 1) {
    for (int64_t offset = 0, count = result.numel(); offset < count; ++offset)
      result.set(offset, operands[0].at(offset));
    return;
  }
  const std::vector<Dims> from = offsets_of(operands);
  const Dims to = result.offsets();
  for (size_t element = 0; element < to.size(); ++element) {
    Scalar values[3];
    for (size_t index = 0; index < operands.size(); ++index) {
      values[index] =
          operands[index].at(operands[index].sizes().empty() ? 0 : from[index][element]);
    }
    result.set(to[element], evaluate(op, result.dtype(), values[0], values[1], values[2]));
  }
}

void cat(int64_t dim, const Tensors& parts, const Tensor& result) {
  int64_t start = 0;
  for (const Tensor& piece : parts) {
    result.view(piece.sizes(), result.strides(), start * result.strides()[dim]).assign(piece);
    start += piece.sizes()[dim];
  }
}

/// The offsets in `window` of the elements that `indices` select along its last dimensions.
Dims select(const Primitive& primitive, const Tensor& window, const Tensors& indices) {
  const ptrdiff_t rank = std::ssize(window.sizes()) - std::ssize(indices);
  const std::vector<Dims> places = offsets_of(indices);
  Dims offsets = part(window, 0, rank).offsets();
  for (size_t element = 0; element < offsets.size(); ++element) {
    for (size_t which = 0; which < indices.size(); ++which) {
      const int64_t size = window.sizes()[rank + which];
      const int64_t index = indices[which].at(places[which][element]).integer();
      if (index >= size || index < (primitive.wraps ? -size : 0)) {
        fail<ExecutionError>(
            "{}", primitive.complaint.empty() ? index_error(index, size) : primitive.complaint);
      }
      offsets[element] += (index < 0 ? index + size : index) * window.strides()[rank + which];
    }
  }
  return offsets;
}

void gather(const Primitive& primitive, const Tensor& source, const Tensors& indices,
            const Tensor& result) {
  const Dims from = select(primitive, source, indices);
  const Dims to = result.offsets();
  for (size_t element = 0; element < to.size(); ++element)
    result.set(to[element], source.at(from[element]));
}

void write(const Primitive& primitive, const Tensor& target, const Tensor& source,
           const Tensors& indices) {
  const Dims from = source.offsets();
  const Dims to = select(primitive, target, indices);
  for (size_t element = 0; element < to.size(); ++element) {
    const Scalar value = source.at(from[element]);
    target.set(to[element],
               primitive.op == ScalarOp::kCast
                   ? value
                   : evaluate(primitive.op, target.dtype(), target.at(to[element]), value));
  }
}

void scan(ScalarOp op, int64_t dim, const Tensor& x, const Tensor& result) {
  if (result.numel() == 0) return;
  Dims sizes = x.sizes();
  const int64_t length = std::exchange(sizes[dim], 1);
  const Dims from = x.view(sizes, x.strides()).offsets();
  const Dims to = result.view(sizes, result.strides()).offsets();
  for (size_t row = 0; row < to.size(); ++row) {
    Scalar total = identity_of(op, x.dtype());
    for (int64_t step = 0; step < length; ++step) {
      total = evaluate(op, x.dtype(), x.at(from[row] + step * x.strides()[dim]), total);
      result.set(to[row] + step * result.strides()[dim], total);
    }
  }
}

/// The positions of the `count` least of `keys`.
Dims rank_keys(SortMethod method, const Dims& keys, int64_t count) {
  Dims order(keys.size());
  if (method == SortMethod::kStable) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t place) { return std::pair(keys[place], place); });
  } else {
    // Only the runtime's steps define the order in which the others leave equal keys.
    Dims scratch(4 * keys.size());
    fuseline_sort(keys.data(), sizeof(int64_t), 1, std::ssize(keys), order.data(), 1, count,
                  scratch.data(), static_cast<int64_t>(method));
  }
  return order;
}

void sort(SortMethod method, int64_t dim, const Tensor& keys, const Tensor& result) {
  if (result.numel() == 0) return;
  Dims sizes = keys.sizes();
  Dims row(std::exchange(sizes[dim], 1));
  const int64_t count = result.sizes()[dim];
  const Dims from = keys.view(sizes, keys.strides()).offsets();
  const Dims to = result.view(sizes, result.strides()).offsets();
  for (size_t index = 0; index < to.size(); ++index) {
    for (int64_t step = 0; step < std::ssize(row); ++step)
      row[step] = keys.at(from[index] + step * keys.strides()[dim]).integer();
    const Dims order = rank_keys(method, row, count);
    for (int64_t step = 0; step < count; ++step)
      result.set(to[index] + step * result.strides()[dim], order[step]);
  }
}

void reduce(ScalarOp op, const Dims& dims, const Tensor& x, const Tensor& result) {
  const Dims row = x.view(mapped(dims, [&](int64_t dim) { return x.sizes()[dim]; }),
                          mapped(dims, [&](int64_t dim) { return x.strides()[dim]; }))
                       .offsets();
  const Dims starts = x.view(result.sizes(), x.strides()).offsets();
  const Dims to = result.offsets();
  for (size_t element = 0; element < to.size(); ++element) {
    Scalar total = identity_of(op, x.dtype());
    if (op == ScalarOp::kAdd && is_floating(x.dtype())) {
      long double sum = 0;
      for (const int64_t offset : row) sum += x.at(starts[element] + offset).real();
      total = static_cast<double>(sum);
    } else {
      for (const int64_t offset : row) {
        total = evaluate(op, x.dtype(), x.at(starts[element] + offset), total);
      }
    }
    result.set(to[element], total);
  }
}

void segment_sum(const Tensor& x, const Tensor& bounds, const Tensor& result) {
  const std::vector<Scalar> places = bounds.values();
  const auto rows = [](const Tensor& all, int64_t first, int64_t end) {
    Dims sizes = all.sizes();
    first = std::clamp<int64_t>(first, 0, sizes[0]);
    sizes[0] = std::clamp(end, first, sizes[0]) - first;
    return all.view(sizes, all.strides(), sizes[0] == 0 ? 0 : first * all.strides()[0]);
  };
  for (int64_t run = 0; run < result.sizes()[0]; ++run) {
    reduce(ScalarOp::kAdd, {0}, rows(x, places[run].integer(), places[run + 1].integer()),
           rows(result, run, run + 1));
  }
}

/// `Number` is `double`, or `uint64_t`, which wraps around.
template <class Number>
std::vector<Number> numbers_of(const Tensor& tensor) {
  return mapped(tensor.offsets(), [&](int64_t offset) {
    return std::is_floating_point_v<Number> ? static_cast<Number>(tensor.at(offset).real())
                                            : static_cast<Number>(tensor.at(offset).integer());
  });
}

Scalar as_scalar(double number) { return number; }
Scalar as_scalar(uint64_t number) { return static_cast<int64_t>(number); }

template <class Number>
void matmul(const Tensor& a, const Tensor& b, const Tensor& result) {
  const std::vector<Number> left = numbers_of<Number>(a);
  const std::vector<Number> right = numbers_of<Number>(b);
  const int64_t rows = a.sizes().end()[-2];
  const int64_t depth = a.sizes().back();
  const int64_t columns = b.sizes().back();

  const Dims to = result.offsets();
  for (int64_t row = 0; row * columns < std::ssize(to); ++row) {
    std::vector<Number> sums(columns);
    for (int64_t k = 0; k < depth; ++k) {
      const Number factor = left[row * depth + k];
      const Number* line = &right[(row / rows * depth + k) * columns];
      for (int64_t column = 0; column < columns; ++column) sums[column] += factor * line[column];
    }
    for (int64_t column = 0; column < columns; ++column) {
      result.set(to[row * columns + column], as_scalar(sums[column]));
    }
  }
}

Tensor decode_nibbles(const Tensor& halves, const Tensor& scales) {
  const std::vector<Scalar> bytes = halves.values();
  const std::vector<Scalar> factors = scales.values();
  Dims sizes = halves.sizes();
  sizes.end()[-2] *= 2;
  const Tensor weights = Tensor::empty(DType::kInt32, sizes);
  for (int64_t index = 0; index < weights.numel(); ++index) {
    const int64_t step = index / sizes.back();
    const int64_t column = index % sizes.back();
    const int64_t byte = bytes[(step / 8 * 4 + step % 4) * sizes.back() + column].integer();
    const int64_t half = (step % 8 < 4 ? byte : byte >> 4) & 15;
    weights.set(index, (half - kNibbleZero) *
                           factors[step / kNibbleGroup * sizes.back() + column].integer());
  }
  return weights;
}

void rotate(size_t block, const Tensor& x, const Tensor& result) {
  const std::vector<double> numbers = numbers_of<double>(x);
  const Dims to = result.offsets();
  for (size_t index = 0; index < to.size(); ++index) {
    const size_t own = index % block;
    double sum = 0;
    for (size_t other = 0; other < block; ++other)
      sum += numbers[index - own + other] * (std::popcount(own & other) % 2 == 0 ? 1 : -1);
    result.set(to[index], sum);
  }
}

/// For each tap and then each output, the element of an input's channel that they meet, or -1.
Dims meetings(const Primitive::Window& window, const Tensor& x, const Tensor& weight,
              const Tensor& result) {
  const int64_t taps = part(weight, 2, std::ssize(x.sizes())).numel();
  const int64_t outputs = part(result, 2, std::ssize(x.sizes())).numel();
  Dims places;
  for (int64_t pair = 0; pair < taps * outputs; ++pair) {
    int64_t tap = pair / outputs;
    int64_t output = pair % outputs;
    int64_t place = 0;
    int64_t stride = 1;
    for (size_t dim = x.sizes().size(); dim-- > 2 && place >= 0;) {
      const int64_t position = output % result.sizes()[dim] * window.strides[dim - 2] +
                               tap % weight.sizes()[dim] * window.dilations[dim - 2] -
                               window.before[dim - 2];
      place = position < 0 || position >= x.sizes()[dim] ? -1 : place + position * stride;
      stride *= x.sizes()[dim];
      output /= result.sizes()[dim];
      tap /= weight.sizes()[dim];
    }
    places.push_back(place);
  }
  return places;
}

template <class Number>
void convolve(const Primitive::Window& window, const Tensor& x, const Tensor& weight,
              const Tensor& result) {
  const std::vector<Number> input = numbers_of<Number>(x);
  const std::vector<Number> factors = numbers_of<Number>(weight);
  const Dims places = meetings(window, x, weight, result);
  const int64_t channels = x.sizes()[1];
  const int64_t filters = weight.sizes()[0];
  const int64_t depth = weight.sizes()[1];
  const int64_t taps = weight.numel() / filters / depth;
  const int64_t outputs = std::ssize(places) / taps;
  const int64_t inputs = part(x, 2, std::ssize(x.sizes())).numel();

  const Dims to = result.offsets();
  for (int64_t plane = 0; plane * outputs < std::ssize(to); ++plane) {
    const int64_t filter = plane % filters;
    const int64_t group = filter / (filters / (channels / depth));
    std::vector<Number> sums(outputs);
    for (int64_t k = 0; k < depth * taps; ++k) {
      const Number* line = &input[(plane / filters * channels + group * depth + k / taps) * inputs];
      const int64_t* met = &places[k % taps * outputs];
      const Number factor = factors[filter * depth * taps + k];
      for (int64_t output = 0; output < outputs; ++output)
        sums[output] += factor * (met[output] < 0 ? 0 : line[met[output]]);
    }
    for (int64_t output = 0; output < outputs; ++output)
      result.set(to[plane * outputs + output], as_scalar(sums[output]));
  }
}

}  // namespace

Sym Evaluator::constant(const Tensor& tensor) {
  return Sym(
      {.tracer = this, .dtype = tensor.dtype(), .layout = Layout::of(tensor), .tensor = tensor});
}

Sym Evaluator::seed() {
  if (!seed_) seed_ = next_seed();
  return literal(*seed_);
}

Scalar Evaluator::read(const Sym& tensor) { return tensor_of(tensor).at(0); }

Tensor Evaluator::tensor_of(const Sym& tensor) {
  const Layout& layout = tensor.layout();
  Tensor memory = tensor.storage().tensor;
  if (memory.dtype() != tensor.dtype()) {
    Provenance provenance = memory.provenance;
    for (int64_t* count : {&provenance.storage_offset, &provenance.storage_size})
      *count = *count * size_of(memory.dtype()) / size_of(tensor.dtype());
    memory = memory.reinterpreted(tensor.dtype(), {}, {}, 0, memory.owner());
    memory.provenance = provenance;
  }
  Tensor result = memory.view(pin(layout.sizes), pin(layout.strides), pin(layout.offset));
  result.provenance.is_conjugate = tensor.is_conjugate();
  result.provenance.object = tensor.object;
  return result;
}

Datum Evaluator::datum_of(const Arg& value) {
  return value.to_datum(tensor_of, [](const IntExpr& size) { return pin(size); });
}

void Evaluator::perform(const Primitive& primitive, const std::vector<Sym>& operands,
                        Storage& result) {
  const Tensors inputs = mapped(operands, tensor_of);
  result.tensor = Tensor::empty(result.dtype, pin(result.layout.sizes), pin(result.layout.strides));
  const Tensor& output = result.tensor;

  using enum Primitive::Kind;
  switch (primitive.kind) {
    case kMap: return map(primitive.op, inputs, output);
    case kLiteral: return output.set(0, primitive.literal);
    case kSize: return output.set(0, pin(primitive.size));
    case kIota:
      for (int64_t index = 0; index < output.sizes()[0]; ++index) output.set(index, index);
      return;
    case kCat: return cat(primitive.dims[0], inputs, output);
    case kGather: return gather(primitive, inputs[0], {inputs.begin() + 1, inputs.end()}, output);
    case kReduce: return reduce(primitive.op, primitive.dims, inputs[0], output);
    case kSegmentSum: return segment_sum(inputs[0], inputs[1], output);
    case kMatmul:
      if (inputs.size() == 3)
        return matmul<uint64_t>(inputs[0], decode_nibbles(inputs[1], inputs[2]), output);
      return is_floating(result.dtype) ? matmul<double>(inputs[0], inputs[1], output)
                                       : matmul<uint64_t>(inputs[0], inputs[1], output);
    case kConvolution:
      return (is_floating(result.dtype) ? convolve<double> : convolve<uint64_t>)(primitive.window,
                                                                                 inputs[0],
                                                                                 inputs[1], output);
    case kScan: return scan(primitive.op, primitive.dims[0], inputs[0], output);
    case kRotate: return rotate(pin(primitive.size), inputs[0], output);
    case kFourier: return fourier(primitive, inputs[0], output);
    case kSort: return sort(primitive.method, primitive.dims[0], inputs[0], output);
    case kWrite: return write(primitive, inputs[0], inputs[1], {inputs.begin() + 2, inputs.end()});
  }
}

}  // namespace fuseline::interp
