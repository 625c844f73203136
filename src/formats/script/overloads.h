#pragma once

// An archive's code names no overload, and leaves out arguments that have their defaults. So each
// call is matched against the operator's schemas, by the types of its arguments.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/formats/graph_file.h"
#include "ops/schema.h"

namespace fuseline::script {

struct ArgumentType {
  std::string_view keyword;
  Type type;
};

struct Match {
  const Schema* schema;

  /// For each operand, the number of the argument that it is, or none for the parameter's default.
  std::vector<std::optional<size_t>> operands;

  std::vector<Type> results;
  std::vector<Attribute> attributes;
};

class Overloads {
 public:
  explicit Overloads(ForeignSchemas foreign) : foreign_(std::move(foreign)) {}

  /// The table's overloads come first, then TorchScript's own, and then the foreign ones.
  std::optional<Match> match(const std::string& name, const std::vector<ArgumentType>& arguments);

 private:
  struct Candidate {
    Schema schema;
    std::vector<Attribute> attributes;
  };

  const std::vector<Candidate>& own(const std::string& name);
  const std::vector<Candidate>& foreign(const std::string& name);

  ForeignSchemas foreign_;
  std::map<std::string, std::vector<Candidate>> own_;
  std::map<std::string, std::vector<Candidate>> foreign_by_name_;
};

}  // namespace fuseline::script
