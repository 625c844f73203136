#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fuseline {

class Graph;

/// Checks that pieces of literal text appear in order, each after the match before it:
///
///     FileCheck().check("aten::sin").check_not("aten::sin").check_next("return").run(graph);
class FileCheck {
 public:
  /// `text` appears.
  FileCheck& check(std::string text);

  /// `text` does not appear before the next match, or before the end if there is none.
  FileCheck& check_not(std::string text);

  /// `text` appears on the line after the previous match.
  FileCheck& check_next(std::string text);

  /// `text` appears `count` times. With `exactly`, or a count of 0, `check_not(text)` follows.
  FileCheck& check_count(const std::string& text, int64_t count, bool exactly = false);

  /// Throws an `Error` that names the first check to fail and quotes the input.
  void run(std::string_view input) const;
  void run(const Graph& graph) const;

 private:
  enum class Kind : uint8_t { kPresent, kAbsent, kNextLine };

  struct Check {
    Kind kind;
    std::string text;
    int64_t count;
  };

  FileCheck& add(Kind kind, std::string text, int64_t count = 1);

  std::vector<Check> checks_;
};

}  // namespace fuseline
