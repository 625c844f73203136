#include "minify/script.h"

#include <fmt/args.h>

#include <map>
#include <set>

#include "fuseline/support/ranges.h"
#include "ir/scanner.h"
#include "minify/python_literals.h"
#include "passes/effects.h"

namespace fuseline::minify {
namespace {

using Texts = std::vector<std::string>;

/// Operators that are Python's own syntax or functions, whatever they are given.
const std::map<std::string_view, std::string_view> kSyntax{
    {"prim::ListUnpack", "{}"},
    {"prim::TupleUnpack", "{}"},
    {"prim::unchecked_cast", "{}"},
    {"prim::TupleIndex", "{}[{}]"},
    {"aten::__getitem__", "{}[{}]"},
    {"aten::append", "{}.__iadd__([{}])"},
    {"aten::len", "len({})"},
    {"aten::__is__", "{} is {}"},
    {"aten::__isnot__", "{} is not {}"},
    {"aten::__not__", "not {}"},
    {"aten::Int", "int({})"},
    {"aten::Float", "float({})"},
    {"aten::Bool", "bool({})"},
    {"prim::min", "min({}, {})"},
    {"prim::max", "max({}, {})"},
    {"prim::Uninitialized", "None"},
    {"prim::device", "{}.device"},
    {"prim::RaiseException", "raise RuntimeError({})"},
};

/// These operators are written as Python's operators if none of their operands is a tensor.
const std::map<std::string_view, std::string_view> kArithmetic{
    {"aten::add", "{} + {}"},     {"aten::sub", "{} - {}"},         {"aten::mul", "{} * {}"},
    {"aten::div", "{} / {}"},     {"aten::floordiv", "{} // {}"},   {"aten::remainder", "{} % {}"},
    {"aten::neg", "-{}"},         {"aten::pow", "float({}) ** {}"}, {"aten::sqrt", "({}) ** 0.5"},
    {"aten::eq", "{} == {}"},     {"aten::ne", "{} != {}"},         {"aten::lt", "{} < {}"},
    {"aten::le", "{} <= {}"},     {"aten::gt", "{} > {}"},          {"aten::ge", "{} >= {}"},
    {"aten::__and__", "{} & {}"}, {"aten::__or__", "{} | {}"},
};

constexpr std::string_view kReserved =
    " False None True and as assert async await break class continue def del elif else except "
    "finally for from global if import in is lambda nonlocal not or pass raise return try while "
    "with yield torch inf nan int float bool len min max range getattr call RuntimeError FAILURE "
    "forward make_inputs print any results bytearray ";

/// The script calls this helper for an operator whose schema only PyTorch knows.
constexpr std::string_view kCallHelper = R"(def call(operator, *arguments):
    pairs = list(zip(operator._schema.arguments, arguments))
    named = {parameter.name: value for parameter, value in pairs if parameter.kwarg_only}
    return operator(*arguments[: len(pairs) - len(named)], **named)


)";

bool is_identifier(std::string_view name) {
  const auto is_plain = [](char c) { return is_name_character(c) && c != '.' && !(c & 0x80); };
  return !name.empty() && !is_digit(name[0]) && all_of(name, is_plain);
}

bool is_reserved(const std::string& name) {
  return kReserved.find(" " + name + " ") != kReserved.npos || name.starts_with("memory");
}

std::string member(const std::string& owner, const std::string& name) {
  const bool is_keyword = kReserved.find(" " + name + " ") < kReserved.find(" torch ");
  return is_identifier(name) && !is_keyword
             ? owner + "." + name
             : fmt::format("getattr({}, {})", owner, python_string(name));
}

/// The name in `torch` for a number that stands for a dtype or a layout, if it does.
std::optional<std::string> enumerator(const std::string& parameter, const Datum* code) {
  constexpr std::string_view kFormats[] = {"contiguous_format", "preserve_format", "channels_last",
                                           "channels_last_3d"};
  if (!code || !code->is<int64_t>()) return std::nullopt;
  const int64_t number = code->as<int64_t>();
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::aten_code, number);
  if (parameter == "dtype" && dtype) return fmt::format("torch.{}", name_of(*dtype));
  if (parameter == "layout" && number == 0) return "torch.strided";
  if (parameter == "memory_format" && number >= 0 && number < std::ssize(kFormats))
    return fmt::format("torch.{}", kFormats[number]);
  return std::nullopt;
}

