#include "fuseline/inspect/file_check.h"

#include "fuseline/ir/graph.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/printer.h"

namespace fuseline {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

/// Fails with the lines of `input` from the one that holds `position`.
[[noreturn]] void refuse(const std::string& problem, std::string_view input, size_t position) {
  constexpr int kLinesShown = 10;
  const std::string_view before = input.substr(0, position);
  const size_t begin = before.rfind('\n') + 1;
  size_t end = begin;
  for (int line = 0; line < kLinesShown && end < input.size(); ++line)
    end = std::min(input.find('\n', end), input.size() - 1) + 1;
  fail<Error>("{}; from line {}, the input is:\n{}", problem,
              std::count(before.begin(), before.end(), '\n') + 1, input.substr(begin, end - begin));
}

size_t find_on_next_line(std::string_view input, std::string_view text, size_t position) {
  const size_t line_end = input.find('\n', position - 1);
  if (line_end == kNowhere) return kNowhere;
  const size_t found = input.find(text, line_end + 1);
  return found <= input.find('\n', line_end + 1) ? found : kNowhere;
}

}  // namespace

FileCheck& FileCheck::add(Kind kind, std::string text, int64_t count) {
  require(!text.empty(), "a check needs some text to look for");
  checks_.push_back({kind, std::move(text), count});
  return *this;
}

FileCheck& FileCheck::check(std::string text) { return add(Kind::kPresent, std::move(text)); }

FileCheck& FileCheck::check_not(std::string text) { return add(Kind::kAbsent, std::move(text)); }

FileCheck& FileCheck::check_next(std::string text) {
  require(any_of(checks_, [](const Check& check) { return check.kind != Kind::kAbsent; }),
          "check_next needs an earlier match to follow");
  return add(Kind::kNextLine, std::move(text));
}

FileCheck& FileCheck::check_count(const std::string& text, int64_t count, bool exactly) {
  require(count >= 0, "check_count needs a count of 0 or more, not {}", count);
  if (count > 0) add(Kind::kPresent, text, count);
  return exactly || count == 0 ? check_not(text) : *this;
}

void FileCheck::run(std::string_view input) const {
  require(!checks_.empty(), "there are no checks to run");
  size_t position = 0;
  std::vector<std::string_view> banned;
  const auto pass_over = [&](size_t end) {
    for (const std::string_view text : std::exchange(banned, {})) {
      const size_t found = input.substr(0, end).find(text, position);
      if (found != kNowhere) refuse("did not expect " + quote(text), input, found);
    }
  };

  for (const Check& check : checks_) {
    if (check.kind == Kind::kAbsent) {
      banned.push_back(check.text);
      continue;
    }
    for (int64_t seen = 0; seen < check.count; ++seen) {
      const bool next_line = check.kind == Kind::kNextLine;
      const size_t found = next_line ? find_on_next_line(input, check.text, position)
                                     : input.find(check.text, position);
      if (found == kNowhere) {
        std::string problem = "expected " + quote(check.text);
        if (next_line) problem += " on the next line";
        if (check.count > 1) problem += fmt::format(" {} times, but found {}", check.count, seen);
        refuse(problem, input, position);
      }
      pass_over(found);
      position = found + check.text.size();
    }
  }
  pass_over(input.size());
}

void FileCheck::run(const Graph& graph) const { run(graph.str()); }

}  // namespace fuseline
