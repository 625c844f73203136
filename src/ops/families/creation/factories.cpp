// Operators that make a tensor from numbers: filled ones, ranges and the identity.

#include "ops/families/creation/factories.h"

#include <cmath>

#include "ops/families/checks.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

using MemoryFormat = std::optional<int64_t>;

Sym filled(Tracer& tracer, const Layout& layout, const Arg& value, DType dtype) {
  require(!value.is<Sym>() || value.tensor().rank() == 0, "the value must have no dimensions");
  return cast_for_filling(tracer, value, dtype, layout).copy(dtype, layout);
}

Sym filled_with(Tracer& tracer, const Shape& sizes, const Arg& value, FactoryOptions options) {
  return filled(tracer, Layout::row_major(sizes), value,
                options.dtype.value_or(result_type({value}, tracer.default_float)));
}

Sym full_like(const Sym& x, const Arg& value, FactoryOptions options, MemoryFormat format) {
  return filled(x.tracer(), formatted(x.layout(), format), value,
                options.dtype.value_or(x.dtype()));
}

Sym new_full(const Sym& x, const Shape& sizes, const Arg& value, FactoryOptions options) {
  return filled_with(x.tracer(), sizes, value, {options.dtype.value_or(x.dtype())});
}

/// `zeros`, `zeros_like` and `new_zeros`, and the like.
template <int value>
void add_filled_with(Table& table, const std::string& name, const std::string& plain) {
  table.add(plain, [](Tracer& tracer, const Shape& sizes, FactoryOptions options) {
    return filled_with(tracer, sizes, double{value}, options);
  });
  table.add(factory(name + "_like", "Tensor self", true),
            [](const Sym& x, FactoryOptions options, MemoryFormat format) {
              return full_like(x, double{value}, options, format);
            });
  table.add(factory("new_" + name, "Tensor self, SymInt[] size"),
            [](const Sym& x, const Shape& sizes, FactoryOptions options) {
              return new_full(x, sizes, double{value}, options);
            });
}

IntExpr count_steps(const Arg& start, const Arg& end, const Arg& step) {
  const double stride = step.number().real();
  require(stride != 0, "the step cannot be zero");
  if (!start.is<Real>() && !end.is<Real>() && !step.is<Real>()) {
    const IntExpr distance = (end.integer() - start.integer()) * (stride > 0 ? 1 : -1);
    require(!decide_less(distance, 0), "the step leads away from the end");
    return -floor_div(-distance, std::abs(step.number().integer()));
  }
  const double count = (end.number().real() - start.number().real()) / stride;
  require(count >= 0 && count <= kMaxElements, "the step does not lead to the end");
  return static_cast<int64_t>(std::ceil(count));
}

Sym arange(Tracer& tracer, const Arg& start, const Arg& end, const Arg& step,
           FactoryOptions options) {
  const DType dtype = options.dtype.value_or(result_type({start, end, step}, tracer.default_float));
  require(dtype != DType::kBool, "it is not defined for bool");
  require(is_floating(dtype) || !step.is<Real>() || std::isfinite(step.number().real()),
          "a step between integers must be finite");
  const DType wide = is_floating(dtype) ? DType::kFloat64 : DType::kInt64;
  const auto whole = [&](const Arg& bound) {
    return dtype == DType::kInt64 && bound.is<Real>() ? Arg(bound.number().integer()) : bound;
  };
  require((!start.is<Real>() && !end.is<Real>()) ||
              (end.number().real() - start.number().real()) * step.number().real() >= 0,
          "the step leads away from the end");
  const Sym index = tracer.iota(count_steps(whole(start), whole(end), whole(step))).to(wide);
  return (start.as_tensor(tracer).to(wide) + step.as_tensor(tracer).to(wide) * index).to(dtype);
}

/// Each half counts from its own end, so that both ends are exact.
Sym linspace(const Sym& first, const Sym& last, const IntExpr& steps, FactoryOptions options) {
  require(first.rank() == 0 && last.rank() == 0, "the ends must have no dimensions");
  Tracer& tracer = first.tracer();
  const DType dtype = options.dtype.value_or(tracer.default_float);
  const Sym index = tracer.iota(steps).to(DType::kFloat64);
  const auto end_point = [&](const Sym& given) {
    return (steps == 0 ? given : fitting(given, dtype)).to(dtype).to(DType::kFloat64);
  };
  const Sym start = end_point(first);
  if (steps == 1) return start.copy(dtype, Layout::row_major({1}));
  require_kernel(dtype != DType::kBool || decide_less(steps, 2), dtype);
  const Sym end = end_point(last);
  const auto real = [&](const IntExpr& count) { return tracer.size(count).to(DType::kFloat64); };
  const Sym step = (end - start) / real(max(steps - 1, 1));
  return where(index < real(max(floor_div(steps, 2), 1)), start + step * index,
               end - step * (real(steps - 1) - index))
      .to(dtype);
}

