// Writing to the elements or the slices that a tensor of indices picks, or combining with them.

#include <map>

#include "ops/compose.h"
#include "ops/families/checks.h"
#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

/// The part of `source` that a scatter by `index` reads.
Sym scattered_values(const Sym& x, const Sym& index, const Arg& source) {
  Sym values = source.is<Sym>() ? with_a_dimension(source.tensor())
                                : checked_cast(x.tracer(), source, x.dtype());
  for (int64_t dim = 0; dim < values.rank(); ++dim) {
    require(values.rank() == with_a_dimension(index).rank() &&
                !decide_less(values.size(dim), index.size(dim)),
            "the source must be at least as large as the index");
    values = values.narrow(dim, 0, index.size(dim));
  }
  return values;
}

/// The elements of `self` must be distinct, and apart from the other arguments.
void require_separate_target(const Invocation& call) {
  require_no_repeats(call.arguments[0].tensor());
  require_no_overlap(call.arguments[0],
                     Arg::list({call.arguments.begin() + 1, call.arguments.end()}));
}

template <ScalarOp op>
Sym scatter(const Invocation& call, const Sym& x, int64_t dim, const Sym& index,
            const Arg& source) {
  require_separate_target(call);
  x.wrap(dim);
  require(!source.is<Sym>() || source.tensor().dtype() == x.dtype(),
          "the values must be of dtype {}", name_of(x.dtype()));
  if (!index.layout().is_surely_empty())
    elements(x, dim, index).write(scattered_values(x, index, source), op);
  return x;
}

Sym scatter_by_name(const Invocation& call, const Sym& x, int64_t dim, const Sym& index,
                    const Arg& source, const std::string& name) {
  require(name == "add" || name == "multiply", "reduce must be 'add' or 'multiply'");
  return name == "add" ? scatter<kAdd>(call, x, dim, index, source)
                       : scatter<kMul>(call, x, dim, index, source);
}

Selection whole_slices(const Sym& x, int64_t dim, const Sym& index) {
  return slices(x, dim, index);
}

void require_sizes(const Selection& selection, const Sym& source) {
  require(decide_equal(with_a_dimension(source).sizes(), selection.sizes()),
          "the source must have the sizes {}", to_string(selection.sizes()));
}

void require_equal_ranks(const Sym& x, const Sym& source) {
  require(source.rank() == x.rank(), "the source must have {} dimensions", x.rank());
}

Sym write_slices(const Sym& x, int64_t dim, const Sym& index, const Sym& source, ScalarOp op) {
  const Selection selection = slices(x, dim, index);
  require_sizes(selection, source);
  selection.write(source, op);
  return x;
}

Sym index_copy(const Invocation& call, const Sym& x, int64_t dim, const Sym& index,
               const Sym& source) {
  require_separate_target(call);
  return write_slices(x, dim, as_long_index(index), source, kCast);
}

Sym index_add(const Invocation& call, const Sym& x, int64_t dim, const Sym& index,
              const Sym& source, const Sym& alpha) {
  require_separate_target(call);
  require_equal_ranks(x, source);
  const Sym wide = source.widened();
  return write_slices(
      x, dim, index,
      scaled(wide, fitting(alpha, source.dtype()).to(wide.dtype())).to(source.dtype()), kAdd);
}

Sym index_fill(const Invocation& call, const Sym& x, int64_t dim, const Sym& index,
               const Arg& value) {
  const Sym filling = fill_value(x, value);
  require_no_overlap(call.arguments[0], call.arguments[2]);
  slices(x, dim, as_long_index(index), true).write(filling);
  return x;
}

ScalarOp reduction_named(const std::string& name) {
  static const std::map<std::string, ScalarOp> reductions = {
      {"sum", kAdd},      {"mean", kAdd},    {"prod", kMul},   {"amax", kMaximum},
      {"amin", kMinimum}, {"max", kMaximum}, {"min", kMinimum}};
  require(reductions.contains(name), "there is no reduction '{}'", name);
  return reductions.at(name);
}

/// Reduces `values` into what `select` picks of `x`. The elements that it does not pick stay.
Sym reduce_into(const Sym& x, Selection (*select)(const Sym&, int64_t, const Sym&), int64_t dim,
                const Sym& index, const Sym& values, const std::string& name, bool include_self) {
  const ScalarOp op = reduction_named(name);
  require(values.dtype() == x.dtype(), "the values must be of dtype {}", name_of(x.dtype()));
  // Values with gaps may lie in `x`.
  const Sym source = values.copy(x.dtype(), Layout::row_major(values.sizes()));
  const Selection selection = select(x, dim, index);
  const Sym counts =
      x.tracer().literal(int64_t{include_self}).copy(DType::kInt64, Layout::row_major(x.sizes()));
  if (name == "mean") select(counts, dim, index).write(counts.like(1), kAdd);
  if (!include_self) selection.write(x.like(identity_of(op, x.dtype())));
  selection.write(source, op);
  if (name != "mean") return x;

  const Sym divisor = larger(counts, 1);
  return write(x, aten(is_floating(x.dtype()) ? "div" : "floor_divide", x, divisor));
}

Sym scatter_reduce(const Invocation& call, const Sym& x, int64_t dim, const Sym& index,
                   const Sym& source, const std::string& name, bool include_self) {
  require_separate_target(call);
  reduction_named(name);
  require(x.dtype() != DType::kBool || name != "mean", "there is no mean of bools");
  x.wrap(dim);
  require(source.dtype() == x.dtype(), "the values must be of dtype {}", name_of(x.dtype()));
  if (index.layout().is_surely_empty()) return x;
  return reduce_into(x, elements, dim, index, scattered_values(x, index, source), name,
                     include_self);
}

