// Conversions of dtype and memory format, and the writes that are not element-wise operators.

#include "ops/families/creation/factories.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

using MemoryFormat = std::optional<int64_t>;

// ATen's numbers for the other memory formats.
constexpr int64_t kContiguous = 0;
constexpr int64_t kChannelsLast = 2;
constexpr int64_t kChannelsLast3d = 3;

bool has_format(const Sym& x, int64_t format) {
  const Layout wanted = formatted(x.layout(), format);
  return x.layout().dense_order() == wanted.dense_order() ||
         (!has_data_size(x.sizes()) && x.layout().is_empty());
}

/// Where nothing changes, the result is the very object `self`.
Arg convert(const Arg& self, std::optional<DType> requested, bool /*non_blocking*/, bool copy,
            MemoryFormat format) {
  const Sym& x = self.tensor();
  const DType dtype = requested.value_or(x.dtype());
  // Eager goes by what the strides suggest here, and does not ask whether they leave gaps.
  const Layout layout = formatted(x.layout(), format);
  const bool looks_row_major = suggested_layout({x}, Shape(x.rank(), 2)).is_row_major();
  const bool suits = format.value_or(kPreserveFormat) == kPreserveFormat ||
                     (format == kContiguous) == looks_row_major;
  return !copy && dtype == x.dtype() && suits ? self : Arg(x.copy(dtype, layout));
}

Sym copy_into(const Sym& target, const Sym& source) {
  require_no_partial_overlap(target, source);
  return write(target, source);
}

/// Unlike other writes, that of a number takes a tensor whose elements share their memory.
Sym fill_with(const Sym& target, const Arg& value) {
  require(!value.is<Sym>() || value.tensor().rank() == 0, "the value must have no dimensions");
  return write(value.is<Sym>() ? target : without_repeats(target),
               cast_for_filling(target.tracer(), value, target.dtype(), target.layout()));
}

}  // namespace

Layout formatted(const Layout& layout, std::optional<int64_t> memory_format) {
  const int64_t format = memory_format.value_or(kPreserveFormat);
  if (format == kPreserveFormat) return preserved_layout(layout);
  if (format == kContiguous) return Layout::row_major(layout.sizes);
  require((format == kChannelsLast && layout.rank() == 4) ||
              (format == kChannelsLast3d && layout.rank() == 5),
          "the memory format {} does not suit {} dimensions", format, layout.rank());
  return Layout::channels_last(layout.sizes);
}

Sym without_repeats(Sym x) {
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    if (x.layout().strides[dim] == 0 && !is_data_size(x.size(dim)) && !decide_equal(x.size(dim), 0))
      x = x.narrow(dim, 0, 1);
  }
  return x;
}

void require_no_repeats(const Sym& target) {
  for (int64_t dim = 0; dim < target.rank(); ++dim) {
    require(target.layout().strides[dim] != 0 || !decide_less(1, target.size(dim)) ||
                target.layout().is_empty(),
            "several elements of the written tensor share their memory; clone it first");
  }
}

Sym write(const Sym& target, const Sym& value) {
  require_no_repeats(target);
  const Sym source = value.copy(target.dtype(), preserved_layout(target.layout()));
  target.tracer().emit({Primitive::Kind::kWrite}, {target, source}, target.dtype(), {});
  return target;
}

void add_copies(Table& table) {
  table.add("aten::clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor",
            [](const Arg& x, MemoryFormat format) { return convert(x, {}, false, true, format); });
  table.add(unary("lift_fresh_copy"),
            [](const Arg& x) { return convert(x, {}, false, true, kContiguous); });
  table.add("aten::contiguous(Tensor(a) self, *, MemoryFormat memory_format=0) -> Tensor(a)",
            [](const Arg& x, int64_t format) {
              const bool preserves = format == kPreserveFormat;
              if (has_format(x.tensor(), preserves ? kContiguous : format)) return x;
              require(!preserves, "it needs a memory format other than preserve_format");
              return convert(x, {}, false, true, format);
            });

  table.add(
      "aten::to.dtype(Tensor(a) self, ScalarType dtype, bool non_blocking=False, bool copy=False, "
      "MemoryFormat? memory_format=None) -> Tensor(a)",
      convert);
  table.add(
      "aten::to.device(Tensor(a) self, Device device, ScalarType dtype, bool non_blocking=False, "
      "bool copy=False, MemoryFormat? memory_format=None) -> Tensor(a)",
      [](const Arg& x, const Device&, DType dtype, bool, bool copy, MemoryFormat format) {
        return convert(x, dtype, false, copy, format);
      });
  table.add(
      "aten::to.other(Tensor(a) self, Tensor other, bool non_blocking=False, bool copy=False, "
      "MemoryFormat? memory_format=None) -> Tensor(a)",
      [](const Arg& x, const Sym& other, bool, bool copy, MemoryFormat format) {
        return convert(x, other.dtype(), false, copy, format);
      });
  table.add(
      "aten::to.dtype_layout(Tensor(a) self, *, ScalarType? dtype=None, Layout? layout=None, "
      "Device? device=None, bool? pin_memory=None, bool non_blocking=False, bool copy=False, "
      "MemoryFormat? memory_format=None) -> Tensor(a)",
      [](const Arg& x, FactoryOptions options, bool, bool copy, MemoryFormat format) {
        return convert(x, options.dtype, false, copy, format);
      });
  table.add(
      "aten::to.prim_Device(Tensor(a) self, Device? device, int? dtype=None, "
      "bool non_blocking=False, bool copy=False) -> Tensor(a|b)",
      [](const Arg& x, const std::optional<Device>&, std::optional<DType> dtype, bool, bool copy) {
        return convert(x, dtype, false, copy, {});
      });
  table.add(
      "aten::_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, "
      "Device? device=None, bool? pin_memory=None, bool non_blocking=False, "
      "MemoryFormat? memory_format=None) -> Tensor",
      [](const Arg& x, FactoryOptions options, bool, MemoryFormat format) {
        return convert(x, options.dtype, false, true, format);
      });
  table.add(
      "aten::type_as(Tensor self, Tensor other) -> Tensor",
      [](const Arg& x, const Sym& other) { return convert(x, other.dtype(), false, false, {}); },
      kMayAlias);

  table.add("aten::copy_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
            copy_into);
  table.add("aten::zero_(Tensor(a!) self) -> Tensor(a!)",
            [](const Sym& x) { return fill_with(x, false); });
  table.add(
      "aten::fill_.Scalar(Tensor(a!) self, Scalar value) -> Tensor(a!) "
      "aten::fill_.Tensor(Tensor(a!) self, Tensor value) -> Tensor(a!)",
      fill_with);
}

}  // namespace fuseline::ops
