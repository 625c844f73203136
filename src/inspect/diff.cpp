#include "inspect/diff.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace fuseline {
namespace {

using Lines = std::vector<std::string_view>;

/// A line that both texts have, by its number in each.
struct Match {
  size_t before;
  size_t after;
};

Lines split_lines(std::string_view text) {
  Lines lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(lines.back().size() + 1, text.size()));
  }
  return lines;
}

/// Pairs the nth copy of a line in one text with its nth copy in the other.
std::vector<Match> match_lines(const Lines& before, const Lines& after) {
  std::unordered_map<std::string_view, std::vector<size_t>> unmatched;
  for (size_t line = after.size(); line-- > 0;) unmatched[after[line]].push_back(line);

  std::vector<Match> matches;
  for (size_t line = 0; line < before.size(); ++line) {
    std::vector<size_t>& places = unmatched[before[line]];
    if (places.empty()) continue;
    matches.push_back({line, places.back()});
    places.pop_back();
  }
  return matches;
}

/// The most matches that do not cross: a longest increasing subsequence.
std::vector<Match> uncrossed(const std::vector<Match>& matches) {
  std::vector<size_t> ends;  // For each length, the chain that ends earliest.
  std::vector<size_t> previous(matches.size());
  for (size_t index = 0; index < matches.size(); ++index) {
    const auto place = std::partition_point(ends.begin(), ends.end(), [&](size_t end) {
      return matches[end].after < matches[index].after;
    });
    if (place != ends.begin()) previous[index] = place[-1];
    place == ends.end() ? ends.push_back(index) : void(*place = index);
  }

  std::vector<Match> chain(ends.size());
  size_t index = ends.empty() ? 0 : ends.back();
  for (size_t place = chain.size(); place-- > 0; index = previous[index])
    chain[place] = matches[index];
  return chain;
}

}  // namespace

std::string diff_lines(std::string_view before, std::string_view after) {
  const Lines old_lines = split_lines(before);
  const Lines new_lines = split_lines(after);
  std::vector<Match> kept = uncrossed(match_lines(old_lines, new_lines));
  kept.push_back({old_lines.size(), new_lines.size()});

  std::string text;
  const auto add = [&](char mark, const Lines& lines, size_t begin, size_t end) {
    for (size_t line = begin; line < end; ++line) text += mark + std::string(lines[line]) + '\n';
  };
  Match next{0, 0};
  for (const Match& match : kept) {
    add('-', old_lines, next.before, match.before);
    add('+', new_lines, next.after, match.after);
    next = {match.before + 1, match.after + 1};
  }
  return text;
}

}  // namespace fuseline
