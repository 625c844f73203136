// See `compiler.h`.

#include <set>

#include "formats/script/compiler.h"
#include "fuseline/interp/interpreter.h"
#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "ir/scanner.h"
#include "ops/operator.h"
#include "passes/lower_script.h"

namespace fuseline::script {
namespace {

/// It is refused, with the name of its kind, if the program turns out to need it.
Datum unsupported_value(const std::string& kind) {
  std::string name = as_name(kind.substr(kind.rfind('.') + 1));
  std::ranges::replace_if(name, [](unsigned char c) { return c > 127; }, '_');
  return Opaque{std::make_shared<std::string>(name)};
}

Type type_of_constant(const Datum& datum) {
  if (datum.is<Opaque>()) return {};
  if (!datum.items()) return Type::of(datum).erased();
  const std::vector<Type> types = mapped(*datum.items(), type_of_constant);
  if (datum.is<Tuple>()) return Type::tuple(types);
  Type common = types.empty() ? Type() : types[0];
  for (const Type& type : types) common = common_type(common, type);
  if (datum.is<List>()) return Type::list(common);
  return common.elements().size() == 2 ? Type::dict(common.elements()[0], common.elements()[1])
                                       : Type::dict({}, {});
}

}  // namespace

Compiler::Meaning Compiler::constant(const Datum& datum, const Type& declared,
                                     const std::string& name) {
  const Type type = declared.is(Type::Kind::kUntyped) ? type_of_constant(datum) : declared;
  return {build(datum, archive_.code.in_graph(type), name), type};
}

Value* Compiler::build(const Datum& datum, const Type& declared, const std::string& name) {
  const Archive::Effort effort(
      archive_, name.size() + (datum.is<std::string>() ? datum.as<std::string>().size() : 0));
  if (datum.is<Opaque>()) {
    const auto& kind = *static_cast<const std::string*>(datum.as<Opaque>().object.get());
    Value* value = builder.insert_outside("prim::Constant_of_" + kind, {}, declared);
    value->node()->attributes = {{"schema", Datum("")}};
    return value;
  }
  if (datum.is<Tensor>()) {
    // Tied weights are one.
    const auto& tensor = datum.as<Tensor>();
    std::vector<Value*>& known = weights_[tensor.address()];
    const Archive::Effort search(archive_, known.size() * 16);
    for (Value* value : known) {
      if (tensor.numel() > 0 && value->constant()->identical(datum)) return value;
    }
    Value* value = builder.weight(tensor, tensor.sizes().empty() ? "" : name);
    value->name = name;
    if (tensor.numel() > 0) known.push_back(value);
    return value;
  }
  if (!datum.items()) return builder.constant(datum);

  std::vector<Value*> items;
  for (const Datum& item : *datum.items()) {
    const std::string inner = fmt::format("{}.{}", name, items.size());
    for (const Datum& part : datum.is<Dict>() ? *item.items() : std::vector{item})
      items.push_back(build(part, {}, inner));
  }
  if (datum.is<Tuple>())
    return builder.insert_outside(kTupleConstruct, items,
                                  Type::tuple(std::vector<Type>(items.size())));
  const Type& type = declared.is(Type::Kind::kOptional) ? declared.element() : declared;
  if (datum.is<List>())
    return builder.insert_outside(kListConstruct, items,
                                  type.is(Type::Kind::kList) ? type : Type::list({}));
  return builder.insert_outside("prim::DictConstruct", items,
                                type.is(Type::Kind::kDict) ? type : Type::dict({}, {}));
}

Datum Compiler::datum_of(const Pickled& pickled, int depth) {
  const Archive::Effort effort(archive_,
                               64 + (pickled.datum.is<std::string>() ? pickled.text().size() : 0));
  require(depth < kMaxNesting / 4, "one of its values nests too deeply, or holds itself");
  const auto inner = [&](const Pickled* item) { return datum_of(*item, depth + 1); };
  using enum Pickled::Kind;
  if (pickled.kind == kPlain) return pickled.datum;
  if (pickled.kind == kList) return List{mapped(pickled.items, inner)};
  if (pickled.kind == kTuple) return Tuple{mapped(pickled.items, inner)};

  Dict dict;
  for (size_t index = 0; pickled.kind == kDict && index < pickled.items.size(); index += 2)
    dict.items.emplace_back(Tuple{{inner(pickled.items[index]), inner(pickled.items[index + 1])}});
  if (pickled.kind == kDict) return dict;

  const Class* of = archive_.code.find_class(pickled.name);
  if (of && pickled.kind == kMember) {
    const Datum value = inner(&pickled.item(0));
    for (const auto& [name, member] : of->constants) {
      const Archive::Effort search(archive_);
      if (member->constant.identical(value)) return Tuple{{name, value}};
    }
  }
  if (!of || of->kind != Class::Kind::kPlain || pickled.kind != kObject)
    return unsupported_value(pickled.name);
  for (const auto& [name, field] : fields_of(pickled, *of))
    dict.items.emplace_back(Tuple{{name, field.pickled ? inner(field.pickled) : field.restored}});
  return dict;
}

Compiler::Fields Compiler::fields_of(const Pickled& object, const Class& of) {
  Fields fields;
  const Pickled& state = object.item(0);
  const Archive::Effort effort(archive_, 64 * state.items.size());
  const auto restore = of.methods.find("__setstate__");
  if (restore == of.methods.end()) {
    require(state.kind == Pickled::Kind::kDict, "an object of {} has no attributes", object.name);
    for (size_t index = 0; index < state.items.size(); index += 2)
      fields[state.item(index).text()].pickled = state.items[index + 1];
    return fields;
  }

  // The method fills in an object of a plain class with the same attributes.
  const auto compute = [&](Compiler& inner) {
    const Meaning self = inner.add("prim::CreateObject", {}, Type::other(object.name));
    inner.call(restore->second, {self, inner.constant(datum_of(state))});
    return self;
  };
  const Datum restored = fold(compute, fmt::format("the __setstate__ of {}", object.name));
  for (const Datum& item : restored.as<Dict>().items)
    fields[item.items()->at(0).as<std::string>()].restored = item.items()->at(1);
  return fields;
}

Compiler::Meaning Compiler::module_of(const Pickled& object, const std::string& path) {
  constexpr size_t kMostPathBytes = 4096;
  require(path.size() <= kMostPathBytes, "the path of a module has more than {} bytes",
          kMostPathBytes);
  if (!modules_.contains(&object)) {
    const Class* of = archive_.code.find_class(object.name);
    require(object.kind == Pickled::Kind::kObject && of, "it holds no module");
    modules_[&object] = {path, of, fields_of(object, *of)};
  }
  return {.module = &object};
}

Datum Compiler::evaluate(const Expression& expression) {
  if (expression.is(Expression::Kind::kConstant)) return expression.constant;
  return fold([&](Compiler& inner) { return inner.compile(expression, {}); }, "a default");
}

/// Loading runs no code. So this only lets the optimiser fold constants, which it does within
/// limits, and refuses what is left.
Datum Compiler::fold(const std::function<Meaning(Compiler&)>& compute, std::string_view what) {
  constexpr size_t kWorkOfFolding = 1 << 18;
  const Archive::Effort effort(archive_, kWorkOfFolding);
  Compiler inner(archive_, overloads_);
  Graph& graph = inner.builder.graph;

  // The passes would not fold what is returned, so an operator that they do not know takes it.
  constexpr std::string_view kKeep = "script::keep";
  inner.insert(kKeep, {compute(inner)}, {},
               {{"schema", Datum(fmt::format("{}(Any value) -> ()", kKeep))}});
  passes::lower_script(graph);
  graph.lint();
  passes::optimize(graph);

  Node* keep = graph.nodes().back();
  std::set<std::string> needed;
  for (const Node* node : graph.nodes()) {
    const Operator* op = node->blocks().empty() ? find_operator(*node) : nullptr;
    const bool is_done = node->kind == kConstant || (op && op->has(kMovesItems));
    if (!is_done && (node != keep || node->kind != kKeep)) needed.insert(node->kind);
  }
  require<Unsupported>(needed.empty() && keep->kind == kKeep,
                       "{} needs {}, and loading a file runs no code", what,
                       join(needed, std::identity()));
  graph.add_output(keep->inputs().at(0));
  keep->erase();
  return interpret(graph, {}).at(0);
}

}  // namespace fuseline::script
