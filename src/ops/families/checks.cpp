#include "ops/families/checks.h"

#include <bit>
#include <cmath>

namespace fuseline::ops {
namespace {

/// The least and the greatest number of dtype `from` that the integer dtype `to` takes.
std::pair<int64_t, int64_t> integer_range(DType from, DType to) {
  const int64_t highest = Scalar::highest(to).integer();
  const bool wraps = is_unsigned(to) && !is_floating(from);
  return {wraps ? -highest : Scalar::lowest(to).integer(), highest};
}

bool fits(const Scalar& value, DType dtype) {
  const double real = value.real();
  if (is_floating(dtype)) return !std::isfinite(real) || std::abs(real) <= largest_finite(dtype);
  const auto [lowest, highest] = integer_range(value.dtype(), dtype);
  if (is_floating(value.dtype()))
    return real >= static_cast<double>(lowest) && real <= static_cast<double>(highest);
  return value.integer() >= lowest && value.integer() <= highest;
}

/// Whether `to` holds every value of `from`, perhaps rounded.
bool holds_all(DType from, DType to) {
  if (is_floating(from)) return is_floating(to) && largest_finite(from) <= largest_finite(to);
  return fits(Scalar::lowest(from), to) && fits(Scalar::highest(from), to);
}

/// How many elements after that of `a` the storage of `b` starts, if the two may overlap.
std::optional<int64_t> distance_between(const Sym& a, const Sym& b) {
  if (a.shares_storage(b)) return 0;
  // The interpreter gives each input a storage of its own, wherever it lies.
  if (!a.tracer().has_data() || a.dtype() != b.dtype()) return std::nullopt;
  const auto address = [](const Sym& x) {
    return std::bit_cast<intptr_t>(x.storage().tensor.data());
  };
  return (address(b) - address(a)) / static_cast<int64_t>(size_of(a.dtype()));
}

enum class Overlap : uint8_t { kUnseen, kPartial, kFull };

/// Like eager, this looks only at tensors without gaps.
Overlap overlap_of(const Sym& first, const Sym& second) {
  if (is_complex(first.dtype()) || is_complex(second.dtype()))
    return overlap_of(first.stored(), second.stored());
  const std::optional<int64_t> distance = distance_between(first, second);
  const Layout& a = first.layout();
  const Layout& b = second.layout();
  if (!distance || !a.dense_order() || !b.dense_order()) return Overlap::kUnseen;
  if (*distance == 0 && a == b && has_data_size(a.sizes)) return Overlap::kFull;
  if (a.is_empty() || b.is_empty()) return Overlap::kUnseen;
  const IntExpr start = b.offset + *distance;
  if (decide_equal(a.offset, start) && decide_equal(a.numel(), b.numel()) &&
      decide_equal(a.strides, b.strides))
    return Overlap::kFull;
  const bool meets =
      decide_less(a.offset, start + b.numel()) && decide_less(start, a.offset + a.numel());
  return meets ? Overlap::kPartial : Overlap::kUnseen;
}

}  // namespace

void require_kernel(bool has_kernel, DType dtype) {
  require(has_kernel, "it is not defined for {}", name_of(dtype));
}

double largest_finite(DType dtype) {
  const uint64_t bits = Scalar::highest(dtype).bits() - 1;
  return Scalar::load(dtype, &bits).real();
}

Sym within(const Sym& x, double low, double high, const std::string& complaint) {
  if (const std::optional<Scalar>& known = x.literal()) {
    require(known->real() >= low && known->real() <= high, "{}", complaint);
    return x;
  }
  const Sym wide = x.widened();
  return checked(x, !((wide >= low) & (wide <= high)), complaint);
}

Sym fitting(const Sym& number, DType dtype) {
  if (is_complex(number.dtype()) && dtype != DType::kBool) {
    require<Unsupported>(is_complex(dtype), "a complex number would become {}", name_of(dtype));
    return number;
  }
  dtype = real_dtype(dtype);
  if (dtype == DType::kBool || holds_all(number.dtype(), dtype)) return number;
  const auto complaint = [&](std::string_view what) {
    return fmt::format("{} cannot be converted to {} without overflow", what, name_of(dtype));
  };
  if (const std::optional<Scalar>& known = number.literal()) {
    require(fits(*known, dtype), "{}", complaint(known->str()));
    return number;
  }

  const Sym wide = number.to(DType::kFloat64);
  const auto is_outside = [&] {
    if (is_floating(dtype)) return (abs(wide) > largest_finite(dtype)) & (abs(wide) < INFINITY);
    const auto [lowest, highest] = integer_range(number.dtype(), dtype);
    return !((wide >= Scalar(lowest)) & (wide <= Scalar(highest)));
  };
  return checked(number, is_outside(), complaint("the number"));
}

Sym fill_value(const Sym& x, const Arg& value) {
  if (!value.is<Sym>()) return checked_cast(x.tracer(), value, x.dtype());
  require(value.tensor().rank() == 0, "the value must have no dimensions");
  return fitting(value.tensor(), x.dtype()).to(x.dtype());
}

Shape exactly(const Arg& given, int64_t count, std::string_view what) {
  if (!given.is_sequence()) return Shape(count, given.integer());
  require(std::ssize(given.items()) == count, "the {} needs {} numbers", what, count);
  return mapped(given.items(), [](const Arg& item) { return item.integer(); });
}

void require_no_partial_overlap(const Sym& target, const Sym& source) {
  require(overlap_of(target, source) != Overlap::kPartial,
          "an operand shares part of its memory with the written tensor; clone it first");
}

void require_no_overlap(const Arg& target, const Arg& operands) {
  const auto overlaps = [&](const Arg& operand) {
    return operand.is<Sym>() && (&operand.tensor() == &target.tensor() ||
                                 overlap_of(target.tensor(), operand.tensor()) != Overlap::kUnseen);
  };
  require(!operands.any_leaf(overlaps),
          "an operand shares its memory with the written tensor; clone it first");
}

}  // namespace fuseline::ops
