#include "ops/table.h"

namespace fuseline::ops {
namespace {

/// `aten::add` becomes `aten::add_`, and `aten::__and__` becomes `aten::__iand__`.
std::string in_place_name(std::string name) {
  return name.ends_with("__") ? name.insert(name.find("__") + 2, "i") : name + "_";
}

int category(DType dtype) { return is_floating(dtype) ? 2 : (is_integer(dtype) ? 1 : 0); }

}  // namespace

Table::Table() {
  for (const auto add_family :
       {add_activations, add_arithmetic, add_attention, add_comparisons, add_copies, add_factories,
        add_indexing, add_joining, add_math, add_matmuls, add_normalization, add_primitives,
        add_reductions, add_views, add_numbers, add_containers}) {
    add_family(*this);
  }
}

void Table::insert(std::string_view schemas, const Body& body, Traits traits) {
  for (Schema& schema : parse_schemas(schemas)) {
    std::vector<Operator>& overloads = operators_[schema.name];
    overloads.push_back({std::move(schema), traits, body});
  }
}

void Table::insert_in_place(const Operator& functional) {
  constexpr std::string_view kSelf = "(Tensor self";
  const Schema& schema = functional.schema;
  const size_t open = schema.text.find('(');
  if (schema.text.compare(open, kSelf.size(), kSelf) != 0) return;

  const size_t rest = open + kSelf.size();
  const std::string text =
      fmt::format("{}{}{}(Tensor(a!) self{}-> Tensor(a!)", in_place_name(schema.name),
                  schema.overload.empty() ? "" : ".", schema.overload,
                  schema.text.substr(rest, schema.text.rfind("->") - rest));
  const auto body = [compute = functional.body](Invocation& invocation) {
    const Sym self = invocation.arguments[0].tensor();
    const Sym result = compute(invocation).tensor();
    require(category(result.dtype()) <= category(self.dtype()),
            "a result of dtype {} cannot be written to a tensor of dtype {}",
            name_of(result.dtype()), name_of(self.dtype()));
    return Arg(write(self, result));
  };
  insert(text, body, kNoTraits);
}

void Table::add_in_place(std::string_view name) {
  for (const Operator& functional : overloads(name)) insert_in_place(functional);
}

const std::vector<Operator>& Table::overloads(std::string_view name) const {
  static const std::vector<Operator> none;
  const auto found = operators_.find(name);
  return found == operators_.end() ? none : found->second;
}

std::vector<const Operator*> Table::all() const {
  std::vector<const Operator*> result;
  for (const auto& [name, overloads] : operators_) {
    for (const Operator& op : overloads) result.push_back(&op);
  }
  return result;
}

std::string for_each_name(std::string_view names, std::string_view pattern) {
  std::string text;
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(' '));
    text += fmt::format(fmt::runtime(pattern), name) + " ";
    names.remove_prefix(std::min(name.size() + 1, names.size()));
  }
  return text;
}

std::string unary(std::string_view names) {
  return for_each_name(names, "aten::{0}(Tensor self) -> Tensor");
}

std::string with_tensor_or_scalar(std::string_view names) {
  return for_each_name(names,
                       "aten::{0}.Tensor(Tensor self, Tensor other) -> Tensor "
                       "aten::{0}.Scalar(Tensor self, Scalar other) -> Tensor");
}

DType dtype_from_code(int64_t code) {
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::aten_code, code);
  if (!dtype) fail<Unsupported>("the dtype with ATen's number {} is not supported", code);
  return *dtype;
}

DType result_type(const std::vector<Arg>& operands, DType default_float) {
  // Tensors with dimensions, tensors without, and numbers. A later group counts only if its
  // category is higher.
  std::optional<DType> groups[3];
  for (const Arg& operand : operands) {
    DType dtype = operand.is<Real>() ? default_float : DType::kInt64;
    if (operand.is<bool>()) dtype = DType::kBool;
    if (operand.is<Sym>()) dtype = operand.tensor().dtype();
    std::optional<DType>& group = groups[operand.is<Sym>() ? operand.tensor().rank() == 0 : 2];
    group = promote_types(group.value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& group : groups) {
    if (group && (!result || category(*group) > category(*result))) result = group;
  }
  return result.value();
}

Sym Reader::read(As<Sym>) { return read(As<Arg>()).as_tensor(invocation_.tracer); }
bool Reader::read(As<bool>) { return read(As<int64_t>()) != 0; }
int64_t Reader::read(As<int64_t>) { return pin(read(As<IntExpr>())); }
double Reader::read(As<double>) { return read(As<Arg>()).number().real(); }
IntExpr Reader::read(As<IntExpr>) { return read(As<Arg>()).integer(); }
std::string Reader::read(As<std::string>) { return read(As<Arg>()).text(); }
DType Reader::read(As<DType>) { return dtype_from_code(read(As<int64_t>())); }
Dims Reader::read(As<Dims>) { return pin(read(As<Shape>())); }

Device Reader::read(As<Device>) {
  Device device{read(As<std::string>())};
  require<Unsupported>(device.name == "cpu" || device.name.starts_with("cpu:"),
                       "the device {} is not supported; Fuseline runs on the CPU", device.name);
  return device;
}

Options Reader::read(As<Options>) {
  const Options options{read(As<std::optional<DType>>())};
  require<Unsupported>(read(As<std::optional<int64_t>>()).value_or(0) == 0,
                       "only strided tensors are supported");
  read(As<std::optional<Device>>());
  read(As<Arg>());
  return options;
}

Shape Reader::read(As<Shape>) {
  const Arg& argument = read(As<Arg>());
  if (!argument.is_sequence()) return {argument.integer()};
  return mapped(argument.items(), [](const Arg& item) { return item.integer(); });
}

std::vector<Sym> Reader::read(As<std::vector<Sym>>) {
  return mapped(read(As<Arg>()).items(), [](const Arg& item) { return item.tensor(); });
}

}  // namespace fuseline::ops
