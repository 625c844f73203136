#include "fuseline/minify/minify.h"

#include <csignal>
#include <filesystem>

#include "cli/commands.h"
#include "fuseline/formats/graph_file.h"
#include "fuseline/minify/checks.h"
#include "fuseline/passes/pipeline.h"
#include "ir/arguments.h"
#include "minify/host.h"
#include "minify/process.h"
#include "minify/script.h"
#include "support/files.h"

namespace fuseline::cli {
namespace {

using namespace fuseline::minify;

/// A worker's exit status for a case that fails. Its output is the verdict.
constexpr int kFails = 3;

/// As a shell reports a command that Ctrl-C ended.
constexpr int kInterrupted = 128 + SIGINT;

volatile std::sig_atomic_t is_interrupted = 0;

struct Interrupt {};

/// The search ends at its next step, between two whole results. A second signal ends it at once.
void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int) { is_interrupted = 1; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

void poll() {
  if (is_interrupted) throw Interrupt();
}

Check check_for(const MinifyRequest& request) {
  try {
    return {.symptom = find_symptom(request.fails),
            .passes = mapped(request.passes, passes::named),
            .stop_after = request.stop_after,
            .options = request.options,
            .seed = request.seed};
  } catch (const InvalidProgram& error) {
    throw UsageError(error.what());
  }
}

/// Runs `check` in a new copy of this program, which is free to crash or hang.
Test in_workers(const Check& check, const MinifyRequest& request) {
  Command options{"--worker", "--fails", request.fails, "--seed", std::to_string(request.seed)};
  for (const std::string& pass : request.passes) append(options, Command{"--passes", pass});
  if (const std::optional<int> threads = check.options.threads)
    append(options, Command{"--threads", std::to_string(*threads)});
  if (check.options.exact) options.emplace_back("--exact");
  if (check.stop_after) append(options, Command{"--stop-after", std::to_string(*check.stop_after)});

  const auto command = [options](const CaseFiles& files) {
    Command words{"/proc/self/exe", "minify", files.graph, "--inputs", files.inputs};
    append(words, options);
    return words;
  };
  const auto judge = [](const Ending& ending) -> Verdict {
    if (ending.status == 0) return std::nullopt;
    return ending.status == kFails ? ending.output : describe(ending);
  };
  return process_test(command, judge, {request.seconds, poll});
}

void report_script(const Result& best, const Check& check, const MinifyRequest& request) {
  const std::string path = CaseFiles(request.output).script;
  std::string expected;
  if (!InterpreterHost().trace(best.clone()).error.empty())
    expected = best.failure.starts_with("hang") ? "hang" : ", in forward";
  if (check.symptom == Symptom::kNan) expected = "AssertionError";
  std::string complaint;
  try {
    complaint = try_script(request.python, path, expected, {.poll = poll});
  } catch (const ExecutionError& error) {
    complaint = error.what();
  }
  fmt::print("{} {}\n", path,
             complaint.empty() ? "was tested by running it" : "failed its test: " + complaint);
}

int search(const Case& original, const Check& check, const MinifyRequest& request) {
  const CaseFiles files(request.output);
  InterpreterHost host;
  host.seed = request.seed;
  const auto save = [&](const Case& best, const std::string& failure) {
    const std::string_view main = check.symptom == Symptom::kNan ? kAssertNoNan : kPrintResults;
    files.save(best);
    PendingFile(files.script, {make_script(failure, to_python(best), main)}).commit();
  };
  const auto test_for = [&](const Check& partial) { return in_workers(partial, request); };
  const Test test = request.test.empty() ? check.narrowed(test_for(check))
                                         : command_test(request.test, {request.seconds, poll});
  const Result result =
      reduce(original, test, {.jobs = request.jobs, .host = &host, .improved = save, .poll = poll});

  fmt::print("{}\n{}\n", result.graph.str(), result.failure);
  if (result.is_flaky) fmt::print("the test is flaky, so a smaller case may fail too\n");
  const std::string pass = request.test.empty() ? check.first_faulty_pass(result, test_for) : "";
  if (!pass.empty()) fmt::print("the fault first shows in: {}\n", pass);
  fmt::print("{} of {} operators are left after {} queries, in {} with {}\n",
             Size::of(result.graph).operators, Size::of(original.graph).operators, result.queries,
             files.graph, files.inputs);
  if (!request.python.empty()) report_script(result, check, request);
  return 0;
}

}  // namespace

int minify(const MinifyRequest& request) {
  require<UsageError>(request.options.precision == Precision::kFull,
                      "minify takes no --precision, since it compares with the exact results");
  const Check check = check_for(request);
  Model model = load_model(request.file);
  std::vector<Datum> inputs = conform_arguments(model.graph, gather_arguments(model, request));
  Case original{std::move(model.graph), std::move(inputs)};
  if (request.is_worker) {
    const Verdict verdict = check(original);
    fmt::print("{}", verdict.value_or(""));
    return verdict ? kFails : 0;
  }

  catch_interrupts();
  try {
    return search(original, check, request);
  } catch (const Interrupt&) {
    const bool is_saved = std::filesystem::exists(CaseFiles(request.output).graph);
    fmt::print(stderr, "fuseline: interrupted{}\n",
               is_saved ? "; the best case so far is in " + request.output : "");
    return kInterrupted;
  }
}

}  // namespace fuseline::cli
