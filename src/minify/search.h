#pragma once

#include <memory>
#include <unordered_set>

#include "fuseline/minify/minify.h"
#include "minify/host.h"

namespace fuseline::minify {

/// What is left of a failure's description without all that changes as a case shrinks.
std::string signature(std::string_view failure);

/// A well-formed case, which runs once if its values are asked for.
class Subject : public Case {
 public:
  /// Throws `InvalidProgram` unless the graph passes the verifier and takes these arguments.
  Subject(const Case& example, Host& host);

  const Trace& trace() const;

  /// Whether it runs, or ends in the error that `other` ends in.
  bool runs_like(const Subject& other) const;

  /// Fits the declared type of each computed value to what it held.
  void retype() const;

  Host& host;
  const Size size;

 private:
  mutable std::optional<Trace> trace_;
};

/// Null where an edit does not apply.
using Candidate = std::shared_ptr<const Subject>;

/// `edited` if it is well formed.
Candidate verified(const Case& edited, Host& host);

/// `edited`, with its types brought up to date, if it also runs like `base`.
Candidate validated(const Case& edited, const Subject& base);

/// Tests the candidates that edits propose, and keeps the best.
class Search {
 public:
  Search(const Case& original, const Test& test, const Settings& settings, Host& host);
  Search(const Search&) = delete;
  Search& operator=(const Search&) = delete;
  ~Search();

  const Candidate& best() const { return best_; }
  size_t improvements() const { return history_.size(); }

  /// Adopts the first of `make(0)` to `make(count - 1)` that fails, and returns its number.
  std::optional<size_t> try_each(size_t count, const std::function<Candidate(size_t)>& make);
  bool attempt(const Candidate& candidate);

  /// Narrows `(low, high]` by one round of tests, towards the least number whose candidate fails.
  /// Returns whether one did.
  bool narrow(size_t& low, size_t& high, const std::function<Candidate(size_t)>& make);

  /// Tries the moves on the best case in turn. After a success, it goes on from the same place in
  /// the moves on the new one.
  using Moves = std::vector<std::function<Candidate()>>;
  void exhaust(const std::function<Moves(const Subject&)>& moves_on);

  /// Tests the best case again, and goes back to an earlier one if it now passes.
  Result finish();

  /// The edit under way, for the line of progress.
  std::string_view activity = "checking";

 private:
  std::vector<Verdict> query(const std::vector<const Case*>& cases);
  bool is_same_failure(const Verdict& verdict) const;
  void adopt(Candidate candidate, std::string failure);
  void show_progress() const;

  const Test& test_;
  const Settings& settings_;
  const bool shows_progress_;
  Candidate best_;
  std::string failure_;
  std::string signature_;
  std::vector<Case> history_;
  std::unordered_set<size_t> seen_;
  int64_t queries_ = 0;
};

}  // namespace fuseline::minify
