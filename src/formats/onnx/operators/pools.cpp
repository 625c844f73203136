// Pools. Those that ATen has go to its own operators, and the others reduce a view of windows.

#include "formats/onnx/operators/windows.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

class Pool {
 public:
  explicit Pool(Operation& op)
      : x_(op.input(0)),
        window_(op, x_, Term(op.integers("kernel_shape")).items),
        count_(std::ssize(window_.taps)),
        rounds_up_(op.flag("ceil_mode") && window_.padding == Window::Padding::kGiven) {}

  Term maximum(bool with_indices) const {
    if (!is_like_aten()) {
      require<Unsupported>(!with_indices,
                           "its indices need floats, and even pads of at most half the kernel");
      const Term lowest = number_in(Tensor::from(x_.dtype(), {}, {Scalar::lowest(x_.dtype())}));
      return aten("amax", windows(pad(x_, window_.before, window_.after, lowest), lowest),
                  tap_axes());
    }
    const Term result =
        aten(fmt::format("max_pool{}d{}", count_, with_indices ? "_with_indices" : ""), x_,
             window_.taps, window_.strides, window_.before, window_.dilations, rounds_up_);
    if (!with_indices) return result;

    // ATen counts within each plane, and ONNX through the whole tensor.
    const Terms planes = joined(sizes_of(x_, 0, 2), Terms(count_, 1));
    const Term starts = reshape(arange(0, product(planes)), planes) * product(sizes_of(x_, 2));
    return Terms{result.items[0], result.items[1].knowing(DType::kInt64, count_ + 2) + starts};
  }

  Term average(bool counts_padding) const {
    if (is_like_aten() && window_.dilations == Dims(count_, 1)) {
      return aten(fmt::format("avg_pool{}d", count_), x_, window_.taps, window_.strides,
                  window_.before, rounds_up_, counts_padding);
    }
    // ONNX's tests then count what lies past the padding, and its other pools and runtimes do not.
    require<Unsupported>(!counts_padding || !rounds_up_ || window_.dilations == Dims(count_, 1),
                         "its result is ambiguous with dilations, ceil_mode and count_include_pad");
    const Term ones = full(joined({1, 1}, sizes_of(x_, 2)), 1, x_.dtype());
    return total(x_) / total(ones, counts_padding ? 1 : 0);
  }

  Term total(const Term& x, int fill = 0) const {
    return aten("sum", windows(pad(x, window_.before, window_.after, fill), 0), tap_axes());
  }

 private:
  bool is_like_aten() const {
    const auto is_narrow = [&](int64_t axis) {
      return window_.before[axis].integer().value_or(0) <=
             window_.taps[axis].integer().value_or(0) / 2;
    };
    return is_floating(x_.dtype()) && count_ <= 3 && window_.is_even() &&
           all_of(count_from(0, count_), is_narrow);
  }

  Dims tap_axes() const { return count_from(-count_, 0); }

  /// The taps of each output of `padded`, as further dimensions. `fill` stands past its end.
  Term windows(Term padded, const Term& fill) const {
    if (rounds_up_) {
      const auto overhang = [&](int64_t axis) {
        // No window starts within the padding at the end.
        const int64_t stride = window_.strides[axis];
        const Term length = size(padded, axis + 2);
        const Term last = least(ceildiv(length - window_.span(axis), stride),
                                floordiv(length - window_.after[axis] - 1, stride));
        return last * stride + window_.span(axis) - length;
      };
      padded = pad(padded, Terms(count_, 0), mapped(count_from(0, count_), overhang), fill);
    }
    for (int64_t axis = 0; axis < count_; ++axis) {
      padded = aten("unfold", padded, axis + 2, window_.span(axis), window_.strides[axis]);
      padded = aten("slice", padded, -1, 0, INT64_MAX, window_.dilations[axis]);
    }
    return padded;
  }

  Term x_;
  Window window_;
  int64_t count_;
  bool rounds_up_;
};

Term max_pool(Operation& op) {
  const bool is_by_column = op.flag("storage_order");
  require<Unsupported>(!is_by_column || !op.has_output(1), "its storage_order is not supported");
  return Pool(op).maximum(op.has_output(1));
}

Term lp_pool(Operation& op) {
  const auto p = static_cast<double>(op.integer("p", 2));
  return aten("pow", Pool(op).total(aten("pow", aten("abs", op.input(0)), p)), 1 / p);
}

Dims spatial_axes(Operation& op) { return count_from(op.input(0).wrap(2), op.input(0).rank()); }

}  // namespace

void add_pools(Translations& table) {
  constexpr int kTraits = Translations::kKeepsType | Translations::kWidens;
  table.add("MaxPool", max_pool, Translations::kKeepsType);
  table.add(
      "AveragePool", [](Operation& op) { return Pool(op).average(op.flag("count_include_pad")); },
      kTraits);
  table.add("LpPool", lp_pool, kTraits);
  table.add("GlobalAveragePool",
            [](Operation& op) { return aten("mean", op.input(0), spatial_axes(op), true); });
  table.add("GlobalMaxPool",
            [](Operation& op) { return aten("amax", op.input(0), spatial_axes(op), true); });
  table.add("GlobalLpPool", [](Operation& op) {
    return aten("linalg_vector_norm", op.input(0), op.integer("p", 2), spatial_axes(op), true);
  });
}

}  // namespace fuseline::onnx
