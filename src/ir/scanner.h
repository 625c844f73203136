#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "fuseline/tensor/scalar.h"

namespace fuseline {

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// What the names of values, types and attributes consist of. Outside ASCII, this is the first byte
/// of a character from `À` on.
constexpr bool is_name_character(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '.' ||
         static_cast<unsigned char>(c) >= 0xC3;
}

/// `text`, with an underscore for each character that a name cannot have and for each byte that is
/// not valid UTF-8.
std::string as_name(std::string_view text);

/// The characters that a string writes as a backslash and a letter, and those letters.
inline constexpr std::string_view kEscaped = "\\\"\a\b\f\n\r\t\v";
inline constexpr std::string_view kEscapeLetters = "\\\"abfnrtv";

/// Reads the tokens of a graph's text or of a schema. White space and comments before a token are
/// skipped, so neither lines nor indentation carry meaning.
class Scanner {
 public:
  /// `origin` names the text in messages, if it is not empty.
  explicit Scanner(std::string_view text, std::string origin = "");

  /// Where the next token starts.
  size_t position();
  void rewind(size_t position) { position_ = position; }
  std::string_view since(size_t start) const { return text_.substr(start, position_ - start); }

  /// The line of the next token. Calls must not go backwards.
  int line();

  /// The next character, or 0 at the end.
  char peek();
  bool at_end() { return position() == text_.size(); }

  /// Consumes `token` if it comes next. A word must be whole.
  bool accept(std::string_view token);
  void expect(std::string_view token);

  /// A run of name characters; `what` says what was expected, should there be none.
  std::string_view name(std::string_view what);
  std::optional<Scalar> number();
  std::string string();

  /// The rest of the line up to a character of `stops`, trimmed, if `lead` comes next on the line.
  std::string_view rest_of_line(std::string_view lead, std::string_view stops);

  /// Consumes text up to the first of `stops` that is outside brackets and strings.
  std::string_view balanced(std::string_view stops);

  /// Calls `item` for each of the comma-separated items before `close`, and consumes that.
  template <class Item>
  void sequence(std::string_view close, Item item) {
    while (!accept(close)) {
      item();
      if (peek() != close[0] && !accept(",")) fail_expecting("',' or '" + std::string(close) + "'");
    }
  }

  /// Counts a level of nesting while it lives, and refuses one too many.
  class Nested {
   public:
    explicit Nested(Scanner& scanner);
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --scanner_.depth_; }

   private:
    Scanner& scanner_;
  };

  /// Throws `InvalidProgram` with the line, the column and a caret.
  [[noreturn]] void fail_at(size_t position, const std::string& message) const;
  [[noreturn]] void fail_expecting(const std::string& what);

 private:
  size_t blank_length(size_t position) const;
  size_t name_end(size_t position) const;

  std::string_view text_;
  std::string origin_;
  size_t position_ = 0;
  int depth_ = 0;
  size_t counted_ = 0;
  int line_ = 1;
};

}  // namespace fuseline
