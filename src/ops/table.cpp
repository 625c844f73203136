#include "ops/table.h"

#include <map>
#include <ranges>

#include "ops/compose.h"

namespace fuseline::ops {

#define FAMILY(folder, name) void add_##name(Table& table);
#include "ops/families/list.inc"
#undef FAMILY

namespace {

/// `aten::add` becomes `aten::add_`, and `aten::__and__` becomes `aten::__iand__`.
std::string in_place_name(std::string name) {
  return name.ends_with("__") ? name.insert(name.find("__") + 2, "i") : name + "_";
}

/// `schema` under another name, with `type` for `self` and for the result.
std::string with_self(const Schema& schema, std::string_view name, std::string_view type) {
  // ATen names a few in-place overloads otherwise than those they are derived from.
  static const std::map<std::string, std::string> renamed = {
      {"aten::floor_divide_", "aten::floor_divide_.Tensor"},
      {"aten::ldexp_.Tensor", "aten::ldexp_"},
      {"aten::pow_.Tensor_Scalar", "aten::pow_.Scalar"},
      {"aten::pow_.Tensor_Tensor", "aten::pow_.Tensor"},
      {"aten::transpose_.int", "aten::transpose_"}};
  const std::string full =
      fmt::format("{}{}{}", name, schema.overload.empty() ? "" : ".", schema.overload);
  const size_t rest = schema.text.find(" self");
  return fmt::format("{}({}{}-> {}", renamed.contains(full) ? renamed.at(full) : full, type,
                     schema.text.substr(rest, schema.text.rfind("->") - rest), type);
}

int category(DType dtype) {
  if (is_inexact(dtype)) return is_complex(dtype) ? 3 : 2;
  return is_integer(dtype) ? 1 : 0;
}

void require_promotion(DType a, DType b) {
  if (a > b) std::swap(a, b);
  const bool is_lacking = is_complex(b) ? a == DType::kFloat16 || is_wide_unsigned(a)
                                        : is_wide_unsigned(b) && a != b && !is_floating(a);
  require<Unsupported>(!is_lacking, "{} and {} have no common dtype here", name_of(a), name_of(b));
}

}  // namespace

Table::Table() {
#define FAMILY(folder, name) \
  family_ = folder #name;    \
  add_##name(*this);
#include "ops/families/list.inc"
#undef FAMILY
}

void Table::insert(std::string_view schemas, const Body& body, Traits traits) {
  for (Schema& schema : parse_schemas(schemas)) {
    const bool returns_self =
        !schema.results.empty() && schema.results[0].written && !(traits & kReadsType);
    const auto written =
        std::ranges::find_if(schema.arguments, &Parameter::written) - schema.arguments.begin();
    const Body returning_self = [body, written](Invocation& invocation) {
      Arg self = invocation.arguments.at(written);
      body(invocation);
      return self;
    };
    const bool is_view = !schema.results.empty() && schema.results[0].aliased &&
                         (!schema.writes() || traits & kResizes);
    std::vector<Operator>& overloads = operators_[schema.name];
    overloads.push_back({std::move(schema), is_view ? traits | kTakesAllDTypes : traits,
                         returns_self ? returning_self : body, family_});
  }
}

void Table::insert_in_place(const Operator& functional) {
  const Schema& schema = functional.schema;
  if (schema.arguments[0].name != "self" || !schema.arguments[0].type.is(Type::Kind::kTensor))
    return;
  const bool is_view = schema.arguments[0].aliased;
  const bool is_elementwise = functional.has(kElementwise);
  const auto body = [=, compute = functional.body](Invocation& invocation) {
    const Arg self = invocation.arguments[0];
    for (const Arg& argument : invocation.arguments) {
      if (is_elementwise && argument.is<Sym>())
        require_no_partial_overlap(self.tensor(), argument.tensor());
    }
    const Sym result = compute(invocation).tensor();
    if (is_view) {
      self.reshape_in_place(result);
      return self;
    }
    require(category(result.dtype()) <= category(self.tensor().dtype()),
            "a result of dtype {} cannot be written to a tensor of dtype {}",
            name_of(result.dtype()), name_of(self.tensor().dtype()));
    return Arg(write(self.tensor(), result));
  };
  insert(with_self(schema, in_place_name(schema.name), "Tensor(a!)"), body,
         is_view ? kResizes : kNoTraits);
}

void Table::add_in_place(std::string_view name) {
  for (const Operator& functional : overloads(name)) insert_in_place(functional);
}

void Table::add_on_a_copy(std::string_view name, bool row_major) {
  for (const Operator& in_place : overloads(name)) {
    const auto body = [row_major, write = in_place.body](Invocation& invocation) {
      const Sym self = invocation.arguments[0].tensor();
      invocation.arguments[0] =
          self.copy(self.dtype(),
                    row_major ? Layout::row_major(self.sizes()) : preserved_layout(self.layout()));
      return write(invocation);
    };
    insert(with_self(in_place.schema, name.substr(0, name.size() - 1), "Tensor"), body, kNoTraits);
  }
}

void Table::give_traits(std::string_view names, Traits traits) {
  for (const auto word : std::views::split(names, ' ')) {
    const std::string name = qualified({word.begin(), word.end()});
    require<InternalError>(operators_.contains(name), "the table has no {}", name);
    for (const std::string& form : {name, in_place_name(name)}) {
      const auto found = operators_.find(form);
      if (found == operators_.end()) continue;
      for (Operator& op : found->second) op.traits = op.traits | traits;
    }
  }
}

void Table::mark_writes(std::string_view name, const std::vector<std::string>& written,
                        std::string_view condition) {
  mark(name, written, kNoTraits, condition);
}

void Table::mark_draws(std::string_view name, std::string_view condition) {
  mark(name, {}, kRandom, condition);
}

void Table::mark(std::string_view name, const std::vector<std::string>& written, Traits traits,
                 std::string_view condition) {
  for (Operator& op : operators_.at(std::string(name))) {
    Operator marked{op.schema, op.traits | traits, op.body};
    for (size_t index = 0; index < marked.schema.arguments.size(); ++index) {
      Parameter& parameter = marked.schema.arguments[index];
      if (contains(written, parameter.name)) parameter.aliased = parameter.written = true;
      if (parameter.name == condition) op.effects_if = index;
    }
    op.with_effects = std::make_shared<Operator>(std::move(marked));
  }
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
    if (operand.is<Complex>()) dtype = complex_dtype(default_float);
    if (operand.is<Sym>()) dtype = operand.tensor().dtype();
    std::optional<DType>& group = groups[operand.is<Sym>() ? operand.tensor().rank() == 0 : 2];
    require_promotion(group.value_or(dtype), dtype);
    group = promote_types(group.value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& group : groups) {
    if (!group || (result && category(*group) <= category(*result))) continue;
    if (result) require_promotion(*result, *group);
    result = result && is_floating(*result) ? complex_dtype(*result) : *group;
  }
  return result.value();
}

Sym ArgumentReader::read(As<Sym>) { return read(As<Arg>()).as_tensor(invocation_.tracer); }
bool ArgumentReader::read(As<bool>) { return read(As<int64_t>()) != 0; }
int64_t ArgumentReader::read(As<int64_t>) { return pin(read(As<IntExpr>())); }
double ArgumentReader::read(As<double>) {
  const Scalar number = read(As<Arg>()).number();
  require<Unsupported>(!is_complex(number.dtype()), "it takes no complex number here");
  return number.real();
}

IntExpr ArgumentReader::read(As<IntExpr>) { return read(As<Arg>()).integer(); }
std::string ArgumentReader::read(As<std::string>) { return read(As<Arg>()).text(); }
DType ArgumentReader::read(As<DType>) { return dtype_from_code(read(As<int64_t>())); }
Dims ArgumentReader::read(As<Dims>) { return pin(read(As<Shape>())); }

Device ArgumentReader::read(As<Device>) {
  Device device{read(As<std::string>())};
  require<Unsupported>(device.name == "cpu" || device.name.starts_with("cpu:"),
                       "the device {} is not supported; Fuseline runs on the CPU", device.name);
  return device;
}

FactoryOptions ArgumentReader::read(As<FactoryOptions>) {
  const FactoryOptions options{read(As<std::optional<DType>>())};
  require<Unsupported>(read(As<std::optional<int64_t>>()).value_or(0) == 0,
                       "only strided tensors are supported");
  read(As<std::optional<Device>>());
  read(As<Arg>());
  return options;
}

Shape ArgumentReader::read(As<Shape>) {
  const Arg& argument = read(As<Arg>());
  if (!argument.is_sequence()) return {argument.integer()};
  return mapped(argument.items(), [](const Arg& item) { return item.integer(); });
}

std::vector<Sym> ArgumentReader::read(As<std::vector<Sym>>) {
  return mapped(read(As<Arg>()).items(), [](const Arg& item) { return item.tensor(); });
}

}  // namespace fuseline::ops