class ScriptWriter {
 public:
  explicit ScriptWriter(const Case& example)
      : example_(example), names_(example.graph.value_count()) {}

  std::string run() {
    const Graph& graph = example_.graph;
    const Texts parameters = define(graph.inputs());
    write_weights();
    line(0, fmt::format("\n\ndef forward({}):", join(parameters, std::identity())));
    write_nodes(graph.body(), 1);
    const Texts outputs = read(graph.outputs());
    line(1, "return " + (outputs.size() == 1 ? outputs[0] : python_tuple(outputs)));

    line(0, "\n\ndef make_inputs():");
    const PythonLiterals literals(example_.inputs);
    for (const std::string& statement : literals.statements) line(1, statement);
    for (size_t index = 0; index < parameters.size(); ++index)
      line(1, parameters[index] + " = " + literals.text(example_.inputs[index]));
    line(1, "return [" + join(parameters, std::identity()) + "]");
    text_.erase(0, text_.find_first_not_of('\n'));
    return needs_helper_ ? std::string(kCallHelper) + text_ : std::move(text_);
  }

 private:
  void line(int depth, const std::string& statement) {
    text_.append(4 * depth, ' ').append(statement).push_back('\n');
  }

  std::string fresh_name(std::string stem) {
    std::ranges::replace_if(stem, [](char c) { return !is_identifier(std::string{'_', c}); }, '_');
    if (!is_identifier(stem) || is_reserved(stem) || stem.starts_with("__")) stem = "v" + stem;
    std::string name = stem;
    while (!taken_.insert(name).second) name = fmt::format("{}_{}", stem, ++serial_);
    return name;
  }

  Texts define(const std::vector<Value*>& values) {
    return mapped(values,
                  [&](Value* value) { return names_[value->id()] = fresh_name(value->name); });
  }

  Texts read(const std::vector<Value*>& values) const {
    return mapped(values, [&](const Value* value) { return names_[value->id()]; });
  }

  void write_weights() {
    std::vector<Value*> weights;
    std::optional<std::string> default_dtype;
    for (const Node* node : example_.graph.body().all_nodes()) {
      if (is_weight(*node)) weights.push_back(node->output());
      if (node->find_attribute("default_dtype"))
        default_dtype = enumerator("dtype", &node->attribute("default_dtype"));
    }
    if (default_dtype) line(0, "torch.set_default_dtype(" + *default_dtype + ")");

    const PythonLiterals literals(
        mapped(weights, [](Value* weight) { return *weight->constant(); }));
    for (const std::string& statement : literals.statements) line(0, statement);
    for (Value* weight : weights)
      line(0, define({weight})[0] + " = " + literals.text(*weight->constant()));
  }

  void assign(int depth, const Texts& names, const Texts& values) {
    if (names.empty()) return;
    line(depth, join(names, std::identity()) + " = " + join(values, std::identity()));
  }

  void write_nodes(const Block& block, int depth) {
    for (const Node* node : block.nodes()) {
      if (node->kind == kIf) {
        write_branch(*node, depth);
      } else if (node->kind == kLoop) {
        write_loop(*node, depth);
      } else if (!is_weight(*node)) {
        write_node(*node, depth);
      }
    }
  }

  void write_branch(const Node& node, int depth) {
    const Texts results = define(node.outputs());
    for (const Block* block : node.blocks()) {
      line(depth, block == node.blocks()[0] ? "if " + read(node.inputs())[0] + ":" : "else:");
      write_nodes(*block, depth + 1);
      assign(depth + 1, results, read(block->outputs()));
      if (results.empty()) line(depth + 1, "pass");
    }
  }

  void write_loop(const Node& node, int depth) {
    const Block& body = *node.blocks()[0];
    const Texts given = read(node.inputs());
    Texts state = define(body.inputs());
    const std::string counter = std::exchange(state[0], fresh_name("goes_on"));
    assign(depth, state, {given.begin() + 1, given.end()});
    line(depth, fmt::format("for {} in range({}):", counter, given[0]));
    line(depth + 1, "if not " + state[0] + ":");
    line(depth + 2, "break");
    write_nodes(body, depth + 1);
    assign(depth + 1, state, read(body.outputs()));
    for (size_t index = 0; index < node.outputs().size(); ++index)
      names_[node.outputs()[index]->id()] = state[index + 1];
  }

