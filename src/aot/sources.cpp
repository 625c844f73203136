#include "aot/sources.h"

#include <algorithm>
#include <iterator>

#include "aot/c_text.h"
#include "fuseline/support/ranges.h"
#include "target/target.h"

namespace fuseline::aot {
namespace {

/// What the context's own fields may take, but for the sizes of its last run; the library asserts
/// it.
constexpr int64_t kFieldBytes = 1024;

/// For the library's C, sorting, the functions of libm, and the dynamic linker's first call of
/// each.
constexpr int64_t kSpareStackBytes = 24 << 10;

/// The 16-bit floats are their bits, and a complex number is two floats.
constexpr std::string_view kCTypes[] = {"uint8_t",  "uint8_t",  "int8_t",   "int16_t", "int32_t",
                                        "int64_t",  "uint16_t", "uint16_t", "float",   "double",
                                        "uint16_t", "uint32_t", "float",    "double"};
static_assert(std::size(kCTypes) == std::size(kDTypes));

std::string_view c_type(const Port& port) { return kCTypes[static_cast<int>(port.dtype)]; }

template <class... Parts>
void add(std::string& text, fmt::format_string<Parts...> format, Parts&&... parts) {
  text += fmt::format(format, std::forward<Parts>(parts)...);
}

/// The constants of `processor.c.in` that a machine's code needs.
std::string needs_of(const codegen::Machine& machine) {
  std::string text = "PROCESSOR_" + upper_case(std::string(machine.target.name));
  for (const backend::Extension& extension : backend::extensions()) {
    const std::string feature(extension.feature);
    if (!feature.empty() && machine.features.find("+" + feature + ",") != std::string::npos)
      text += " | PROCESSOR_" + upper_case(sanitized(feature));
  }
  return text;
}

/// Fills in the templates' keys, a part of the model at a time.
class SourceWriter {
 public:
  SourceWriter(const BuiltModel& model, const std::string& name, WeightImage& weights)
      : model_(model), prefix_(upper_case(name)), weights_(weights) {
    values = {{"name", name}, {"NAME", prefix_}};
    for (const char* key :
         {"limits", "parameters", "parameter_notes", "size_values", "input_values", "output_values",
          "sizes", "ports", "states", "plans", "variants", "choices", "example_buffers",
          "example_arguments", "example_shows", "example_frees"})
      values[key] = "";

    for (const DynamicSize& size : model.flat.sizes) add_size(size);
    for (const Port& input : model.flat.inputs) add_port(input, true);
    for (const Port& output : model.outputs) add_port(output, false);
    for (const Tensor& initial : model.flat.state) add_state(initial);
    for (size_t index = 0; index < model.variants.size(); ++index) add_variant(index);
    for (const Refusal& refusal : model.refusals) {
      add(values["choices"], "  if ({}) return *refusal = {}, NULL;\n",
          c_condition(refusal.conditions), c_string(refusal.message));
    }
  }

  Values values;
  int64_t state_bytes = 0;
  int64_t most_dims = 0;
  int64_t most_measured = 0;

 private:
  void add_parameter(const std::string& type, const std::string& identifier,
                     const std::string& note, const std::string& example) {
    add(values["parameters"], ",\n    {} {}", type, identifier);
    add(values["parameter_notes"], "//   {}: {}\n", identifier, note);
    add(values["example_arguments"], ", {}", example);
  }

  void add_size(const DynamicSize& size) {
    const auto [low, high] = size.range;
    add_parameter("int64_t", size.identifier, fmt::format("{} to {}", low, high),
                  fmt::format("sizes[{}]", sizes_));
    add(values["limits"], "#define {}_{}_MAX {}\n", prefix_, upper_case(size.identifier), high);
    add(values["size_values"], "{}, ", size.identifier);
    add(values["sizes"], "    {{{}, {}, {}}},\n", c_string(size.name), low, high);
    ++sizes_;
  }

  void add_port(const Port& port, bool is_input) {
    const bool is_written = !is_input || port.is_written;
    const std::string& identifier = port.identifier;
    add(values["ports"], "    {{{}, {}_{}, {}, {:d}, {}}},\n", c_string(port.name), prefix_,
        upper_case(std::string(name_of(port.dtype))), size_of(port.dtype), is_written,
        port.most_elements);
    add(values[is_input ? "input_values" : "output_values"], "{}{}, ",
        port.is_float_input ? "&" : "", identifier);
    if (port.is_float_input) return add_parameter("double", identifier, "a number", "0.5");

    const std::string elements = fmt::format("{}_{}_ELEMENTS", prefix_, upper_case(identifier));
    add(values["limits"], "#define {} {}\n", elements,
        port.most_elements * (is_complex(port.dtype) ? 2 : 1));
    if (!port.numbered.empty())
      add(values["limits"], "#define {}_{}_ELEMENTS {}\n", prefix_, upper_case(port.numbered),
          elements);
    size_t dim = 0;
    const std::string shape = join(port.sizes, [&](const IntExpr& size) {
      return (!is_input && port.is_bound[dim++] ? "up to " : "") + size.str();
    });
    add_parameter(fmt::format("{}{}*", is_written ? "" : "const ", c_type(port)), identifier,
                  fmt::format("{} [{}]{}", name_of(port.dtype), shape,
                              is_input && is_written ? ", which the model writes" : ""),
                  identifier);
    add(values["example_buffers"], "  {}* {} = zeros({}, sizeof *{});\n", c_type(port), identifier,
        elements, identifier);
    add(values["example_frees"], "  free({});\n", identifier);
    if (!is_input)
      add(values["example_shows"], "  show(context, {}, sizes, {});\n", outputs_++, identifier);
  }

