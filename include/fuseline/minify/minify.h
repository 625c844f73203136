#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/minify/case.h"

namespace fuseline::minify {

class Host;

/// How a case fails, or nothing if it does not. Two failures are the same if their first lines are,
/// but for numbers and paths.
using Verdict = std::optional<std::string>;

/// Judges up to `Settings::jobs` cases, perhaps at once, and leaves their data as they were.
using Test = std::function<std::vector<Verdict>(const std::vector<const Case*>&)>;

/// A test that gives `fails` a copy of each case in turn. An `Error` that it throws is a failure.
Test each_case(std::function<Verdict(Case&)> fails);

struct Settings {
  int jobs = 1;

  /// Also makes tensors smaller and their elements simpler.
  bool shrinks = true;

  /// Checks first that the case fails twice in the same way. Else it is tested once, and may pass.
  bool checks_premise = true;

  /// Runs the graphs. By default the interpreter does.
  Host* host = nullptr;

  /// Is told of the case as given, and of each smaller one that fails.
  std::function<void(const Case&, const std::string& failure)> improved;

  /// Is called often, and may throw to end the search.
  std::function<void()> poll;
};

struct Result : Case {
  int64_t queries = 0;  ///< The cases that were tested.
  std::string failure;

  /// A case that had failed passed when it was tested again, so this may not be the smallest.
  bool is_flaky = false;
};

/// The smallest case that fails as `original` does: no single edit makes a smaller one that does.
/// Progress shows if the standard error is a terminal. Throws `InvalidProgram` if `original` is
/// malformed or does not fail.
Result reduce(const Case& original, const Test& test, const Settings& settings = {});

}  // namespace fuseline::minify
