// TorchScript's questions about a tensor and about its own modes, and its ways between tensors and
// nested lists.

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

const Sym& with_dimensions(const Sym& x) {
  require(x.rank() > 0, "the tensor has no dimensions");
  return x;
}

Arg as_list(const Shape& shape) { return Arg::list({shape.begin(), shape.end()}); }

bool is_contiguous(const Sym& x, int64_t format) {
  // ATen's numbers for the channels-last formats are two less than their ranks.
  const bool is_plain = format < 2;
  if (is_plain ? x.layout().is_empty() : x.rank() != format + 2) return is_plain;
  const Shape wanted = formatted(x.layout(), is_plain ? 0 : format).strides;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    if (!decide_equal(x.layout().strides[dim], wanted[dim]) && !decide_equal(x.size(dim), 1))
      return false;
  }
  return true;
}

Arg to_list(const Sym& x, int64_t rank) {
  require<ExecutionError>(x.rank() == rank, "the annotation has {} dimensions, and the tensor {}",
                          rank, x.rank());
  if (rank == 0) return x.tracer().read(x);
  std::vector<Arg> items;
  for (int64_t index = 0; index < pin(x.size(0)); ++index)
    items.push_back(to_list(x.narrow(0, index, 1).drop({0}), rank - 1));
  return Arg::list(std::move(items));
}

void collect_numbers(const Arg& data, const Dims& sizes, size_t dim, std::vector<Arg>& numbers) {
  if (dim == sizes.size()) return numbers.push_back(data);
  require<ExecutionError>(std::ssize(data.items()) == sizes[dim],
                          "expected {} items in dimension {}, but found {}", sizes[dim], dim,
                          data.items().size());
  for (const Arg& item : data.items()) collect_numbers(item, sizes, dim + 1, numbers);
}

Sym from_numbers(Invocation& call, const Arg& data, std::optional<DType> given,
                 const std::optional<Device>& /*device*/) {
  Dims sizes;
  for (const Arg* level = &data; level && level->is_sequence();) {
    sizes.push_back(std::ssize(level->items()));
    level = level->items().empty() ? nullptr : &level->items().front();
  }
  std::vector<Arg> numbers;
  collect_numbers(data, sizes, 0, numbers);

  // An empty list has only its declared type.
  Type type = numbers.empty() ? call.node.inputs().at(0)->type : numbers.front().type();
  while (type.is(Type::Kind::kList)) type = Type(type.element());
  DType dtype = type.is(Type::Kind::kInt) ? DType::kInt64 : call.tracer.default_float;
  dtype = given.value_or(type.is(Type::Kind::kBool) ? DType::kBool : dtype);
  const bool wants_gradient = call.arguments.size() > 3 && call.arguments[3].integer() != 0;
  require(!wants_gradient || is_floating(dtype), "only a tensor of floats can require gradients");

  const Layout layout = Layout::row_major({sizes.begin(), sizes.end()});
  if (data.is_constant() && numbers.size() != 1) {
    const auto values = mapped(numbers, [](const Arg& number) { return number.number(); });
    return call.tracer.constant(Tensor::from(dtype, sizes, values)).copy(dtype, layout);
  }
  // TorchScript gives a lone float the default dtype first.
  if (data.is<Real>())
    return checked_cast(call.tracer, data, call.tracer.default_float).copy(dtype, layout);
  const auto parts = mapped(numbers, [&](const Arg& number) {
    return number.as_tensor(call.tracer).to(dtype).unsqueeze(0);
  });
  return concatenate(parts, 0).view(layout).copy(dtype, layout);
}

Arg all_of_them(const Sym& x) {
  return call_aten(x.tracer(), "Bool", {call_aten(x.tracer(), "all", {x})});
}

int64_t code_of(DType dtype) { return info(dtype).aten_code; }

