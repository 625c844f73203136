#include "fuseline/inspect/hooks.h"

#include <cstdio>
#include <memory>

#include "fuseline/formats/graph_file.h"
#include "inspect/diff.h"
#include "inspect/observe.h"
#include "ir/printer.h"
#include "support/files.h"

namespace fuseline::passes {
namespace {

using Report = std::function<void(const std::string&)>;

Hook<Graph> verifier() {
  return {.start = [](const Graph& graph) { graph.lint(); },
          .after = [](const Graph& graph, const PassOutcome&) { graph.lint(); }};
}

Hook<Graph> timer(const Report& report) {
  return {.after = [=](const Graph&, const PassOutcome& pass) {
    report(fmt::format("# {} took {:.3f} ms{}\n", pass.name, pass.seconds * 1e3,
                       pass.changed ? "" : " and changed nothing"));
  }};
}

Hook<Graph> printer(const Report& report) {
  return {.after = [=](const Graph& graph, const PassOutcome& pass) {
    report(fmt::format("# after {}\n{}", pass.name, graph.str()));
  }};
}

Hook<Graph> differ(const Report& report) {
  const auto text = std::make_shared<std::string>();
  const auto after = [=](const Graph& graph, const PassOutcome& pass) {
    const std::string before = std::exchange(*text, graph.str());
    if (before != *text)
      report(fmt::format("# {} changed\n{}", pass.name, diff_lines(before, *text)));
  };
  return {.start = [=](const Graph& graph) { *text = graph.str(); }, .after = after};
}

Hook<Graph> comparer(const std::vector<Datum>& arguments) {
  const auto expected = std::make_shared<Observation>();
  const auto start = [=](const Graph& graph) {
    *expected = observe(graph, arguments);
    require<Unsupported>(mismatch(observe(graph, arguments), *expected).empty(),
                         "the graph's results differ from run to run, so they cannot be compared");
  };
  const auto after = [=](const Graph& graph, const PassOutcome&) {
    const Observation before = std::exchange(*expected, observe(graph, arguments));
    const std::string difference = mismatch(*expected, before);
    require<ExecutionError>(difference.empty(), "it changed the numbers: {}", difference);
  };
  return {.start = start, .after = after};
}

void write_reproducer(const Graph& graph, const PassError& error, const std::string& path) {
  save(graph, path);
  const std::string note =
      fmt::format("# pass: {}\n# error: {}\n", quote(error.pass), quote(error.what()));
  PendingFile(path, {read_file(path), note}).commit();
}

Hook<Graph> reproducer(const std::string& path) {
  const auto last_good = std::make_shared<Graph>();
  const auto failed = [=](PassError& error) {
    try {
      write_reproducer(*last_good, error, path);
      error.add_context("", "\n  the graph that it was given is in " + path);
    } catch (const Error& other) {
      error.add_context("", fmt::format("\n  no reproducer was written: {}", other.what()));
    }
  };
  return {.start = [=](const Graph& graph) { *last_good = graph.clone(); },
          .after = [=](const Graph& graph, const PassOutcome&) { *last_good = graph.clone(); },
          .failed = failed};
}

}  // namespace

std::vector<Hook<Graph>> make_hooks(const Hooks& wanted) {
  Report report = wanted.report;
  if (!report) report = [](const std::string& text) { fmt::print(stderr, "{}", text); };

  // A broken graph is shown before it is refused, only a well-formed one is interpreted, and only
  // one that all the others accept is kept.
  std::vector<Hook<Graph>> hooks;
  if (wanted.time) hooks.push_back(timer(report));
  if (wanted.print) hooks.push_back(printer(report));
  if (wanted.diff) hooks.push_back(differ(report));
  if (wanted.verify || wanted.compare || !wanted.reproducer.empty()) hooks.push_back(verifier());
  if (wanted.compare) hooks.push_back(comparer(*wanted.compare));
  if (!wanted.reproducer.empty()) hooks.push_back(reproducer(wanted.reproducer));
  return hooks;
}

}  // namespace fuseline::passes
