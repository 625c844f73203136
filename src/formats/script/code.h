#pragma once

// The functions, classes and types that an archive's code defines. A file is read when it is first
// needed. A class, a named tuple or an enum is a `Type` of the kind `kOther`, by its full name.

#include <map>
#include <memory>

#include "formats/script/syntax.h"
#include "formats/zip_archive.h"
#include "fuseline/ir/type.h"

namespace fuseline::script {

struct SourceFile {
  std::string entry;  ///< Without the archive's folder.
  std::string text;
  std::vector<Statement> statements;
};

struct ScriptFunction {
  const Statement* definition = nullptr;
  const SourceFile* file = nullptr;
};

struct Class {
  enum class Kind : uint8_t { kPlain, kModule, kNamedTuple, kEnum, kInterface };

  Kind kind = Kind::kPlain;
  std::vector<std::string> fields;  ///< In order.
  std::map<std::string, const Expression*, std::less<>> types;
  std::map<std::string, const Expression*, std::less<>> constants;  ///< An enum's members too.
  std::map<std::string_view, ScriptFunction> methods;
  bool has_hooks = false;
};

class ScriptCode {
 public:
  /// `root` is the archive's one folder.
  ScriptCode(ZipArchive& archive, std::string root) : archive_(archive), root_(std::move(root)) {}

  /// These take a full name, as in `__torch__.models.Net`. They give nothing if the archive lacks
  /// it, as it does a class that is written in C++.
  const Class* find_class(const std::string& name);
  ScriptFunction find_function(const std::string& name);

  /// In the first format, the methods of a module are the functions of a file, if it has any.
  /// Returns the name of its class.
  std::string add_module_class(const std::string& entry);

  /// The class that `type` names, or null.
  const Class* class_of(const Type& type);

  Type type_of(const Expression& annotation);

  /// The types of the items of a tuple, named or not.
  std::optional<std::vector<Type>> item_types(const Type& type);

  /// The type that a value of `type` has in a graph.
  Type in_graph(const Type& type, int depth = 0);

 private:
  const SourceFile& read(const std::string& entry);
  void load_scope_of(const std::string& name);

  ZipArchive& archive_;
  std::string root_;
  size_t bytes_read_ = 0;
  int64_t type_parts_ = 0;
  std::map<std::string, SourceFile> files_;
  std::map<std::string, Class> classes_;
  std::map<std::string, ScriptFunction> functions_;
};

}  // namespace fuseline::script
