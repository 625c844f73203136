#pragma once

// `main.cpp` reads the command line into these; each command returns the exit status.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fuseline/executor/program.h"
#include "fuseline/formats/graph_file.h"
#include "fuseline/inspect/hooks.h"
#include "fuseline/support/error.h"
#include "support/units.h"

namespace fuseline::cli {

/// The command line is wrong, which gives exit status 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A program, and where its arguments come from.
struct Request {
  std::string file;
  std::vector<std::string> inputs;  ///< Each is `NAME=FILE.npy` or `NAME=VALUE`.
  std::string inputs_file;
  std::vector<std::string> sizes;  ///< Each is `NAME=SIZE`, or `SIZE` for all dynamic sizes.
  uint64_t seed = 0;
  Options options;
};

/// Splits `NAME=VALUE`; without an equals sign, the name is empty.
std::pair<std::string, std::string> split_assignment(std::string_view text);

/// The arguments that `request` gives, and the defaults of the others, by their inputs.
std::map<const Value*, Datum> given_arguments(const Model& model, const Request& request);

/// The arguments that the request gives, and seeded random ones for the rest.
std::vector<Datum> gather_arguments(const Model& model, const Request& request);

/// The request's graph, with its weights mapped. If their file fails later, so does the command.
Model load_mapped(const Request& request);

/// Throws `UsageError` if writing `output` would replace one of the files that `request` reads.
void require_no_input_at(const std::string& output, const Request& request);

/// Makes a signal that would end the process wait until its temporary files are removed, and then
/// ends the process by that signal.
void defer_signals();
void raise_deferred_signal();

/// What compiling took and gave, as a line.
std::string compilation_text(const Stats& stats);

struct RunRequest : Request {
  std::string output;
  bool check = false;
};
int run(const RunRequest& request);

struct BenchRequest : Request {
  double seconds = 1;
  bool profile = false;
};
int bench(const BenchRequest& request);

struct ExplainRequest : Request {
  double seconds = kProfileSeconds;
  std::string output;
};
int explain(const ExplainRequest& request);

struct BuildRequest : Request {
  std::string output;
  std::string name = "model";
  std::vector<std::string> min;  ///< Each is `NAME=N`, or `N` for all dynamic sizes.
  std::vector<std::string> max;
  std::string target;
  std::string cpu;
};
int build(const BuildRequest& request);

struct OptRequest : Request {
  std::vector<std::string> passes;  ///< If none: `optimize`, which the later stages run themselves.
  std::vector<std::string> constraints;  ///< Each is `FIRST:SECOND`.
  int steps = 1;
  passes::Hooks hooks{.verify = true};
  bool compare = false;
  std::string stage = "graph";
  bool dot = false;
  std::string output;
};
int opt(const OptRequest& request);

struct StatsRequest : Request {
  bool json = false;
};
int stats(const StatsRequest& request);

struct MinifyRequest : Request {
  std::string fails = "mismatch";
  std::string test;  ///< A shell command, in place of `fails`.
  std::vector<std::string> passes;
  int jobs = 1;
  double seconds = 60;
  std::string output = "minified";
  std::string python = "python3";  ///< Runs `repro.py`, unless it is empty.

  /// The command runs itself with these, to test one case in a process of its own.
  bool is_worker = false;
  std::optional<size_t> stop_after;
};
int minify(const MinifyRequest& request);

/// The passes that `opt` knows, a line for each.
std::string pass_list();

}  // namespace fuseline::cli
