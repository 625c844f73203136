// See `compiler.h`.

#include "formats/script/compiler.h"
#include "fuseline/support/ranges.h"
#include "ir/scanner.h"

namespace fuseline::script {
namespace {

/// Python's functions that stand for an operator.
constexpr std::pair<std::string_view, const char*> kBuiltins[] = {
    {"int", "aten::Int"}, {"float", "aten::Float"},   {"bool", "aten::Bool"},  {"str", "aten::str"},
    {"len", "aten::len"}, {"sorted", "aten::sorted"}, {"print", "prim::Print"}};

/// An operator's name stays one token in a graph's text.
std::string operator_kind(std::string_view space, std::string_view name) {
  const auto is_plain = [](std::string_view word) {
    constexpr size_t kMostBytes = 200;
    return !word.empty() && word.size() <= kMostBytes && !is_digit(word[0]) &&
           all_of(word, [](unsigned char c) { return c < 128 && (std::isalnum(c) || c == '_'); });
  };
  return is_plain(space) && is_plain(name) ? fmt::format("{}::{}", space, name)
                                           : "prim::UnknownFunction";
}

/// These namespaces and kinds are the compiler's own, and never an archive's.
bool is_reserved(std::string_view kind) {
  constexpr std::string_view kKinds[] = {"prim::GetState", "prim::SetState", "prim::SizeRange",
                                         "prim::ListUnpack", "prim::TupleUnpack"};
  return kind.starts_with("fl::") || contains(kKinds, kind) || kind.ends_with("Construct");
}

}  // namespace

Compiler::Meaning Compiler::call(const ScriptFunction& function, const Meanings& arguments,
                                 const Scope* outer) {
  const Archive::Effort effort(archive_, arguments.size());
  const Statement& definition = *function.definition;
  require(arguments.size() <= definition.parameters.size(), "it calls {} with too many arguments",
          definition.name);
  const SourceFile* const caller = std::exchange(file_, function.file);
  const Source source = builder.source;
  const int line = line_;
  if (!arguments.empty() && arguments[0].module) {
    const std::string& path = modules_.at(arguments[0].module).path;
    builder.source.scope = path.substr(0, path.size() - 1);
  }

  Scope scope{outer};
  for (size_t index = 0; const Statement& parameter : definition.parameters) {
    require(index < arguments.size() || parameter.value, "it calls {} with too few arguments",
            definition.name);
    Meaning& given = scope.variables[parameter.name] =
        index < arguments.size() ? arguments[index] : compile(parameter.value.value(), {});
    require<Unsupported>(given.keyword.empty(), "it calls {} with a keyword", definition.name);
    if (parameter.type) given.type = archive_.code.type_of(*parameter.type);
    ++index;
  }

  const std::span<const Statement> body = definition.body;
  const bool returns = !body.empty() && body.back().kind == Statement::Kind::kReturn;
  run(body.first(body.size() - returns), scope);
  if (returns) line_ = body.back().line;
  Meaning result = returns ? compile(body.back().value.value(), scope) : constant({});
  if (!result.module)
    result = {value_of(result),
              definition.type ? archive_.code.type_of(*definition.type) : result.type};

  file_ = caller;
  line_ = line;
  builder.source = source;
  return result;
}

Compiler::Meaning Compiler::compile_call(const Expression& expression, const Scope& scope) {
  const Expression& callee = expression.parts[0];
  const auto given = std::span(expression.parts).subspan(1);
  if (callee.is(Expression::Kind::kName) && !scope.find(callee.name)) {
    locate(expression);
    if (std::optional<Meaning> result = call_with_type(callee.name, given, scope)) return *result;
  }
  const bool is_attribute = callee.is(Expression::Kind::kAttribute);
  const Meaning owner = compile(is_attribute ? callee.parts[0] : callee, scope);
  const Meanings arguments = compile_all(given, scope);
  locate(expression);
  if (!is_attribute) return call_meaning(owner, arguments);
  if (owner.name.empty()) return call_method(owner, callee.name, arguments);
  return call_meaning(attribute_of_name(owner.name, callee.name), arguments);
}

/// The built-in functions of which an argument is a type.
std::optional<Compiler::Meaning> Compiler::call_with_type(std::string_view name,
                                                          std::span<const Expression> arguments,
                                                          const Scope& scope) {
  const auto is = [&](std::string_view builtin, size_t count) {
    return name == builtin && arguments.size() == count;
  };
  const auto type_of = [&](const Expression& annotation) {
    return archive_.code.type_of(annotation);
  };
  if (is("annotate", 2)) return compile_as(arguments[1], type_of(arguments[0]), scope);
  if (is("uninitialized", 1)) return add(kUninitialized, {}, type_of(arguments[0]));
  if (is("unchecked_cast", 2)) {
    const Meaning operand = compile(arguments[1], scope);
    return operand.module ? operand : add("prim::unchecked_cast", {operand}, type_of(arguments[0]));
  }
  if (!is("isinstance", 2)) return std::nullopt;
  const bool is_several = arguments[1].is(Expression::Kind::kTuple);
  const Type types = Type::tuple(
      mapped(is_several ? std::span(arguments[1].parts) : arguments.subspan(1), type_of));
  return add("prim::isinstance", {compile(arguments[0], scope), constant(types.str())},
             Type::Kind::kBool);
}

Compiler::Meaning Compiler::call_meaning(const Meaning& callee, const Meanings& arguments) {
  if (callee.closure.definition) return call(callee.closure, arguments, callee.closure_scope);
  if (callee.module) return call_method(callee, "forward", arguments);
  require(!callee.name.empty(), "it calls what is no function");
  return call_name(callee.name, arguments);
}

/// A future is its result, since what is forked runs at once.
Compiler::Meaning Compiler::call_name(const std::string& name, const Meanings& arguments) {
  const auto is = [&](std::initializer_list<std::string_view> names, size_t least) {
    return contains(names, name) && arguments.size() >= least;
  };
  if (is({"fork", "awaitable"}, 1))
    return call_meaning(arguments[0], {arguments.begin() + 1, arguments.end()});
  if (is({"torch.wait", "ops.prim.awaitable_wait", "ops.prim.awaitable_nowait"}, 1))
    return arguments[0];
  if (is({"getattr"}, 2) && value_of(arguments[1])->constant())
    return attribute_of(arguments[0], arguments[1].value->constant()->as<std::string>());
  for (const auto& [builtin, kind] : kBuiltins) {
    if (builtin == name) return call_operator(kind, arguments);
  }

  const std::string scope = name.substr(0, name.rfind('.'));
  const std::string last = name.substr(name.rfind('.') + 1);
  if (scope == "torch") return call_operator(operator_kind("aten", last), arguments);
  if (scope.starts_with("ops."))
    return call_operator(operator_kind(scope.substr(4), last), arguments);
  if (!name.starts_with("__torch__.")) return unknown(operator_kind("python", last), arguments);

  if (last == "__new__") {
    const Type type = Type::other(scope);
    return archive_.code.find_class(scope) ? add("prim::CreateObject", {}, type)
                                           : unknown("prim::CreateNativeObject", {});
  }
  if (const ScriptFunction function = archive_.code.find_function(name); function.definition)
    return call(function, arguments);
  const Class* named = archive_.code.find_class(name);
  require(named && named->kind == Class::Kind::kNamedTuple, "it lacks the function {:.200}", name);
  return add(kTupleConstruct, arguments, Type::other(name));
}

Compiler::Meaning Compiler::call_method(const Meaning& owner, std::string_view name,
                                        Meanings arguments) {
  const Class* of =
      owner.module ? modules_.at(owner.module).of : archive_.code.class_of(owner.type);
  const bool is_known = owner.module || (of && of->kind == Class::Kind::kPlain);
  if (is_known && !of->methods.contains(name))
    return call_meaning(attribute_of(owner, name), arguments);
  arguments.insert(arguments.begin(), owner);
  if (is_known) return call(of->methods.at(name), arguments);
  if (owner.type.is(Type::Kind::kOther) || owner.type.is(Type::Kind::kUntyped))
    return unknown(operator_kind("method", name), arguments);
  return call_operator(operator_kind("aten", name), std::move(arguments));
}

/// Before version 4, the division of integers was truncated. Before 5, `full` made floats by
/// default, and before 8 and 9, `linspace` and `logspace` took 100 steps.
void Compiler::upgrade(const std::string& kind, Meanings& arguments) {
  using enum Type::Kind;
  const int64_t version = archive_.version;
  const auto keyword = [](Meaning meaning, std::string_view name) {
    meaning.keyword = name;
    return meaning;
  };
  if (version < 4 && (kind == "aten::div" || kind == "aten::div_") && arguments.size() == 2 &&
      arguments[0].type.is(kTensor) && !arguments[1].type.is(kFloat)) {
    const auto is_real = [&](const Meaning& x) {
      return x.type.is(kTensor) ? add("aten::is_floating_point", {x}, kBool)
                                : add("prim::isinstance", {x, constant("(float)")}, kBool);
    };
    const auto giving = [&](const Datum& mode) {
      return [=, this](const auto&) { return GraphBuilder::Values{builder.constant(mode)}; };
    };
    Value* mode = builder.branch(
        add("aten::__or__", {is_real(arguments[0]), is_real(arguments[1])}, kBool).value,
        giving({}), giving("trunc"))[0];
    mode->type = Type::optional(kString);
    arguments.push_back(keyword({mode, mode->type}, "rounding_mode"));
  }
  if (version < 5 && kind == "aten::full" && arguments.size() >= 2 &&
      !arguments[1].type.is(kFloat)) {
    const auto dtype = std::ranges::find(arguments, "dtype", &Meaning::keyword);
    if (dtype == arguments.end() || dtype->type.is(kNone))
      arguments[1] = add("aten::Float", {arguments[1]}, kFloat);
  }
  if (((version < 8 && kind == "aten::linspace") || (version < 9 && kind == "aten::logspace")) &&
      arguments.size() >= 2) {
    if (arguments.size() == 2 || !arguments[2].keyword.empty())
      arguments.insert(arguments.begin() + 2, constant({}));
    if (arguments[2].type.is(kNone)) arguments[2] = constant(100);
  }
}

Compiler::Meaning Compiler::call_operator(const std::string& kind, Meanings arguments) {
  require<Unsupported>(!is_reserved(kind), "it calls {}, which PyTorch does not write", kind);
  upgrade(kind, arguments);
  const Class* first = arguments.empty() ? nullptr : archive_.code.class_of(arguments[0].type);
  if (first && first->kind == Class::Kind::kEnum && (kind == "aten::eq" || kind == "aten::ne"))
    return add(kind, arguments, Type::Kind::kBool, {{"overload", Datum("enum")}});

  const std::optional<Match> match = overloads_.match(
      kind, mapped(arguments, [](const Meaning& x) { return ArgumentType{x.keyword, x.type}; }));
  if (!match) {
    // The graph's own kinds must keep their forms.
    const bool is_graph_kind =
        kind.starts_with("prim::") && std::isupper(static_cast<unsigned char>(kind[6]));
    return unknown(is_graph_kind ? "script::" + kind.substr(6) : kind, arguments);
  }
  Meanings operands;
  for (const std::optional<size_t>& given : match->operands)
    operands.push_back(
        given ? arguments[*given]
              : constant(match->schema->arguments[operands.size()].default_value.value()));
  const Node* node = insert(kind, operands, match->results, match->attributes);

  Meanings results;
  for (Value* value : node->outputs()) results.push_back({value, match->results[results.size()]});
  if (results.empty()) return constant({});
  return results.size() == 1 ? results[0] : tuple_of(results);
}

}  // namespace fuseline::script