Sym index_reduce(const Invocation& call, const Sym& x, int64_t dim, const Sym& index,
                 const Sym& source, const std::string& name, bool include_self) {
  require_separate_target(call);
  require(x.dtype() != DType::kBool || (x.rank() > 1 && name != "mean"),
          "it is not defined for bool");
  require(name != "sum" && name != "max" && name != "min", "there is no reduction '{}'", name);
  require_equal_ranks(x, source);
  require_sizes(slices(x, dim, index), source);
  return reduce_into(x, whole_slices, dim, index, source, name, include_self);
}

/// Writes by positions in row-major order.
Sym put(const Invocation& call, const Sym& x, const Sym& index, const Sym& source,
        bool accumulate) {
  require_separate_target(call);
  require(decide_equal(index.layout().numel(), source.layout().numel()),
          "the index and the source must have as many elements");
  const Sym flat = flattened(x);
  advanced(flat, {0}, {flattened(as_long_index(index))}, true)
      .write(flattened(source), accumulate ? kAdd : kCast);
  return flat.shares_storage(x) ? x : write(x, flat.reshape(x.sizes()));
}

/// The number of true elements before one says which element of `source` it takes.
Sym masked_scatter(const Sym& x, const Sym& mask, const Sym& source) {
  require(mask.dtype() == DType::kBool, "the mask must be a bool tensor");
  require(source.dtype() == x.dtype(), "the source must be of dtype {}", name_of(x.dtype()));
  const Shape sizes = broadcast_sizes(x.sizes(), mask.sizes());

  // Where the mask is the same for a whole row, as for a token's embedding, rows are counted.
  Sym rows = mask.expand(sizes);
  Sym within = x.tracer().literal(0);
  IntExpr width = 1;
  if (rows.rank() > 0 && rows.layout().strides.back() == 0 && !rows.layout().is_surely_empty()) {
    width = rows.size(-1);
    within = positions(rows, -1);
    rows = rows.narrow(-1, 0, 1);
  }
  const Sym taken =
      aten("cumsum", flattened(rows), 0).reshape(rows.sizes()) * x.tracer().size(width);
  const Sym available = x.tracer().size(source.layout().numel());
  const Sym is_taken =
      checked(rows, taken > available, "the mask takes more elements than the source has");
  if (source.layout().is_empty()) return where(is_taken, 0, x).contiguous();
  const Sym places = where(is_taken, taken - x.tracer().size(width) + within, 0);
  return where(is_taken, pick(flattened(source), 0, places), x).contiguous();
}

void add_element_writes(Table& table) {
  table.add(
      "aten::scatter_.src(Tensor(a!) self, int dim, Tensor index, Tensor src) -> Tensor(a!) "
      "aten::scatter_.value(Tensor(a!) self, int dim, Tensor index, Scalar value) -> Tensor(a!)",
      scatter<kCast>);
  table.add(
      "aten::scatter_.reduce(Tensor(a!) self, int dim, Tensor index, Tensor src, *, str reduce) "
      "-> Tensor(a!) "
      "aten::scatter_.value_reduce(Tensor(a!) self, int dim, Tensor index, Scalar value, *, "
      "str reduce) -> Tensor(a!)",
      scatter_by_name);
  table.add("aten::scatter_add_(Tensor(a!) self, int dim, Tensor index, Tensor src) -> Tensor(a!)",
            scatter<kAdd>);
  table.add(
      "aten::scatter_reduce_.two(Tensor(a!) self, int dim, Tensor index, Tensor src, str reduce, "
      "*, bool include_self=True) -> Tensor(a!)",
      scatter_reduce);
  table.add(
      "aten::put_(Tensor(a!) self, Tensor index, Tensor source, bool accumulate=False) -> "
      "Tensor(a!)",
      put);
  table.add("aten::masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor",
            masked_scatter);
  table.add_in_place("aten::masked_scatter");
}

void add_slice_writes(Table& table) {
  table.add(
      "aten::index_copy_(Tensor(a!) self, int dim, Tensor index, Tensor source) -> Tensor(a!)",
      index_copy);
  table.add(
      "aten::index_add_(Tensor(a!) self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) "
      "-> Tensor(a!)",
      index_add);
  table.add(
      "aten::index_reduce_(Tensor(a!) self, int dim, Tensor index, Tensor source, str reduce, *, "
      "bool include_self=True) -> Tensor(a!)",
      index_reduce);
  table.add(
      "aten::index_fill_.int_Scalar(Tensor(a!) self, int dim, Tensor index, Scalar value) -> "
      "Tensor(a!) "
      "aten::index_fill_.int_Tensor(Tensor(a!) self, int dim, Tensor index, Tensor value) -> "
      "Tensor(a!)",
      index_fill);
}

}  // namespace

void add_scatters(Table& table) {
  add_element_writes(table);
  add_slice_writes(table);
  for (const char* name : {"aten::index_fill_", "aten::put_"}) table.add_on_a_copy(name, false);
  for (const char* name : {"aten::scatter_", "aten::scatter_add_", "aten::scatter_reduce_",
                           "aten::index_copy_", "aten::index_add_", "aten::index_reduce_"})
    table.add_on_a_copy(name, true);
}

}  // namespace fuseline::ops
