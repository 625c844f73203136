// Beside each file of code lies a pickle of tuples `(offset, (source, start, end), ...)`. A source
// is
// `(text, file name, first line)`. That of a trace has no file name, and a stack for its text.

#include "formats/script/source_marks.h"

#include <algorithm>
#include <climits>

namespace fuseline::script {
namespace {

/// Beyond this much of the users' text, places are given in the archive's own code.
constexpr size_t kMostSearchedBytes = size_t{1} << 30;
constexpr size_t kMostSourceBytes = 1 << 20;

/// Each frame starts a line, as in `model.py(12): forward`. The first that is not PyTorch's is
/// best.
std::string innermost_frame(std::string_view stack) {
  std::string best;
  while (!stack.empty()) {
    const std::string_view frame = stack.substr(0, stack.find('\n'));
    stack.remove_prefix(std::min(frame.size() + 1, stack.size()));
    const size_t end = frame.find("): ");
    const size_t open = frame.rfind('(', end);
    if (end == std::string_view::npos || open == std::string_view::npos) continue;
    const bool is_own = frame.find("-packages/torch/") == std::string_view::npos;
    if (is_own || best.empty())
      best = fmt::format("{}:{}", frame.substr(0, open), frame.substr(open + 1, end - open - 1));
    if (is_own) break;
  }
  return best;
}

}  // namespace

const SourceMarks::Table& SourceMarks::table_of(const SourceFile& file) {
  const auto [place, is_new] = tables_.try_emplace(&file);
  Table& table = place->second;
  const std::string entry = root_ + file.entry + ".debug_pkl";
  if (!is_new || !archive_.has(entry)) return table;

  const Pickled* all = &pickles_.read(entry);
  if (!all->items.empty() && all->item(0).datum.is<std::string>()) {
    table.strings = &all->item(1);
    all = &all->item(2);
  }
  for (const Pickled* range : all->items) table.ranges[range->item(0).integer()] = &range->item(1);
  return table;
}

std::string SourceMarks::describe(const Table& table, const Pickled& range) {
  const auto text_of = [&](const Pickled& value) -> std::string_view {
    const Pickled& text =
        table.strings && value.datum.is<int64_t>() ? table.strings->item(value.integer()) : value;
    return text.datum.is<std::string>() ? text.text() : std::string_view();
  };
  const Pickled& source = range.item(0);
  std::string text(text_of(source.item(0)).substr(0, kMostSourceBytes));
  for (const Pickled* line : source.item(0).items)
    text += text_of(*line).substr(0, kMostSourceBytes - text.size());
  bytes_searched_ += text.size() + source.item(0).items.size();

  const std::string_view file = text_of(source.item(1)).substr(0, PATH_MAX);
  if (file.empty()) return innermost_frame(text).substr(0, PATH_MAX);
  const std::string_view before = std::string_view(text).substr(0, range.item(1).integer());
  return fmt::format(
      "{}:{}", file,
      static_cast<uint64_t>(source.item(2).integer()) + std::ranges::count(before, '\n'));
}

std::string SourceMarks::at(const SourceFile& file, uint32_t offset, int line) {
  const Table& table = table_of(file);
  const auto after = table.ranges.upper_bound(offset);
  std::string mark;
  if (after != table.ranges.begin()) {
    const Pickled* range = std::prev(after)->second;
    const auto [place, is_new] = marks_.try_emplace(range);
    if (is_new && bytes_searched_ < kMostSearchedBytes) place->second = describe(table, *range);
    mark = place->second;
  }
  if (mark.empty()) mark = fmt::format("{:.200}:{}", file.entry, line);
  std::ranges::replace_if(mark, [](unsigned char c) { return c < ' '; }, ' ');
  return mark;
}

}  // namespace fuseline::script