  void write_node(const Node& node, int depth) {
    const std::string expression = expression_for(node);
    // A list that is used twice, or in another block, must stay one object.
    const auto is_inlined = [&](const Value* value) {
      const bool is_list = node.kind == kListConstruct || value->type.is(Type::Kind::kList);
      return !is_list ||
             (value->uses().size() == 1 && value->uses()[0].user->owner() == node.owner());
    };
    if (is_glue(node) && is_inlined(node.output())) {
      names_[node.output()->id()] = expression;
    } else if (node.outputs().empty()) {
      line(depth, expression);
    } else {
      const bool unpacks_one = node.outputs().size() == 1 && node.kind.ends_with("Unpack");
      line(depth, join(define(node.outputs()), std::identity()) + (unpacks_one ? ", = " : " = ") +
                      expression);
    }
  }

  std::string expression_for(const Node& node) {
    const Texts arguments = read(node.inputs());
    if (node.kind == kConstant) {
      const Datum* value = node.output()->constant();
      return value ? PythonLiterals({*value}).text(*value) : "None";
    }
    if (node.kind == kListConstruct) return "[" + join(arguments, std::identity()) + "]";
    if (node.kind == "prim::TupleConstruct") return python_tuple(arguments);

    const auto is_tensor = [](const Value* value) {
      return value->type.holds_tensor() && !value->type.is(Type::Kind::kList);
    };
    const auto& forms =
        kSyntax.contains(node.kind) || any_of(node.inputs(), is_tensor) ? kSyntax : kArithmetic;
    const auto form = forms.find(node.kind);
    if (form == forms.end() || std::ranges::count(form->second, '{') > std::ssize(arguments))
      return call(node, arguments);
    fmt::dynamic_format_arg_store<fmt::format_context> values;
    for (const std::string& argument : arguments) values.push_back(argument);
    return fmt::vformat(form->second, values);
  }

  std::string call(const Node& node, Texts arguments) {
    const size_t colons = node.kind.find("::");
    std::string callee =
        member(member("torch.ops", node.kind.substr(0, colons)), node.kind.substr(colons + 2));
    const Schema* schema = effects_of(node).schema;
    if (node.find_attribute("overload")) {
      const auto& overload = node.attribute("overload").as<std::string>();
      callee = member(callee, overload.empty() ? "default" : overload);
      if (!schema) arguments.insert(arguments.begin(), std::exchange(callee, "call"));
      needs_helper_ |= !schema;
    }

    bool is_last = true;
    for (size_t index = schema ? std::min(arguments.size(), schema->arguments.size()) : 0;
         index-- > 0;) {
      const Parameter& parameter = schema->arguments[index];
      const Datum* constant = node.inputs()[index]->constant();
      std::string& argument = arguments[index];
      if (constant && parameter.default_value && constant->identical(*parameter.default_value) &&
          (parameter.keyword_only || is_last)) {
        arguments.erase(arguments.begin() + index);
        continue;
      }
      argument = enumerator(parameter.name, constant).value_or(argument);
      if (parameter.keyword_only && is_identifier(parameter.name))
        argument = parameter.name + "=" + argument;
      is_last &= parameter.keyword_only;
    }
    return callee + "(" + join(arguments, std::identity()) + ")";
  }

  const Case& example_;
  Texts names_;  ///< By `Value::id()`: a variable, or for glue the expression itself.
  std::set<std::string> taken_;
  int serial_ = 0;
  bool needs_helper_ = false;
  std::string text_;
};

}  // namespace

std::string to_python(const Case& example) { return ScriptWriter(example).run(); }

std::string make_script(const std::string& failure, const std::string& definitions,
                        std::string_view main) {
  std::string indented = "\n" + std::string(main.substr(0, main.find_last_not_of('\n') + 1));
  for (size_t end = 0; (end = indented.find('\n', end)) != indented.npos; ++end)
    indented.insert(end + 1, 4, ' ');
  return fmt::format(
      R"("""A failing program, as Fuseline's minifier left it. It needs only PyTorch."""

from math import inf, nan

import torch

FAILURE = {}


{}

if __name__ == "__main__":{}
)",
      python_string(failure), definitions, indented);
}

}  // namespace fuseline::minify
