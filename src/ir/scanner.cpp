#include "ir/scanner.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "fuseline/ir/graph.h"
#include "fuseline/support/error.h"

namespace fuseline {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";  // What web pages indent with.
constexpr size_t kNotFound = std::string_view::npos;

bool is_continuation(char c) { return (c & 0xC0) == 0x80; }

size_t count_characters(std::string_view text) {
  return std::count_if(text.begin(), text.end(), [](char c) { return !is_continuation(c); });
}

/// A line ends at a line feed, or at a carriage return that none follows.
int count_lines(std::string_view text, size_t begin, size_t end) {
  int lines = 0;
  for (size_t at = begin; at < end; ++at) {
    lines += text[at] == '\n' || (text[at] == '\r' && !text.substr(at + 1).starts_with('\n'));
  }
  return lines;
}

/// The bytes of the character that `text` starts with, or 0 if that is not valid UTF-8.
size_t character_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  const size_t length = std::countl_one(lead);
  if (lead < 0xC2 || lead > 0xF4 || length > text.size() ||
      !std::ranges::all_of(text.substr(1, length - 1), is_continuation))
    return 0;
  // These exclude forms that are too long, surrogates, and code points past the last.
  const auto second = static_cast<unsigned char>(text[1]);
  const bool is_excluded = (lead == 0xE0 && second < 0xA0) || (lead == 0xED && second >= 0xA0) ||
                           (lead == 0xF0 && second < 0x90) || (lead == 0xF4 && second >= 0x90);
  return is_excluded ? 0 : length;
}

}  // namespace

