// TorchScript's strings, which are bytes, and its way of turning values into them.

#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "ops/families/script/containers.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

using Text = std::string;
using Bound = std::optional<int64_t>;

constexpr std::string_view kSpaces = " \t\n\r\f\v";
constexpr int64_t kMostBytes = 1 << 28;

Text float_text(double value) {
  const bool is_whole = std::abs(value) < 1e10 && value == std::trunc(value);
  return is_whole ? fmt::format("{:.0f}.", value) : fmt::format("{:.17g}", value);
}

Text text_of(const Arg& value) {
  if (value.is<Sym>() || value.is<None>()) return value.str();
  if (value.is<Text>() || value.is<Device>()) return value.text();
  if (value.is<Real>()) return float_text(value.number().real());
  if (!value.is_sequence()) return Arg(value.number()).str();

  const std::vector<Arg>& items = value.items();
  if (value.kind() == Type::Kind::kDict)
    return "{" + join(items, [](const Arg& pair) { return join(pair.items(), text_of, ": "); }) +
           "}";
  if (!value.is_tuple()) return "[" + join(items, text_of) + "]";
  return "(" + join(items, text_of) + (items.size() == 1 ? ",)" : ")");
}

/// A tensor's elements appear only where they are known.
Text shown(const Arg& value) {
  if (!value.is<Sym>()) return text_of(value);
  const Sym flat = value.tensor().reshape({value.tensor().layout().numel()});
  std::vector<Arg> elements;
  for (int64_t index = 0; index < pin(flat.size(0)); ++index)
    elements.emplace_back(flat.tracer().read(flat.narrow(0, index, 1)));
  return fmt::format("{}\n[ {} ]", join(elements, text_of, " "), value.str());
}

Text format(const Text& pattern, Invocation& call) {
  Text text;
  size_t start = 0;
  for (size_t next = 1, mark = 0; (mark = pattern.find("{}", start)) != Text::npos;
       start = mark + 2) {
    require<ExecutionError>(next < call.arguments.size(), "the format has too few arguments");
    text += pattern.substr(start, mark - start) + shown(call.arguments[next++]);
  }
  return text + pattern.substr(start);
}

Text percent_format(const Text& pattern, Invocation& call) {
  Text text;
  size_t next = 1;
  for (size_t index = 0; index < pattern.size(); ++index) {
    const bool is_mark = pattern[index] == '%' && index + 1 < pattern.size();
    const char letter = pattern[is_mark ? ++index : index];
    if (!is_mark || letter == '%') {
      text += letter;
      continue;
    }
    require<ExecutionError>(next < call.arguments.size(), "the format has too few arguments");
    require<ExecutionError>(contains(std::string_view("sdife"), letter),
                            "%{} is not a known format", letter);
    const Arg& value = call.arguments[next++];
    if (letter == 's') text += shown(value);
    if (letter == 'd' || letter == 'i') text += std::to_string(value.number().integer());
    if (letter == 'f') text += fmt::format("{:f}", value.number().real());
    if (letter == 'e') text += fmt::format("{:e}", value.number().real());
  }
  return text;
}

Text limited(Text text) {
  require<ExecutionError>(std::ssize(text) <= kMostBytes, "a string can have at most {} bytes",
                          kMostBytes);
  return text;
}

Text repeated_text(const Text& text, int64_t times) {
  require<ExecutionError>(text.empty() || times <= kMostBytes / std::ssize(text),
                          "a string can have at most {} bytes", kMostBytes);
  Text result;
  for (; times > 0 && !text.empty(); --times) result += text;
  return result;
}

Text slice_text(const Text& text, Bound start, Bound end, Bound step) {
  Text result;
  for (const int64_t position : slice_positions(std::ssize(text), start, end, step))
    result += text[position];
  return result;
}

Text character(const Text& text, int64_t index) {
  const auto size = std::ssize(text);
  require<ExecutionError>(index >= -size && index < size, "{}", index_error(index, size));
  return {text[index < 0 ? index + size : index]};
}

/// The part that a search looks at. TorchScript counts a negative `end` from one past the last.
Text searched_part(const Text& text, int64_t start, int64_t end) {
  return slice_text(text, start, end < 0 ? std::max<int64_t>(std::ssize(text) + end + 1, 0) : end,
                    1);
}

template <bool from_the_end>
int64_t find(const Text& text, const Text& part, int64_t start, int64_t end) {
  const Text within = searched_part(text, start, end);
  const size_t found = from_the_end ? within.rfind(part) : within.find(part);
  return found == Text::npos
             ? -1
             : std::ssize(slice_text(text, 0, start, 1)) + static_cast<int64_t>(found);
}

/// Splits at most `most` times, unless that is negative.
std::vector<Text> split_at(const Text& text, const Text& separator, int64_t most) {
  require<ExecutionError>(!separator.empty(), "the separator is empty");
  std::vector<Text> parts;
  size_t start = 0;
  for (size_t end = 0;
       std::ssize(parts) != most && (end = text.find(separator, start)) != Text::npos;
       start = end + separator.size())
    parts.push_back(text.substr(start, end - start));
  parts.push_back(text.substr(start));
  return parts;
}

