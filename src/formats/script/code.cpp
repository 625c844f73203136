#include "formats/script/code.h"

#include <span>

#include "fuseline/ir/graph.h"
#include "fuseline/support/ranges.h"

namespace fuseline::script {
namespace {

constexpr size_t kMostCodeBytes = 32 << 20;
constexpr int64_t kMostTypeParts = 20'000'000;

Class::Kind kind_with_base(std::string_view base) {
  using enum Class::Kind;
  if (base == "Module") return kModule;
  if (base == "NamedTuple") return kNamedTuple;
  if (base == "Enum") return kEnum;
  return base.ends_with("Interface") ? kInterface : kPlain;
}

void add_methods(Class& to, const std::vector<Statement>& statements, const SourceFile& file) {
  for (const Statement& statement : statements) {
    if (statement.kind == Statement::Kind::kFunction)
      to.methods[statement.name] = {&statement, &file};
  }
}

/// An attribute whose name is no identifier is declared as `__annotations__["0"] = Type`.
Class class_defined_by(const Statement& definition, const SourceFile& file) {
  Class result{kind_with_base(definition.type ? definition.type->dotted() : "")};
  add_methods(result, definition.body, file);
  for (const Statement& line : definition.body) {
    if (line.kind != Statement::Kind::kAssign || line.targets.size() != 1) continue;
    const Expression& target = line.targets[0];
    if (target.is(Expression::Kind::kIndex) && line.value) {
      result.types[target.parts.back().constant.as<std::string>()] = &*line.value;
    } else if (line.value) {
      result.constants[std::string(target.name)] = &*line.value;
      result.has_hooks |= target.name.starts_with("__forward_");
    } else if (line.type) {
      result.types[result.fields.emplace_back(target.name)] = &*line.type;
    }
  }
  return result;
}

}  // namespace

const SourceFile& ScriptCode::read(const std::string& entry) {
  const auto [place, is_new] = files_.try_emplace(entry);
  SourceFile& file = place->second;
  if (!is_new) return file;
  file.entry = entry;
  file.text = archive_.text(root_ + entry, kMostCodeBytes - bytes_read_);
  bytes_read_ += file.text.size();
  file.statements = parse_script(file.text, entry);
  return file;
}

void ScriptCode::load_scope_of(const std::string& name) {
  const std::string scope = name.substr(0, name.rfind('.'));
  std::string entry = "code/" + scope;
  std::ranges::replace(entry, '.', '/');
  entry += ".py";
  if (files_.contains(entry) || !archive_.has(root_ + entry)) return;

  const SourceFile& file = read(entry);
  for (const Statement& statement : file.statements) {
    const std::string full = fmt::format("{}.{}", scope, statement.name);
    if (statement.kind == Statement::Kind::kFunction) functions_[full] = {&statement, &file};
    if (statement.kind == Statement::Kind::kClass)
      classes_[full] = class_defined_by(statement, file);
  }
}

const Class* ScriptCode::find_class(const std::string& name) {
  if (!classes_.contains(name)) load_scope_of(name);
  const auto found = classes_.find(name);
  return found == classes_.end() ? nullptr : &found->second;
}

ScriptFunction ScriptCode::find_function(const std::string& name) {
  load_scope_of(name);
  const auto found = functions_.find(name);
  return found == functions_.end() ? ScriptFunction() : found->second;
}

std::string ScriptCode::add_module_class(const std::string& entry) {
  std::string name = "__torch__.module of " + entry;
  if (classes_.contains(name)) return name;
  Class& added = classes_[name] = {Class::Kind::kModule};
  if (!entry.empty()) add_methods(added, read(entry).statements, read(entry));
  return name;
}

const Class* ScriptCode::class_of(const Type& type) {
  return type.is(Type::Kind::kOther) ? find_class(type.str()) : nullptr;
}

Type ScriptCode::type_of(const Expression& annotation) {
  using enum Type::Kind;
  if (annotation.is(Expression::Kind::kConstant)) return kNone;
  if (!annotation.is(Expression::Kind::kIndex)) {
    const std::string name = annotation.dotted();
    if (name == "Tensor") return kTensor;
    if (name == "number") return kScalar;
    for (const auto& [kind, word] : kSimpleTypes) {
      if (word == name) return kind;
    }
    require(!name.empty(), "one of its types is damaged");
    return Type::other(name);
  }

  // The tuple without items is written `Tuple[()]`.
  std::vector<Type> parts;
  for (const Expression& part : std::span(annotation.parts).subspan(1)) {
    if (!part.is(Expression::Kind::kTuple)) parts.push_back(type_of(part));
  }
  const auto is = [&, name = annotation.parts[0].dotted()](std::string_view form, size_t count) {
    return name == form && parts.size() == count;
  };
  if (is("List", 1)) return Type::list(parts[0]);
  if (is("Optional", 1)) return Type::optional(parts[0]);
  if (is("Dict", 2)) return Type::dict(parts[0], parts[1]);
  if (is("Tuple", parts.size())) return Type::tuple(parts);
  return is("Future", 1) || is("Await", 1) ? parts[0] : kUntyped;
}

std::optional<std::vector<Type>> ScriptCode::item_types(const Type& type) {
  if (type.is(Type::Kind::kTuple)) return type.elements();
  const Class* named = class_of(type);
  if (!named || named->kind != Class::Kind::kNamedTuple) return std::nullopt;
  return mapped(named->fields,
                [&](const std::string& field) { return type_of(*named->types.at(field)); });
}

Type ScriptCode::in_graph(const Type& type, int depth) {
  using enum Type::Kind;
  require(depth < kMaxNesting / 2 && ++type_parts_ <= kMostTypeParts, "its types are too large");
  const auto inner = [&](const Type& part) { return in_graph(part, depth + 1); };
  if (const std::optional<std::vector<Type>> items = item_types(type))
    return Type::tuple(mapped(*items, inner));
  if (type.is(kList)) return Type::list(inner(type.element()));
  if (type.is(kOptional)) return Type::optional(inner(type.element()));
  if (type.is(kDict)) return Type::dict(inner(type.elements()[0]), inner(type.elements()[1]));
  if (!type.is(kOther)) return type;
  const Class* named = class_of(type);
  if (!named) return kUntyped;
  return named->kind == Class::Kind::kEnum ? Type::tuple({kString, kUntyped})
                                           : Type::dict(kString, kUntyped);
}

}  // namespace fuseline::script