  /// Zeros need no place among the weights.
  void add_state(const Tensor& initial) {
    const std::string_view bytes = bytes_of(initial);
    const bool is_zero = bytes.find_first_not_of('\0') == bytes.npos;
    add(values["states"], "    {{{}, {}, {}}},\n", state_bytes, bytes.size(),
        is_zero ? "NULL" : fmt::format("kWeights + {}", weights_.add(initial)));
    state_bytes += padded(std::ssize(bytes));
  }

  void add_variant(size_t index) {
    const Variant& variant = model_.variants[index];
    std::string& text = values["plans"];
    add(text, "PRIVATE int32_t {}(FuselineContext*, void* const*, const int64_t*);\n\n",
        variant.entry_name);

    std::vector<Shape> shapes = mapped(model_.flat.inputs, [](const Port& in) { return in.sizes; });
    append(shapes, variant.output_sizes);
    add(text, "static void measure{}(const int64_t* sizes, Measures* measures) {{\n", index);
    for (size_t place = 0; place < variant.symbols.size(); ++place)
      add(text, "  measures->symbols[{}] = {};\n", place, c_expression(variant.symbols[place]));
    int64_t dims = 0;
    std::string starts = "0";
    for (const Shape& shape : shapes) {
      for (const IntExpr& size : shape)
        add(text, "  measures->dims[{}] = {};\n", dims++, c_expression(size));
      add(starts, ", {}", dims);
    }
    most_dims = std::max(most_dims, dims);
    add(text, "}}\n\nstatic const int kStarts{}[] = {{{}}};\n", index, starts);

    most_measured = std::max(most_measured, variant.measured_count);
    add(text, "static const int kMeasured{}[] = {{{}-1}};\n", index,
        join(
            variant.measured_places, [](int64_t place) { return fmt::format("{}, ", place); }, ""));
    add(text, "static const void* const kConstants{}[] = {{\n", index);
    for (const Tensor& constant : variant.constants)
      add(text, "    kWeights + {},\n", weights_.add(constant));
    add(text, "    NULL}};\nstatic const Failure kFailures{}[] = {{\n", index);
    for (const Failure& failure : variant.failures) {
      add(text, "    {{{}, {}, {:d}, {}, {}}},\n", failure.status, failure.check, failure.is_index,
          c_string(failure.before), c_string(failure.after));
    }
    add(text, "    {{0}}}};\n\n");

    add(values["variants"],
        "    {{{1}, measure{0}, kStarts{0}, kMeasured{0}, kConstants{0}, kFailures{0}, {2:d}}},\n",
        index, variant.entry_name, variant.needs_seed);
    add(values["choices"], "  if (machine == {} && {}) return &kVariants[{}];\n", variant.machine,
        c_condition(variant.conditions), index);
  }

  const BuiltModel& model_;
  const std::string prefix_;
  WeightImage& weights_;
  int sizes_ = 0;
  int outputs_ = 0;
};

}  // namespace

Sources::Sources(const BuiltModel& model, const std::string& name, const Platform& platform) {
  SourceWriter writer(model, name, weights);
  const FlatGraph& flat = model.flat;
  const int64_t field_bytes = kFieldBytes + padded(8 * (std::ssize(flat.sizes) + writer.most_dims));
  context_bytes = backend::kAlignment + field_bytes + writer.state_bytes + model.scratch_bytes +
                  padded(model.arena_bytes);

  // A run keeps a few numbers on the stack for each buffer, size and dimension.
  const auto words = static_cast<int64_t>(
      4 * (flat.inputs.size() + model.outputs.size() + flat.state.size() + flat.sizes.size()));
  for (const Variant& variant : model.variants)
    stack_bytes = std::max(stack_bytes, variant.object.stack_bytes);
  stack_bytes = padded(stack_bytes + kSpareStackBytes +
                       8 * (words + writer.most_dims + 2 * writer.most_measured));

  Values& values = writer.values;
  const std::pair<const char*, int64_t> numbers[] = {{"size_count", std::ssize(flat.sizes)},
                                                     {"input_count", std::ssize(flat.inputs)},
                                                     {"output_count", std::ssize(model.outputs)},
                                                     {"state_count", std::ssize(flat.state)},
                                                     {"most_dims", writer.most_dims},
                                                     {"most_measured", writer.most_measured},
                                                     {"field_bytes", field_bytes},
                                                     {"state_bytes", writer.state_bytes},
                                                     {"scratch_bytes", model.scratch_bytes},
                                                     {"context_bytes", context_bytes},
                                                     {"stack_bytes", stack_bytes}};
  for (const auto& [key, number] : numbers) values[key] = std::to_string(number);
  values["example_sizes"] =
      join(model.first_point, [](int64_t size) { return fmt::format("{}, ", size); }, "");
  values["target"] = platform.target;
  values["architecture"] = platform.target.substr(0, platform.target.find('-'));
  values["requirement"] = platform.requirement;
  values["needs"] = join(platform.machines, needs_of);

  header = fill_template("model.h.in", values);
  library = fill_template("tables.c.in", values) + fill_template("processor.c.in", values) +
            fill_template("model.c.in", values);
  example = fill_template("example.c.in", values);
}

}  // namespace fuseline::aot
