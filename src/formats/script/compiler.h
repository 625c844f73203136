#pragma once

// Compiles an archive's code into a graph, with each call replaced by its body. Which module or
// function an expression means is known while it is compiled, so those never become values.
//
// `statements.cpp`, `expressions.cpp` and `calls.cpp` have a part of the syntax each, and
// `constants.cpp` has what comes from the pickles.

#include <map>
#include <span>
#include <unordered_map>

#include "formats/graph_builder.h"
#include "formats/script/archive.h"
#include "formats/script/overloads.h"

namespace fuseline::script {

class Compiler {
 public:
  struct Scope;

  /// What an expression stands for: a value, a module, a function, or a name such as `torch.add`.
  struct Meaning {
    Value* value = nullptr;
    Type type;  ///< The type of a value, as the script has it.
    const Pickled* module = nullptr;
    std::string name;
    ScriptFunction closure;
    const Scope* closure_scope = nullptr;

    std::string_view keyword;  ///< If it is an argument that has one.
  };
  using Meanings = std::vector<Meaning>;

  /// The variables that one block has assigned.
  struct Scope {
    const Scope* outer = nullptr;
    std::map<std::string_view, Meaning> variables;

    const Meaning* find(std::string_view name) const;
  };

  Compiler(Archive& archive, Overloads& overloads) : archive_(archive), overloads_(overloads) {}

  Meaning module_of(const Pickled& object, const std::string& path);
  Meaning call(const ScriptFunction& function, const Meanings& arguments,
               const Scope* outer = nullptr);
  Value* value_of(const Meaning& meaning);

  /// The value of a parameter's default.
  Datum evaluate(const Expression& expression);

  GraphBuilder builder;

 private:
  /// An attribute of an object, which is a module or else a constant.
  struct Field {
    const Pickled* pickled = nullptr;
    Datum restored;   ///< If nothing was pickled for it, this is what `__setstate__` has assigned.
    Meaning initial;  ///< Its first value in the graph, once it has been read.
  };
  using Fields = std::map<std::string, Field, std::less<>>;

  struct Module {
    std::string path;  ///< It ends in a dot, unless it is empty.
    const Class* of;
    Fields fields;
  };

  // Statements.
  void run(std::span<const Statement> statements, Scope& scope);
  void run_assignment(const Statement& statement, Scope& scope);
  void assign(const Expression& target, Meaning meaning, Scope& scope);
  Meanings unpack(const Meaning& sequence, size_t count);
  void run_branch(const Statement& statement, Scope& scope);
  void run_loop(const Statement& statement, Scope& scope);
  void run_with(const Statement& statement, Scope& scope);
  void add_block(Node* node, const std::vector<Type>& types, const GraphBuilder::Body& body);

  // Expressions.
  Meaning compile(const Expression& expression, const Scope& scope);
  Meanings compile_all(std::span<const Expression> expressions, const Scope& scope);
  Meaning compile_as(const Expression& expression, const Type& type, const Scope& scope);
  Meaning compile_container(const Expression& expression, const std::optional<Type>& type,
                            const Scope& scope);
  Meaning compile_index(const Expression& expression, const Scope& scope);
  Meaning attribute_of(const Meaning& owner, std::string_view name);
  Meaning attribute_of_name(const std::string& owner, std::string_view name);
  Meaning attribute_of_module(const Pickled& module, std::string_view name);
  Meaning tuple_of(const Meanings& items);
  void locate(const Expression& expression);

  // Calls.
  Meaning compile_call(const Expression& expression, const Scope& scope);
  std::optional<Meaning> call_with_type(std::string_view name,
                                        std::span<const Expression> arguments, const Scope& scope);
  Meaning call_meaning(const Meaning& callee, const Meanings& arguments);
  Meaning call_name(const std::string& name, const Meanings& arguments);
  Meaning call_method(const Meaning& owner, std::string_view name, Meanings arguments);
  Meaning call_operator(const std::string& kind, Meanings arguments);
  void upgrade(const std::string& kind, Meanings& arguments);

  // Constants.
  Meaning constant(const Datum& datum, const Type& type = {}, const std::string& name = "");
  Value* build(const Datum& datum, const Type& type, const std::string& name);
  Datum datum_of(const Pickled& pickled, int depth = 0);
  Fields fields_of(const Pickled& object, const Class& of);
  Datum fold(const std::function<Meaning(Compiler&)>& compute, std::string_view what);

  // Nodes. One that is `unknown` is refused if a call reaches it.
  Node* insert(std::string_view kind, const Meanings& operands, const std::vector<Type>& types,
               std::vector<Attribute> attributes = {});
  Meaning add(std::string_view kind, const Meanings& operands, const Type& type,
              std::vector<Attribute> attributes = {});
  Meaning unknown(std::string_view kind, const Meanings& operands, const Type& type = {});

  Archive& archive_;
  Overloads& overloads_;
  std::unordered_map<const Pickled*, Module> modules_;
  std::map<size_t, Meaning> numbered_constants_;
  std::unordered_map<const void*, std::vector<Value*>> weights_;  ///< By their addresses.

  const SourceFile* file_ = nullptr;
  int line_ = 0;
  int open_blocks_ = 0;
};

/// The type that both have.
Type common_type(const Type& a, const Type& b);

}  // namespace fuseline::script
