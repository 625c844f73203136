// See `compiler.h`.

#include <charconv>

#include "formats/script/compiler.h"
#include "fuseline/support/ranges.h"
#include "passes/lower_script.h"

namespace fuseline::script {

Node* Compiler::insert(std::string_view kind, const Meanings& operands,
                       const std::vector<Type>& types, std::vector<Attribute> attributes) {
  Node* node =
      builder.insert(kind, mapped(operands, [&](const Meaning& x) { return value_of(x); }),
                     mapped(types, [&](const Type& type) { return archive_.code.in_graph(type); }));
  node->attributes = std::move(attributes);
  return node;
}

Compiler::Meaning Compiler::add(std::string_view kind, const Meanings& operands, const Type& type,
                                std::vector<Attribute> attributes) {
  return {insert(kind, operands, {type}, std::move(attributes))->output(), type};
}

// Its empty schema keeps PyTorch from running an operator of that name.
Compiler::Meaning Compiler::unknown(std::string_view kind, const Meanings& operands,
                                    const Type& type) {
  return add(kind, operands, type, {{"foreign", Datum(1)}, {"schema", Datum("")}});
}

Value* Compiler::value_of(const Meaning& meaning) {
  require(meaning.name.empty(), "it uses {:.200} as a value", meaning.name);
  return meaning.value ? meaning.value : unknown("prim::ModuleAsValue", {}).value;
}

void Compiler::locate(const Expression& expression) {
  if (!file_) return;
  builder.source.mark = archive_.marks.at(*file_, expression.offset, line_);
  const Archive::Effort effort(archive_, builder.source.mark.size() + builder.source.scope.size());
}

Compiler::Meanings Compiler::compile_all(std::span<const Expression> expressions,
                                         const Scope& scope) {
  return mapped(expressions, [&](const Expression& expression) {
    Meaning meaning = compile(expression, scope);
    meaning.keyword = expression.keyword;
    return meaning;
  });
}

Compiler::Meaning Compiler::compile(const Expression& expression, const Scope& scope) {
  const Archive::Effort effort(archive_, expression.name.size());
  using enum Expression::Kind;
  switch (expression.kind) {
    case kConstant: return constant(expression.constant);
    case kName: {
      const Meaning* variable = scope.find(expression.name);
      return variable ? *variable : Meaning{.name = std::string(expression.name)};
    }
    case kAttribute: return attribute_of(compile(expression.parts[0], scope), expression.name);
    case kCall: return compile_call(expression, scope);
    case kIndex: return compile_index(expression, scope);
    case kSlice: fail<Unsupported>("it slices what is no tuple");
    default: return compile_container(expression, std::nullopt, scope);
  }
}

/// An annotation also stands for the conversion of a tensor to a number, or to a list.
Compiler::Meaning Compiler::compile_as(const Expression& expression, const Type& type,
                                       const Scope& scope) {
  using enum Type::Kind;
  if (expression.is(Expression::Kind::kList) || expression.is(Expression::Kind::kDict)) {
    const Type& wanted = type.is(kOptional) ? type.element() : type;
    const bool is_exact = wanted.is(expression.is(Expression::Kind::kList) ? kList : kDict);
    return {
        compile_container(expression, is_exact ? std::optional(wanted) : std::nullopt, scope).value,
        type};
  }
  if (expression.is(Expression::Kind::kCall) &&
      expression.parts[0].is(Expression::Kind::kAttribute) &&
      expression.parts[0].name == "tolist") {
    int rank = 0;
    for (const Type* level = &type; level->is(kList); level = &level->element()) ++rank;
    return add("prim::tolist", {compile(expression.parts[0].parts[0], scope), constant(rank)},
               type);
  }

  Meaning meaning = compile(expression, scope);
  constexpr std::pair<Type::Kind, const char*> kImplicit[] = {{kInt, "aten::IntImplicit"},
                                                              {kFloat, "aten::FloatImplicit"},
                                                              {kScalar, "aten::ScalarImplicit"}};
  for (const auto& [kind, conversion] : kImplicit) {
    if (meaning.type.is(kTensor) && type.is(kind)) return add(conversion, {meaning}, type);
  }
  meaning.type = type;
  return meaning;
}

Compiler::Meaning Compiler::tuple_of(const Meanings& items) {
  return add(kTupleConstruct, items,
             Type::tuple(mapped(items, [](const Meaning& item) { return item.type; })));
}

Compiler::Meaning Compiler::compile_container(const Expression& expression,
                                              const std::optional<Type>& type, const Scope& scope) {
  const Meanings items = compile_all(expression.parts, scope);
  if (expression.is(Expression::Kind::kTuple)) return tuple_of(items);

  // Without items, a list is of tensors, and a dict has tensors by strings.
  const auto type_of_each = [&](size_t first, size_t step, Type::Kind usual) {
    Type common = first < items.size() ? items[first].type : usual;
    for (size_t index = first; index < items.size(); index += step)
      common = common_type(common, items[index].type);
    return common;
  };
  using enum Type::Kind;
  if (expression.is(Expression::Kind::kList))
    return add(kListConstruct, items, type ? *type : Type::list(type_of_each(0, 1, kTensor)));
  return add("prim::DictConstruct", items,
             type ? *type : Type::dict(type_of_each(0, 2, kString), type_of_each(1, 2, kTensor)));
}

Compiler::Meaning Compiler::compile_index(const Expression& expression, const Scope& scope) {
  require<Unsupported>(expression.parts.size() == 2, "it has a subscript of several indices");
  const Meaning owner = compile(expression.parts[0], scope);
  const Expression& subscript = expression.parts[1];
  const std::optional<std::vector<Type>> types = archive_.code.item_types(owner.type);
  if (types && subscript.is(Expression::Kind::kSlice)) {
    const auto bound = [&](size_t side) {
      return std::clamp<int64_t>(subscript.parts[side].constant.as<int64_t>(), 0,
                                 std::ssize(*types));
    };
    const Meanings items = unpack(owner, types->size());
    return tuple_of({items.begin() + bound(0), items.begin() + std::max(bound(0), bound(1))});
  }

  const Meaning index = compile(subscript, scope);
  locate(expression);
  const Datum* known = value_of(index)->constant();
  if (owner.module && known && known->is<std::string>())
    return attribute_of(owner, known->as<std::string>());
  if (owner.module && known && known->as<int64_t>() >= 0)
    return attribute_of(owner, std::to_string(known->as<int64_t>()));
  if (owner.module) return unknown("prim::ModuleContainerIndex", {index});
  if (!types) return call_operator("aten::__getitem__", {owner, index});

  // With an index that is not known, all items have one type.
  const int64_t count = std::ssize(*types);
  const int64_t place = known ? known->as<int64_t>() : 0;
  require(place >= -count && place < count, "the index {} is not among {} items", place, count);
  return add("prim::TupleIndex", {owner, index}, (*types)[place < 0 ? place + count : place]);
}

Compiler::Meaning Compiler::attribute_of(const Meaning& owner, std::string_view name) {
  if (owner.module) return attribute_of_module(*owner.module, name);
  if (!owner.name.empty()) return attribute_of_name(owner.name, name);
  const Class* of = archive_.code.class_of(owner.type);
  if (of && of->kind == Class::Kind::kEnum) {
    if (name == "name") return add("prim::EnumName", {owner}, Type::Kind::kString);
    require(name == "value" && !of->constants.empty(), "an enum has no attribute '{}'", name);
    return add("prim::EnumValue", {owner}, Type::of(of->constants.begin()->second->constant));
  }
  if (!of || of->kind != Class::Kind::kPlain)
    return unknown("prim::GetAttrOfUnknownObject", {owner});
  const auto declared = of->types.find(name);
  return add("prim::GetAttr", {owner},
             declared == of->types.end() ? Type() : archive_.code.type_of(*declared->second),
             {{"name", Datum(std::string(name))}});
}

Compiler::Meaning Compiler::attribute_of_name(const std::string& owner, std::string_view name) {
  if (owner == "CONSTANTS") {
    size_t number = SIZE_MAX;
    if (name.starts_with('c')) std::from_chars(name.data() + 1, name.data() + name.size(), number);
    require(number < archive_.constants.size(), "it lacks the constant {}", name);
    if (numbered_constants_.contains(number)) return numbered_constants_[number];
    const Pickled& pickled = *archive_.constants[number];
    const Type type = pickled.kind == Pickled::Kind::kObject ? Type::other(pickled.name) : Type();
    return numbered_constants_[number] =
               constant(datum_of(pickled), type, fmt::format("constants.{}", number));
  }
  const Class* of = owner.starts_with("__torch__.") ? archive_.code.find_class(owner) : nullptr;
  if (of && of->kind == Class::Kind::kEnum && of->constants.contains(name))
    return constant(Tuple{{std::string(name), of->constants.find(name)->second->constant}},
                    Type::other(owner));
  return {.name = fmt::format("{}.{}", owner, name)};
}

Compiler::Meaning Compiler::attribute_of_module(const Pickled& object, std::string_view name) {
  Module& module = modules_.at(&object);
  const auto found = module.fields.find(name);
  if (found == module.fields.end()) {
    const auto final = module.of->constants.find(name);
    require(final != module.of->constants.end(), "a module lacks the attribute '{}'", name);
    return compile(*final->second, {});
  }
  Field& field = found->second;
  const std::string path = module.path + std::string(name);
  if (field.pickled && field.pickled->kind == Pickled::Kind::kObject) {
    const Class* of = archive_.code.find_class(field.pickled->name);
    if (of && of->kind == Class::Kind::kModule) return module_of(*field.pickled, path + ".");
  }

  const auto declared = module.of->types.find(name);
  if (!field.initial.value) {
    field.initial = constant(
        field.pickled ? datum_of(*field.pickled) : field.restored,
        declared == module.of->types.end() ? Type() : archive_.code.type_of(*declared->second),
        path);
  }
  return add(passes::kGetModuleAttribute, {field.initial}, field.initial.type,
             {{"name", Datum(path)}});
}

}  // namespace fuseline::script
