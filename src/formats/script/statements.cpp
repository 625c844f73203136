// See `compiler.h`.

#include <set>

#include "formats/script/compiler.h"
#include "fuseline/support/ranges.h"
#include "passes/lower_script.h"

namespace fuseline::script {
namespace {

using Names = std::set<std::string_view>;

void collect_assigned(const std::vector<Statement>& statements, Names& names, Archive& archive) {
  for (const Statement& statement : statements) {
    const Archive::Effort effort(archive, statement.targets.size());
    if (statement.kind == Statement::Kind::kFunction) continue;
    for (const Expression& target : statement.targets) {
      if (target.is(Expression::Kind::kName)) names.insert(target.name);
    }
    collect_assigned(statement.body, names, archive);
    collect_assigned(statement.otherwise, names, archive);
  }
}

}  // namespace

Type common_type(const Type& a, const Type& b) {
  using enum Type::Kind;
  if (a == b) return a;
  if (a.is(kUntyped) || b.is(kUntyped)) return kUntyped;
  if (b.is(kNone) || (b.is(kOptional) && !a.is(kNone) && !a.is(kOptional)))
    return common_type(b, a);
  if (a.is(kNone)) return b.is(kOptional) ? b : Type::optional(b);
  if (a.is(kOptional))
    return common_type(kNone, common_type(a.element(), b.is(kOptional) ? b.element() : b));
  if (a.is(kTuple) && b.is(kTuple) && a.elements().size() == b.elements().size()) {
    std::vector<Type> items;
    for (const Type& item : a.elements())
      items.push_back(common_type(item, b.elements()[items.size()]));
    return Type::tuple(std::move(items));
  }
  const auto is_number = [](const Type& type) {
    return type.is(kInt) || type.is(kFloat) || type.is(kScalar);
  };
  return is_number(a) && is_number(b) ? kScalar : kUntyped;
}

const Compiler::Meaning* Compiler::Scope::find(std::string_view name) const {
  const auto found = variables.find(name);
  if (found != variables.end()) return &found->second;
  return outer ? outer->find(name) : nullptr;
}

void Compiler::run(std::span<const Statement> statements, Scope& scope) {
  for (const Statement& statement : statements) {
    const Archive::Effort effort(archive_);
    line_ = statement.line;
    using enum Statement::Kind;
    switch (statement.kind) {
      case kAssign: run_assignment(statement, scope); break;
      case kIf: run_branch(statement, scope); break;
      case kFor:
      case kWhile: run_loop(statement, scope); break;
      case kWith: run_with(statement, scope); break;
      case kFunction:
        scope.variables[statement.name] = {.closure = {&statement, file_}, .closure_scope = &scope};
        break;
      default: fail<Unsupported>("it has a statement that PyTorch does not write there");
    }
  }
}

void Compiler::run_assignment(const Statement& statement, Scope& scope) {
  if (!statement.value) fail("it declares a variable without a value");
  const Expression& source = *statement.value;
  if (!statement.unpacks) {
    const Meaning meaning = statement.type
                                ? compile_as(source, archive_.code.type_of(*statement.type), scope)
                                : compile(source, scope);
    for (const Expression& target : statement.targets) assign(target, meaning, scope);
    return;
  }
  const size_t count = statement.targets.size();
  const bool is_parallel = source.is(Expression::Kind::kTuple) && source.parts.size() == count;
  const Meanings items =
      is_parallel ? compile_all(source.parts, scope) : unpack(compile(source, scope), count);
  for (size_t index = 0; index < count; ++index)
    assign(statement.targets[index], items[index], scope);
}

void Compiler::assign(const Expression& target, Meaning meaning, Scope& scope) {
  if (target.is(Expression::Kind::kName)) {
    if (meaning.value && meaning.value->name.empty() && !target.name.starts_with('_') &&
        !meaning.value->constant())
      meaning.value->name = target.name.substr(0, 64);
    scope.variables[target.name] = std::move(meaning);
    return;
  }
  require<Unsupported>(target.is(Expression::Kind::kAttribute),
                       "it assigns to what is no variable or attribute");
  const Meaning owner = compile(target.parts[0], scope);
  if (!owner.module) {
    insert("prim::SetAttr", {owner, meaning}, {}, {{"name", Datum(std::string(target.name))}});
    return;
  }
  const std::string& path = modules_.at(owner.module).path;
  insert(passes::kSetModuleAttribute, {meaning}, {},
         {{"name", Datum(path + std::string(target.name))}});
}

Compiler::Meanings Compiler::unpack(const Meaning& sequence, size_t count) {
  const bool is_list = sequence.type.is(Type::Kind::kList);
  const std::vector<Type> types =
      archive_.code.item_types(sequence.type)
          .value_or(std::vector<Type>(count, is_list ? sequence.type.element() : Type()));
  require(types.size() == count, "it unpacks {} items into {} variables", types.size(), count);

  // The results of an operator have only been put in a tuple to be passed on here.
  Node* packing = value_of(sequence)->node();
  const std::vector<Value*> values =
      packing->kind == kTupleConstruct && packing->inputs().size() == count
          ? packing->inputs()
          : insert(is_list ? "prim::ListUnpack" : "prim::TupleUnpack", {sequence}, types)
                ->outputs();
  Meanings items;
  for (Value* value : values) items.push_back({value, types[items.size()]});
  return items;
}

void Compiler::add_block(Node* node, const std::vector<Type>& types,
                         const GraphBuilder::Body& body) {
  require(++open_blocks_ < kMaxNesting / 2, "its branches and loops nest too deeply");
  builder.add_block(
      node, mapped(types, [&](const Type& type) { return archive_.code.in_graph(type); }), body);
  --open_blocks_;
}

/// A variable that one side has assigned, and that both sides have, is a result.
void Compiler::run_branch(const Statement& statement, Scope& scope) {
  const Meaning condition = compile(statement.value.value(), scope);
  locate(statement.value.value());
  Node* node = insert(kIf, {condition}, {});
  Scope sides[2] = {{&scope}, {&scope}};
  Names assigned;
  for (Scope& side : sides) {
    add_block(node, {}, [&](const auto&) {
      run(&side == sides ? statement.body : statement.otherwise, side);
      return GraphBuilder::Values();
    });
    for (const auto& [name, meaning] : side.variables) assigned.insert(name);
  }

  for (const std::string_view name : assigned) {
    const Meaning* a = sides[0].find(name);
    const Meaning* b = sides[1].find(name);
    if (!a || !b) continue;
    if (a->module && a->module == b->module) {
      scope.variables[name] = Meaning(*a);
    } else if (!a->value || !b->value) {
      scope.variables[name] = unknown("prim::ModuleAsValue", {});
    } else {
      const Type type = common_type(a->type, b->type);
      node->blocks()[0]->add_output(a->value);
      node->blocks()[1]->add_output(b->value);
      scope.variables[name] = {builder.graph.add_result(node, archive_.code.in_graph(type)), type};
    }
  }
}

/// A variable that the body assigns, and that is there before it, is carried. The condition of a
/// `while` is a variable, which is true within the loop and false after it.
void Compiler::run_loop(const Statement& statement, Scope& scope) {
  const bool counts = statement.kind == Statement::Kind::kFor;
  const Expression& given = statement.value.value();
  require<Unsupported>(counts || given.is(Expression::Kind::kName),
                       "the condition of a loop is no variable");
  const Meaning start = compile(given, scope);
  Meanings operands =
      counts ? Meanings{start, constant(true)} : Meanings{constant(int64_t{INT64_MAX}), start};

  Names carried;
  collect_assigned(statement.body, carried, archive_);
  std::erase_if(carried, [&](std::string_view name) {
    return !scope.find(name) || (!counts && name == given.name);
  });
  std::vector<Type> types;
  for (const std::string_view name : carried)
    types.push_back(operands.emplace_back(*scope.find(name)).type);
  const auto bind = [&](Scope& to, const std::vector<Value*>& values, size_t skipped) {
    for (size_t index = 0; const std::string_view name : carried) {
      to.variables[name] = {values[skipped + index], types[index]};
      ++index;
    }
  };

  locate(given);
  Node* node = insert(kLoop, operands, types);
  std::vector<Type> inputs{Type::Kind::kInt};
  append(inputs, types);
  add_block(node, inputs, [&](const std::vector<Value*>& values) {
    Scope inner{&scope};
    bind(inner, values, 1);
    counts ? assign(statement.targets.at(0), {values[0], Type::Kind::kInt}, inner)
           : assign(given, constant(true), inner);
    run(statement.body, inner);
    std::vector<Value*> outputs{value_of(counts ? constant(true) : compile(given, inner))};
    for (const std::string_view name : carried) outputs.push_back(value_of(*inner.find(name)));
    return outputs;
  });
  bind(scope, node->outputs(), 0);
  if (!counts) assign(given, constant(false), scope);
}

void Compiler::run_with(const Statement& statement, Scope& scope) {
  const Meaning manager = compile(statement.value.value(), scope);
  const std::vector<Attribute> attributes{{"context", Datum(manager.type.str())},
                                          {"schema", Datum("")}};
  const Meaning entered = add("prim::Enter", {manager}, {}, attributes);
  for (const Expression& target : statement.targets) assign(target, entered, scope);
  run(statement.body, scope);
  add("prim::Exit", {manager}, {}, attributes);
}

}  // namespace fuseline::script