Sym eye(Tracer& tracer, const IntExpr& rows, const IntExpr& columns, FactoryOptions options) {
  return equal(tracer.iota(rows).unsqueeze(1), tracer.iota(columns))
      .to(options.dtype.value_or(tracer.default_float));
}

}  // namespace

Sym cast_for_filling(Tracer& tracer, const Arg& value, DType dtype, const Layout& layout) {
  if (is_half(dtype) && layout.numel() == 1) return value.as_tensor(tracer).to(dtype);
  return checked_cast(tracer, value, dtype);
}

std::string factory(std::string_view name, std::string_view arguments, bool with_format) {
  return fmt::format(
      "aten::{}({}, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
      "bool? pin_memory=None{}) -> Tensor ",
      name, arguments, with_format ? ", MemoryFormat? memory_format=None" : "");
}

std::string of_integers(std::string schema) {
  constexpr std::string_view kNoDefault = "dtype=None";
  return schema.replace(schema.find(kNoDefault), kNoDefault.size(), "dtype=4");
}

std::string between_ends(std::string_view name, std::string_view more) {
  std::string schemas;
  for (const std::string start : {"Scalar", "Tensor"}) {
    for (const std::string end : {"Scalar", "Tensor"}) {
      const std::string overload = start == "Scalar" && end == start ? "" : "." + start + "_" + end;
      schemas += factory(std::string(name) + overload,
                         fmt::format("{} start, {} end, int steps{}", start, end, more));
    }
  }
  return schemas;
}

void add_factories(Table& table) {
  table.add(factory("full", "SymInt[] size, Scalar fill_value"), filled_with);
  table.add(factory("full_like", "Tensor self, Scalar fill_value", true), full_like);
  table.add(factory("new_full", "Tensor self, SymInt[] size, Scalar fill_value"), new_full);
  add_filled_with<0>(table, "zeros", factory("zeros", "SymInt[] size"));
  add_filled_with<1>(table, "ones", factory("ones", "SymInt[] size"));
  add_filled_with<0>(table, "empty", "");
  table.add(factory("empty.memory_format", "SymInt[] size", true),
            [](Tracer& tracer, const Shape& sizes, FactoryOptions options, MemoryFormat format) {
              require(format != kPreserveFormat, "there is no memory format to preserve");
              return full_like(filled_with(tracer, sizes, 0.0, options), 0.0, options, format);
            });
  table.add(factory("scalar_tensor", "Scalar s"),
            [](Tracer& tracer, const Arg& value, FactoryOptions options) {
              return filled(tracer, {}, value, options.dtype.value_or(tracer.default_float));
            });
  table.add(
      "aten::fill.Scalar(Tensor self, Scalar value) -> Tensor "
      "aten::fill.Tensor(Tensor self, Tensor value) -> Tensor",
      [](const Sym& x, const Arg& value) { return full_like(x, value, {}, {}); });

  table.add(factory("arange", "Scalar end"),
            [](Tracer& tracer, const Arg& end, FactoryOptions options) {
              return arange(tracer, int64_t{0}, end, int64_t{1}, options);
            });
  table.add(factory("arange.start", "Scalar start, Scalar end"),
            [](Tracer& tracer, const Arg& start, const Arg& end, FactoryOptions options) {
              return arange(tracer, start, end, int64_t{1}, options);
            });
  table.add(factory("arange.start_step", "Scalar start, Scalar end, Scalar step=1"), arange);
  table.add(between_ends("linspace"), linspace);

  table.add(factory("eye", "SymInt n"),
            [](Tracer& tracer, const IntExpr& size, FactoryOptions options) {
              return eye(tracer, size, size, options);
            });
  table.add(factory("eye.m", "SymInt n, SymInt m"), eye);
}

}  // namespace fuseline::ops
