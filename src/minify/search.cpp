#include "minify/search.h"

#include <unistd.h>

#include <cstdio>
#include <regex>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"

namespace fuseline::minify {
namespace {

constexpr std::string_view kClearLine = "\r\033[K";

Case checked(const Case& example) {
  example.graph.lint();
  return {example.graph.clone(), conform_arguments(example.graph, example.inputs)};
}

}  // namespace

std::string signature(std::string_view failure) {
  constexpr size_t kLongest = 1000;
  static const std::regex varying(R"(\S*/\S*|0x[0-9a-f]+|[-_]?\d+(\.\d*)?(e[-+]?\d+)?|[\s,])");
  const std::string line(failure.substr(0, std::min(failure.find('\n'), kLongest)));
  return std::regex_replace(line, varying, "");
}

Subject::Subject(const Case& example, Host& host)
    : Case(checked(example)), host(host), size(Size::of(graph)) {}

const Trace& Subject::trace() const {
  if (!trace_) trace_ = host.trace(*this);
  return *trace_;
}

bool Subject::runs_like(const Subject& other) const {
  return trace().error.empty() || signature(trace().error) == signature(other.trace().error);
}

void Subject::retype() const {
  const auto refit = [&](const std::vector<Value*>& values) {
    for (Value* value : values) {
      const std::optional<Datum>& contents = trace().contents[value->id()];
      if (contents) value->type = refitted(value->type, *contents);
    }
  };
  for (const Node* node : graph.body().all_nodes()) {
    if (node->kind != kConstant) refit(node->outputs());
    for (const Block* block : node->blocks()) refit(block->inputs());
  }
}

Candidate verified(const Case& edited, Host& host) {
  try {
    return std::make_shared<Subject>(edited, host);
  } catch (const InvalidProgram&) {
    return nullptr;
  }
}

Candidate validated(const Case& edited, const Subject& base) {
  Candidate candidate = verified(edited, base.host);
  if (!candidate || !candidate->runs_like(base)) return nullptr;
  candidate->retype();
  return candidate;
}

Search::Search(const Case& original, const Test& test, const Settings& settings, Host& host)
    : test_(test),
      settings_(settings),
      shows_progress_(isatty(STDERR_FILENO)),
      best_(std::make_shared<Subject>(original, host)) {
  require(settings.jobs >= 1, "the number of jobs must be at least 1, not {}", settings.jobs);
  // If this constructor throws, nothing else clears the line.
  const auto test_original = [&] {
    const Verdict verdict = query({best_.get()})[0];
    if (shows_progress_) fmt::print(stderr, "{}", kClearLine);
    return verdict;
  };
  const Verdict first = test_original();
  signature_ = signature(first.value_or(""));
  if (settings.checks_premise) {
    require(first.has_value(), "the input does not fail the test, so there is nothing to minify");
    const Verdict second = test_original();
    require(is_same_failure(second),
            "the input does not fail reliably. The first test gave\n  {}\nand the second\n  {}",
            *first, second.value_or("no failure"));
  }
  seen_.insert(fingerprint(*best_));
  adopt(best_, first.value_or(""));
}

Search::~Search() {
  if (shows_progress_) fmt::print(stderr, "{}", kClearLine);
}

std::optional<size_t> Search::try_each(size_t count, const std::function<Candidate(size_t)>& make) {
  struct Trial {
    size_t number;
    Candidate candidate;
    size_t fingerprint;
  };

  for (size_t next = 0; next < count;) {
    std::vector<Trial> trials;
    for (; next < count && std::ssize(trials) < settings_.jobs; ++next) {
      if (settings_.poll) settings_.poll();
      Candidate candidate = make(next);
      if (!candidate || candidate->size > best_->size) continue;
      const size_t hash = fingerprint(*candidate);
      if (seen_.insert(hash).second) trials.push_back({next, std::move(candidate), hash});
    }
    if (trials.empty()) break;

    const std::vector<Verdict> verdicts =
        query(mapped(trials, [](const Trial& trial) -> const Case* { return &*trial.candidate; }));
    std::optional<size_t> winner;
    for (size_t index = 0; index < trials.size(); ++index) {
      if (!is_same_failure(verdicts[index])) continue;
      // One that fails too but comes later may be proposed again.
      if (winner) seen_.erase(trials[index].fingerprint);
      winner = winner.value_or(index);
    }
    if (!winner) continue;
    adopt(trials[*winner].candidate, *verdicts[*winner]);
    return trials[*winner].number;
  }
  return std::nullopt;
}

bool Search::attempt(const Candidate& candidate) {
  return try_each(1, [&](size_t) { return candidate; }).has_value();
}

bool Search::narrow(size_t& low, size_t& high, const std::function<Candidate(size_t)>& make) {
  const size_t count = std::min<size_t>(settings_.jobs, high - low - 1);
  const auto point = [start = low, span = high - low, count](size_t index) {
    return start + span * index / (count + 1);
  };
  const auto winner = try_each(count, [&](size_t index) { return make(point(index + 1)); });
  low = point(winner.value_or(count));
  high = point(winner.value_or(count) + 1);
  return winner.has_value();
}

void Search::exhaust(const std::function<Moves(const Subject&)>& moves_on) {
  for (size_t start = 0;;) {
    const Candidate base = best_;
    const Moves moves = moves_on(*base);
    if (start >= moves.size()) return;
    const auto winner =
        try_each(moves.size() - start, [&](size_t index) { return moves[start + index](); });
    if (!winner) return;
    start += *winner;
  }
}

Result Search::finish() {
  activity = "confirming";
  const auto fails_again = [&] { return is_same_failure(query({&history_.back()})[0]); };
  const size_t found = history_.size();
  // Once the test is known to be flaky, it must fail twice.
  while (history_.size() > 1 && !(fails_again() && (history_.size() == found || fails_again())))
    history_.pop_back();

  const bool is_flaky = history_.size() < found;
  if (is_flaky && settings_.improved) settings_.improved(history_.back(), failure_);
  return {std::move(history_.back()), queries_, failure_, is_flaky};
}

std::vector<Verdict> Search::query(const std::vector<const Case*>& cases) {
  show_progress();
  queries_ += std::ssize(cases);
  std::vector<Verdict> verdicts = test_(cases);
  require(verdicts.size() == cases.size(), "a test must give one verdict for each case");
  if (settings_.poll) settings_.poll();
  return verdicts;
}

bool Search::is_same_failure(const Verdict& verdict) const {
  return verdict && signature(*verdict) == signature_;
}

void Search::adopt(Candidate candidate, std::string failure) {
  best_ = std::move(candidate);
  failure_ = std::move(failure);
  history_.push_back(best_->clone());
  if (settings_.improved) settings_.improved(*best_, failure_);
}

void Search::show_progress() const {
  if (!shows_progress_) return;
  int64_t elements = 0;
  for (const auto& [holder, leaf] : givens(*best_))
    elements += leaf.is<Tensor>() ? leaf.as<Tensor>().numel() : 0;
  fmt::print(stderr, "{}minify: {} operators, {} elements, {} queries; {}", kClearLine,
             best_->size.operators, elements, queries_, activity);
}

}  // namespace fuseline::minify
