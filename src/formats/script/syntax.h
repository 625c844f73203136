#pragma once

// The source that `torch.jit.save` prints. It is a small subset of Python: it has no operators,
// since each is a call, and only the last statement of a function returns.

#include <optional>
#include <string>
#include <vector>

#include "fuseline/ir/datum.h"

namespace fuseline::script {

struct Expression {
  enum class Kind : uint8_t {
    kConstant,
    kName,       ///< It has a `name`.
    kAttribute,  ///< The `name` of its one part.
    kCall,       ///< The first part is called with the others.
    kIndex,      ///< The first part is indexed with the others.
    kSlice,      ///< From the first part to the second.
    kTuple,
    kList,
    kDict,  ///< Its parts are each key, and then that key's value.
  };

  bool is(Kind other) const { return kind == other; }

  /// The text of a name with its attributes, as in `torch.add`. It is empty for anything else.
  std::string dotted() const;

  Kind kind = Kind::kConstant;
  uint32_t offset = 0;  ///< Where it starts in its file.
  std::string_view name;
  std::string_view keyword;  ///< If it is an argument that has one.
  Datum constant;
  std::vector<Expression> parts;
};

struct Statement {
  enum class Kind : uint8_t {
    kAssign,  ///< `targets = value`. There may be no targets, or a `type` and no value.
    kIf,
    kFor,  ///< The one target counts up to `value`.
    kWhile,
    kWith,  ///< It may have a target.
    kReturn,
    kFunction,  ///< Its `parameters` have a name, a type and a default. `type` is its result's.
    kClass,     ///< `type` is its base.
  };

  Kind kind = Kind::kAssign;
  int line = 0;
  std::string_view name;  ///< The name of a function or a class.
  std::vector<Expression> targets;
  bool unpacks = false;  ///< The targets are followed by a comma, or there are several.
  std::optional<Expression> type;
  std::optional<Expression> value;
  std::vector<Statement> parameters;
  std::vector<Statement> body;
  std::vector<Statement> otherwise;
};

/// The result points into `text`. `origin` names that in messages.
std::vector<Statement> parse_script(std::string_view text, const std::string& origin);

}  // namespace fuseline::script