std::string as_name(std::string_view text) {
  std::string name;
  name.reserve(text.size());
  while (!text.empty()) {
    const size_t length = character_length(text);
    name += length > 0 && is_name_character(text[0]) ? text.substr(0, length) : "_";
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return name;
}

Scanner::Scanner(std::string_view text, std::string origin)
    : text_(text), origin_(std::move(origin)) {
  if (text_.starts_with(kByteOrderMark)) text_.remove_prefix(kByteOrderMark.size());
  if (text_.find('\0') != kNotFound) {
    fail("{} is not UTF-8 text: it is binary, or was saved as UTF-16",
         origin_.empty() ? "the graph" : origin_);
  }
}

size_t Scanner::blank_length(size_t position) const {
  if (position >= text_.size()) return 0;
  const char c = text_[position];
  if (c == ' ' || c == '\t') return 1;
  return c == kNoBreakSpace[0] && text_.substr(position).starts_with(kNoBreakSpace) ? 2 : 0;
}

size_t Scanner::name_end(size_t position) const {
  const size_t start = position;
  while (position < text_.size() && (is_name_character(text_[position]) ||
                                     (position > start && is_continuation(text_[position])))) {
    ++position;
  }
  return position;
}

size_t Scanner::position() {
  while (position_ < text_.size()) {
    const char c = text_[position_];
    if (c > '#' && c <= '~') break;
    if (c == '#') {
      position_ = std::min(text_.find_first_of("\r\n", position_), text_.size());
    } else if (c == '\n' || c == '\r' || c == '\f') {
      ++position_;
    } else if (const size_t length = blank_length(position_)) {
      position_ += length;
    } else {
      break;
    }
  }
  return position_;
}

int Scanner::line() {
  line_ += count_lines(text_, counted_, position());
  counted_ = position_;
  return line_;
}

char Scanner::peek() { return at_end() ? '\0' : text_[position_]; }

bool Scanner::accept(std::string_view token) {
  // Most tokens are one character, and most tries fail at the first.
  if (peek() != token[0]) return false;
  if (token.size() > 1 && !text_.substr(position_).starts_with(token)) return false;
  const size_t end = position_ + token.size();
  if (is_name_character(token.back()) && name_end(end) != end) return false;
  position_ = end;
  return true;
}

void Scanner::expect(std::string_view token) {
  if (!accept(token)) fail_expecting(fmt::format("'{}'", token));
}

std::string_view Scanner::name(std::string_view what) {
  const size_t start = position();
  position_ = name_end(start);
  if (position_ == start) fail_expecting(std::string(what));
  return since(start);
}

std::optional<Scalar> Scanner::number() {
  const char* start = text_.data() + position();
  const char* end = text_.data() + text_.size();
  double real = 0;
  const auto as_real = std::from_chars(start, end, real);
  const size_t after = as_real.ptr - text_.data();
  if (as_real.ptr == start || name_end(after) != after) return std::nullopt;

  if (as_real.ptr != end && (*as_real.ptr == '+' || *as_real.ptr == '-')) {
    double imag = 0;
    const auto [last, error] = std::from_chars(as_real.ptr + (*as_real.ptr == '+'), end, imag);
    if (as_real.ec == std::errc() && error == std::errc() && last != end && *last == 'j') {
      position_ = last + 1 - text_.data();
      return Complex(real, imag);
    }
  }

  int64_t integer = 0;
  const auto as_integer = std::from_chars(start, end, integer);
  const bool whole = as_integer.ptr == as_real.ptr;
  if ((whole ? as_integer.ec : as_real.ec) != std::errc()) {
    fail_at(position_, "this number is out of range");
  }
  position_ = after;
  return whole ? Scalar(integer) : Scalar(real);
}

std::string Scanner::string() {
  const size_t start = position();
  const char quote = text_[position_++];
  const auto next = [&] {
    if (position_ == text_.size()) fail_at(start, "this string is not closed");
    return text_[position_++];
  };

  std::string value;
  for (char c = next(); c != quote; c = next()) {
    if (c == '\n' || c == '\r') fail_at(start, "this string is not closed");
    if (c == '\\') {
      c = next();
      if (const size_t escape = kEscapeLetters.find(c); escape != kNotFound) {
        c = kEscaped[escape];
      } else if (c >= '0' - 2 && c < '8') {
        // Three octal digits. PyTorch writes those of a byte above 127 as if they were negative.
        const int middle = next() - '0';
        c = static_cast<char>((c - '0') * 64 + middle * 8 + (next() - '0'));
      }
    }
    value += c;
  }
  return value;
}

std::string_view Scanner::rest_of_line(std::string_view lead, std::string_view stops) {
  const auto skip_blanks = [&](size_t at) {
    while (const size_t length = blank_length(at)) at += length;
    return at;
  };
  size_t start = skip_blanks(position_);
  if (!text_.substr(start).starts_with(lead)) return {};
  start = skip_blanks(start + lead.size());
  position_ = std::min(text_.find_first_of(stops, start), text_.size());
  const std::string_view rest = since(start);
  return rest.substr(0, rest.find_last_not_of(" \t") + 1);
}

std::string_view Scanner::balanced(std::string_view stops) {
  const size_t start = position();
  size_t end = start;
  for (int64_t depth = 0; depth > 0 || stops.find(peek()) == kNotFound; end = position_) {
    if (at_end()) fail_at(start, "this bracket or value is not closed");
    const char c = peek();
    if (c == '"') {
      string();
      continue;
    }
    depth += (c == '(' || c == '[' || c == '{') - (c == ')' || c == ']' || c == '}');
    if (depth < 0) fail_expecting(fmt::format("'{}'", stops.back()));
    ++position_;
  }
  position_ = end;
  return since(start);
}

Scanner::Nested::Nested(Scanner& scanner) : scanner_(scanner) {
  if (scanner_.depth_ >= kMaxNesting) {
    scanner_.fail_at(scanner_.position(), fmt::format("nested more than {} deep", kMaxNesting));
  }
  ++scanner_.depth_;
}

void Scanner::fail_at(size_t position, const std::string& message) const {
  const size_t line_start = text_.substr(0, position).find_last_of("\r\n") + 1;
  const size_t line_end = std::min(text_.find_first_of("\r\n", position), text_.size());

  // A very long line is shown around the place.
  constexpr size_t kReach = 100;
  size_t begin = position - std::min(position - line_start, kReach);
  size_t end = std::min(line_end, position + kReach);
  while (begin > line_start && is_continuation(text_[begin])) --begin;
  while (end < line_end && is_continuation(text_[end])) ++end;
  std::string shown(text_.substr(begin, end - begin));
  std::replace_if(shown.begin(), shown.end(), [](unsigned char c) { return c < ' '; }, ' ');

  fail("{}line {}, column {}: {}\n{}\n{}^", origin_.empty() ? "" : origin_ + ", ",
       1 + count_lines(text_, 0, position),
       1 + count_characters(text_.substr(line_start, position - line_start)), message, shown,
       std::string(count_characters(text_.substr(begin, position - begin)), ' '));
}

void Scanner::fail_expecting(const std::string& what) {
  const char* found = at_end() ? ", but the text ends" : "";
  fail_at(position_, "expected " + what + found);
}

}  // namespace fuseline
