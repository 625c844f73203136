#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace fuseline {

template <class Range, class T>
bool contains(const Range& range, const T& item) {
  return std::find(std::begin(range), std::end(range), item) != std::end(range);
}

template <class Range, class Predicate>
bool any_of(const Range& range, Predicate predicate) {
  return std::any_of(range.begin(), range.end(), predicate);
}

template <class Range, class Predicate>
bool all_of(const Range& range, Predicate predicate) {
  return std::all_of(range.begin(), range.end(), predicate);
}

/// The results of `function` on each item, in order.
template <class Range, class Function>
auto mapped(const Range& range, Function function) {
  std::vector<std::decay_t<decltype(function(*range.begin()))>> results;
  results.reserve(range.size());
  for (const auto& item : range) results.push_back(function(item));
  return results;
}

template <class T, class Range>
void append(std::vector<T>& items, const Range& more) {
  items.insert(items.end(), more.begin(), more.end());
}

/// The texts that `to_text` gives for the items, with `separator` between them.
template <class Range, class Function>
std::string join(const Range& range, Function to_text, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : range) {
    if (!first) text += separator;
    text += to_text(item);
    first = false;
  }
  return text;
}

}  // namespace fuseline
