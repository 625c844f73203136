#pragma once

// The pieces that C source is made of. Text that a user chose enters it only through these.

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "aot/size_space.h"

namespace fuseline::aot {

/// `text`, with an underscore for each character that an identifier cannot have.
std::string sanitized(std::string_view text);
std::string upper_case(std::string text);

/// Makes identifiers that differ from each other in upper case too.
class Identifiers {
 public:
  std::string make(std::string_view prefix, std::string_view name);

 private:
  std::set<std::string> taken_;
};

/// A string literal, for C or the assembler.
std::string c_string(std::string_view text);

/// These take the dynamic sizes from the array `sizes`.
std::string c_expression(const IntExpr& expr);
std::string c_condition(const Conditions& conditions);

/// The texts of the runtime's files and the templates, by their paths within `src`.
const std::map<std::string_view, std::string_view>& embedded_files();

/// The template `file`, with each `@key@` replaced by its value.
using Values = std::map<std::string, std::string, std::less<>>;
std::string fill_template(std::string_view file, const Values& values);

}  // namespace fuseline::aot