Arg split(const Text& text, const std::optional<Text>& separator, int64_t most) {
  std::vector<Text> parts = separator ? split_at(text, *separator, most) : std::vector<Text>();
  for (size_t start = 0;
       !separator && (start = text.find_first_not_of(kSpaces, start)) != Text::npos;)
    start +=
        parts.emplace_back(text.substr(start, text.find_first_of(kSpaces, start) - start)).size();
  return Arg::list({parts.begin(), parts.end()});
}

template <bool left, bool right>
Text strip(Text text, const Text& characters) {
  if (right) text.erase(text.find_last_not_of(characters) + 1);
  return left ? text.erase(0, text.find_first_not_of(characters)) : text;
}

template <int (*change)(int)>
Text each_changed(Text text) {
  for (char& c : text) c = static_cast<char>(change(static_cast<unsigned char>(c)));
  return text;
}

template <int (*test)(int)>
bool holds_for_each(const Text& text) {
  return !text.empty() && all_of(text, [](unsigned char c) { return test(c) != 0; });
}

template <class Number>
Number parsed(const Text& given) {
  Text text = strip<true, true>(given, Text(kSpaces));
  if (text.starts_with('+')) text.erase(0, 1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require<ExecutionError>(error == std::errc() && end == text.data() + text.size(),
                          "'{}' is not such a number", given);
  return number;
}

Arg print(Invocation& call) {
  require<Undecided>(call.tracer.has_data(), "printing is not for generated code");
  fmt::print("{}\n", join(call.arguments, shown, " "));
  std::fflush(stdout);
  return {};
}

std::string search_schema(std::string_view name, std::string_view result) {
  return fmt::format("aten::{}.str(str self, str substr, int start=0, int end=-1) -> {}", name,
                     result);
}

std::string stripping(std::string_view name) {
  return fmt::format(R"(aten::{}(str self, str chars=" \n\t\f\v") -> str)", name);
}

}  // namespace

void add_strings(Table& table) {
  table.add("aten::str(t elem) -> str", shown, kReadsData);
  table.add("aten::format(str self, ...) -> str", format, kReadsData);
  table.add("aten::percentFormat(str self, ...) -> str", percent_format, kReadsData);
  table.add("prim::Print(...) -> ()", print, kHasEffect | kReadsData);
  table.add("aten::Int.str(str a) -> int", parsed<int64_t>);
  table.add("aten::Float.str(str a) -> float", parsed<double>);

  table.add("aten::len.str(str s) -> int",
            [](const Text& text) { return int64_t{std::ssize(text)}; });
  table.add("aten::add.str(str a, str b) -> str",
            [](const Text& a, const Text& b) { return limited(a + b); });
  table.add("aten::mul.str(str a, int n) -> str", repeated_text);
  table.add(
      "aten::__getitem__.str(str s, int index) -> str prim::StringIndex(str string, int index) -> "
      "str",
      character);
  table.add("aten::slice.str(str string, int? start=None, int? end=None, int step=1) -> str",
            slice_text);
  table.add("aten::list.str(str t) -> str[]", [](const Text& text) {
    return Arg::list(mapped(text, [](char c) { return Arg(Text{c}); }));
  });
  table.add("aten::ord(str string) -> int", [](const Text& text) {
    require<ExecutionError>(text.size() == 1, "it needs one character");
    return int64_t{static_cast<unsigned char>(text[0])};
  });
  table.add("aten::chr(int i) -> str", [](int64_t code) {
    constexpr int64_t kLastCodePoint = 0x10FFFF;
    require<ExecutionError>(code >= 0 && code < kLastCodePoint, "{} is not a character", code);
    return Text{static_cast<char>(code)};
  });

  table.add("aten::__contains__.str(str self, str key) -> bool",
            [](const Text& text, const Text& part) { return text.find(part) != Text::npos; });
  table.add(search_schema("find", "int"), find<false>);
  table.add(search_schema("rfind", "int"), find<true>);
  table.add(search_schema("startswith", "bool"),
            [](const Text& text, const Text& part, int64_t start, int64_t end) {
              return searched_part(text, start, end).starts_with(part);
            });
  table.add(search_schema("endswith", "bool"),
            [](const Text& text, const Text& part, int64_t start, int64_t end) {
              return searched_part(text, start, end).ends_with(part);
            });

  table.add("aten::split.str(str self, str? separator=None, int max=-1) -> str[]", split);
  table.add("aten::join(str self, str[] values) -> str",
            [](const Text& separator, const Arg& parts) {
              return limited(join(parts.items(), text_of, separator));
            });
  table.add("aten::replace(str self, str old, str new, int max=-1) -> str",
            [](const Text& text, const Text& old, const Text& now, int64_t most) {
              return limited(join(split_at(text, old, most), std::identity(), now));
            });
  table.add(stripping("strip"), strip<true, true>);
  table.add(stripping("lstrip"), strip<true, false>);
  table.add(stripping("rstrip"), strip<false, true>);
  table.add("aten::lower(str self) -> str", each_changed<std::tolower>);
  table.add("aten::upper(str self) -> str", each_changed<std::toupper>);
  table.add(for_each_name("isdigit isdecimal isnumeric", "aten::{0}(str self) -> bool"),
            holds_for_each<std::isdigit>);
  table.add("aten::isalpha(str self) -> bool", holds_for_each<std::isalpha>);
  table.add("aten::isalnum(str self) -> bool", holds_for_each<std::isalnum>);
  table.add("aten::isspace(str self) -> bool", holds_for_each<std::isspace>);
}

}  // namespace fuseline::ops
