#include "ops/table.h"

#include <array>
#include <map>
#include <ranges>

#include "ops/compose.h"

namespace fuseline::ops {

// Each is a file of `families/`. They are declared here, so that a new one rebuilds little.
void add_activations(Table& table);
void add_arithmetic(Table& table);
void add_arranging(Table& table);
void add_attention(Table& table);
void add_batch_norm(Table& table);
void add_class_losses(Table& table);
void add_comparisons(Table& table);
void add_complex(Table& table);
void add_containers(Table& table);
void add_data_sizes(Table& table);
void add_dicts(Table& table);
void add_number_functions(Table& table);
void add_strings(Table& table);
void add_tensor_queries(Table& table);
void add_convolution(Table& table);
void add_copies(Table& table);
void add_ctc_loss(Table& table);
void add_detection(Table& table);
void add_diagonals(Table& table);
void add_distances(Table& table);
void add_dropout(Table& table);
void add_einsum(Table& table);
void add_embedding_bag(Table& table);
void add_factories(Table& table);
void add_fft(Table& table);
void add_floats(Table& table);
void add_gamma(Table& table);
void add_grid_sampling(Table& table);
void add_indexing(Table& table);
void add_joining(Table& table);
void add_factorizations(Table& table);
void add_losses(Table& table);
void add_math(Table& table);
void add_matmuls(Table& table);
void add_normalization(Table& table);
void add_vector_norms(Table& table);
void add_numbers(Table& table);
void add_padding(Table& table);
void add_patches(Table& table);
void add_pooling(Table& table);
void add_primitives(Table& table);
void add_products(Table& table);
void add_quantized(Table& table);
void add_random(Table& table);
void add_recurrent(Table& table);
void add_reductions(Table& table);
void add_interpolation(Table& table);
void add_distributions(Table& table);
void add_scans(Table& table);
void add_scatters(Table& table);
void add_searching(Table& table);
void add_windows(Table& table);
void add_sorting(Table& table);
void add_special(Table& table);
void add_strided(Table& table);
void add_synonyms(Table& table);
void add_transformer(Table& table);
void add_uneven_pooling(Table& table);
void add_views(Table& table);

void add_activation_gradients(Table& table);
void add_attention_gradients(Table& table);
void add_convolution_gradients(Table& table);
void add_distance_gradients(Table& table);
void add_indexing_gradients(Table& table);
void add_loss_gradients(Table& table);
void add_norm_gradients(Table& table);
void add_pooling_gradients(Table& table);

namespace {

// clang-format off
constexpr std::array kFamilies = {
    add_activations,
    add_arithmetic,
    add_arranging,
    add_attention,
    add_batch_norm,
    add_class_losses,
    add_comparisons,
    add_convolution,
    add_copies,
    add_ctc_loss,
    add_detection,
    add_diagonals,
    add_distances,
    add_dropout,
    add_einsum,
    add_embedding_bag,
    add_factories,
    add_fft,
    add_floats,
    add_gamma,
    add_grid_sampling,
    add_indexing,
    add_joining,
    add_factorizations,
    add_losses,
    add_math,
    add_matmuls,
    add_normalization,
    add_vector_norms,
    add_padding,
    add_patches,
    add_pooling,
    add_primitives,
    add_products,
    add_quantized,
    add_random,
    add_recurrent,
    add_reductions,
    add_interpolation,
    add_distributions,
    add_scans,
    add_scatters,
    add_searching,
    add_windows,
    add_sorting,
    add_special,
    add_strided,
    add_synonyms,
    add_transformer,
    add_uneven_pooling,
    add_views,
    add_numbers,
    add_number_functions,
    add_tensor_queries,
    add_containers,
    add_activation_gradients,
    add_attention_gradients,
    add_convolution_gradients,
    add_distance_gradients,
    add_indexing_gradients,
    add_loss_gradients,
    add_norm_gradients,
    add_pooling_gradients,
    add_dicts,
    add_strings,
    add_data_sizes,
    add_complex,  // It marks operators of the others.
};
// clang-format on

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
  for (const auto add_family : kFamilies) {
    add_family(*this);
  }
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
                         returns_self ? returning_self : body});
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
