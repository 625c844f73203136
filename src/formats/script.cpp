#include "formats/script.h"

#include <ranges>

#include "formats/json.h"
#include "formats/script/compiler.h"
#include "fuseline/support/ranges.h"
#include "passes/lower_script.h"

namespace fuseline {
namespace {

using script::Class;
using script::ScriptCode;

/// Null if Python has the values of `type` as a graph does. Else a list of its kind, its name, its
/// fields and the same for its parts.
Json recipe_for(const Type& type, ScriptCode& code) {
  const Class* named = code.class_of(type);
  const auto parts = mapped(code.item_types(type).value_or(type.elements()),
                            [&](const Type& part) { return recipe_for(part, code); });
  if (!named && all_of(parts, [](const Json& part) { return part.is_null(); })) return nullptr;

  const char* kind = "TupleType";
  if (type.is(Type::Kind::kList)) kind = "ListType";
  if (type.is(Type::Kind::kDict)) kind = "DictType";
  if (type.is(Type::Kind::kOptional)) kind = "OptionalType";
  const bool has_fields = named && named->kind == Class::Kind::kNamedTuple;
  if (named && !has_fields) kind = named->kind == Class::Kind::kEnum ? "EnumType" : "ClassType";
  return Json::array(
      {kind, named ? type.str() : "", has_fields ? Json(named->fields) : Json::array(), parts});
}

Model compile_forward(script::Archive& archive, const ForeignSchemas& foreign) {
  script::Overloads overloads(foreign);
  script::Compiler compiler(archive, overloads);
  script::Compiler::Meanings arguments{compiler.module_of(*archive.module, "")};
  const Class& of = *archive.code.find_class(archive.module->name);
  require<Unsupported>(!of.has_hooks,
                       "the module has hooks of its own; save a module that holds it");
  require<Unsupported>(of.methods.contains("forward"), "the module has no forward");
  const script::ScriptFunction& forward = of.methods.at("forward");

  Model model;
  Json::array_t names;
  bool converts = false;
  for (const script::Statement& parameter : forward.definition->parameters | std::views::drop(1)) {
    const std::string name(parameter.name);
    const Type type = parameter.type ? archive.code.type_of(*parameter.type) : Type::tensor();
    arguments.push_back(
        {compiler.builder.graph.add_input(archive.code.in_graph(type), name), type});
    if (parameter.value) model.defaults[name] = compiler.evaluate(*parameter.value);
    converts |= !recipe_for(type, archive.code).is_null();
    names.emplace_back(name);
  }
  const script::Compiler::Meaning result = compiler.call(forward, arguments);
  compiler.builder.graph.add_output(compiler.value_of(result));

  archive.code.in_graph(result.type);  // This refuses a named tuple that holds itself.
  const Json calling{{"parameters", names},
                     {"converts", converts},
                     {"recipe", recipe_for(result.type, archive.code)}};
  model.calling = calling.dump(-1, ' ', false, Json::error_handler_t::replace);
  model.graph = std::move(compiler.builder.graph);
  passes::lower_script(model.graph);
  model.graph.lint();
  return model;
}

}  // namespace

std::optional<std::string> find_script_root(const ZipArchive& zip) {
  if (zip.names().empty()) return std::nullopt;
  const std::string& first = zip.names().front();
  const std::string root = first.substr(0, first.find('/') + 1);
  return zip.has(root + "constants.pkl") || zip.has(root + "model.json") ? std::optional(root)
                                                                         : std::nullopt;
}

Model read_script(ZipArchive& zip, const std::string& root, const ForeignSchemas& foreign) {
  script::Archive archive(zip, root);
  return compile_forward(archive, foreign);
}

}  // namespace fuseline