void add_sizes(Table& table) {
  table.add("aten::size(Tensor self) -> int[]", [](const Sym& x) { return as_list(x.sizes()); });
  table.add("aten::stride(Tensor self) -> int[]",
            [](const Sym& x) { return as_list(x.layout().strides); });
  table.add(
      "aten::size.int(Tensor self, int dim) -> int "
      "aten::sym_size.int(Tensor self, int dim) -> SymInt",
      [](const Sym& x, int64_t dim) { return with_dimensions(x).size(dim); }, kTakesEmpty);
  table.add(
      "aten::stride.int(Tensor self, int dim) -> int "
      "aten::sym_stride.int(Tensor self, int dim) -> SymInt",
      [](const Sym& x, int64_t dim) { return with_dimensions(x).layout().strides[x.wrap(dim)]; });
  table.add("aten::len.Tensor(Tensor t) -> int",
            [](const Sym& x) { return with_dimensions(x).size(0); });
  table.add("aten::numel(Tensor self) -> int aten::sym_numel(Tensor self) -> SymInt",
            [](const Sym& x) { return x.layout().numel(); });
  table.add("aten::dim(Tensor self) -> int", [](const Sym& x) { return x.rank(); }, kTakesEmpty);
  table.add("aten::is_contiguous(Tensor self) -> bool",
            [](const Sym& x) { return is_contiguous(x, 0); });
  table.add(
      "aten::is_contiguous.memory_format(Tensor self, MemoryFormat memory_format) -> bool "
      "aten::sym_is_contiguous(Tensor self, MemoryFormat memory_format=0) -> SymBool",
      is_contiguous);
  table.add("aten::is_same_size(Tensor self, Tensor other) -> bool",
            [](const Sym& a, const Sym& b) { return decide_equal(a.sizes(), b.sizes()); });
  table.add("aten::Size(int[] sizes) -> int[]", as_list);
  table.add("aten::broadcast_shapes(int[] a, int[] b) -> int[]",
            [](const Shape& a, const Shape& b) { return as_list(broadcast_sizes(a, b)); });
}

void add_kinds(Table& table) {
  table.add("prim::dtype(Tensor a) -> int", [](const Sym& x) { return code_of(x.dtype()); });
  table.add("aten::is_floating_point(Tensor self) -> bool",
            [](const Sym& x) { return is_floating(x.dtype()); });
  table.add("aten::is_signed(Tensor self) -> bool",
            [](const Sym& x) { return !is_unsigned(x.dtype()); });
  table.add("aten::element_size(Tensor self) -> int prim::itemsize(Tensor a) -> int",
            [](const Sym& x) { return int64_t{size_of(x.dtype())}; });
  table.add("prim::device(Tensor a) -> Device", [] { return Device{"cpu"}; });
  table.add("prim::layout(Tensor a) -> Layout", [] { return int64_t{0}; });
  table.add("prim::is_cpu(Tensor a) -> bool", [] { return true; });
  table.add("aten::device(str a) -> Device", [](const std::string& name) { return Device{name}; });
  table.add("prim::type(Device self) -> str",
            [](const std::string& name) { return name.substr(0, name.find(':')); });

  // A program records no gradients, and takes only plain tensors.
  table.add(for_each_name("is_cuda is_meta is_mkldnn is_mps is_nested is_quantized is_sparse "
                          "is_sparse_csr is_xpu requires_grad",
                          "prim::{0}(Tensor a) -> bool") +
                "aten::is_neg(Tensor self) -> bool " +
                for_each_name("is_grad_enabled is_autocast_enabled is_autocast_cpu_enabled",
                              "aten::{0}() -> bool") +
                "aten::has_torch_function(...) -> bool",
            [] { return false; });
  table.add("aten::is_scripting() -> bool", [] { return true; });
}

}  // namespace

void add_tensor_queries(Table& table) {
  add_sizes(table);
  add_kinds(table);
  table.add("prim::tolist(...) -> t", to_list, kReadsData);
  table.add(
      "aten::equal(Tensor self, Tensor other) -> bool",
      [](const Sym& a, const Sym& b) {
        if (!decide_equal(a.sizes(), b.sizes())) return Arg(false);
        return all_of_them(call_aten(a.tracer(), "eq", {a, b}).tensor());
      },
      kReadsData);
  table.add(
      "aten::allclose(Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, "
      "bool equal_nan=False) -> bool",
      [](Invocation& call) {
        return all_of_them(call_aten(call.tracer, "isclose", call.arguments).tensor());
      },
      kReadsData);

  for (const char* overload : {".float(float t", ".int(int t", ".bool(bool t"}) {
    table.add(
        fmt::format("aten::tensor{0}, *, ScalarType? dtype=None, Device? device=None, "
                    "bool requires_grad=False) -> Tensor "
                    "aten::as_tensor{0}, *, ScalarType? dtype=None, Device? device=None) -> Tensor",
                    overload),
        from_numbers);
  }
  table.add(
      "aten::tensor(t[] data, *, ScalarType? dtype=None, Device? device=None, "
      "bool requires_grad=False) -> Tensor "
      "aten::as_tensor.list(t[] data, *, ScalarType? dtype=None, Device? device=None) -> Tensor",
      from_numbers);
  table.add("prim::data(Tensor(a) a) -> Tensor(a)", [](const Sym& x) { return x; });
}

}  // namespace fuseline::ops
