#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>

#include "cli/commands.h"

namespace fuseline::cli {
namespace {

CLI::App* add_command(CLI::App& app, const std::string& name, const std::string& purpose,
                      Request& request) {
  CLI::App* command = app.add_subcommand(name, purpose);
  command
      ->add_option("FILE", request.file,
                   "A .pt2 archive, or IR text with any weights in NAME.safetensors")
      ->required();
  command->add_option("--input", request.inputs, "One input, as NAME=FILE.npy or NAME=VALUE")
      ->allow_extra_args(false);
  command->add_option("--inputs", request.inputs_file, "A safetensors file of inputs, by name");
  command
      ->add_option("--size", request.sizes,
                   "For random inputs: NAME=SIZE, or SIZE for every dynamic size")
      ->allow_extra_args(false);
  command->add_option("--seed", request.seed, "For random inputs");
  command->add_option("--threads", request.options.threads, "The most threads to use")
      ->check(CLI::Range(1, 4096));
  command->add_flag("--exact", request.options.exact, "Forbid rewrites that change rounding");
  command
      ->add_option_function<std::string>(
          "--precision",
          [&](const std::string& name) { request.options.precision = precision_named(name); },
          "Round the weights and activations of matmuls and convolutions")
      ->check(CLI::IsMember({"bfloat16", "int8", "int4"}));
  command
      ->add_option("--keep-float32", request.options.keep_float32,
                   "A module that --precision leaves alone")
      ->allow_extra_args(false);
  return command;
}

void add_opt_command(CLI::App& app, OptRequest& request) {
  CLI::App* command =
      add_command(app, "opt", "Run passes on a graph, and print it or a later stage", request);
  command->add_option("--passes", request.passes, "The passes to run, separated by commas")
      ->delimiter(',')
      ->allow_extra_args(false);
  // As `--version` does, this ends the command before the missing FILE is noticed.
  command->set_version_flag("--list-passes", pass_list, "List the passes and exit");
  command->add_option("--order", request.constraints, "FIRST:SECOND runs one pass before another")
      ->delimiter(',')
      ->allow_extra_args(false);
  command->add_option("--steps", request.steps, "Repeat the passes up to this many times")
      ->check(CLI::Range(1, 1000000));

  command->add_flag("--verify,!--no-verify", request.hooks.verify,
                    "Check the graph's form after each pass; on by default");
  command->add_flag("--time", request.hooks.time, "Report how long each pass takes");
  command->add_flag("--print", request.hooks.print, "Report the graph after each pass");
  command->add_flag("--diff", request.hooks.diff, "Report the lines that each pass changes");
  command->add_flag("--compare", request.compare,
                    "Fail at the first pass that changes the numbers");
  command->add_option("--reproducer", request.hooks.reproducer,
                      "If a pass fails, save the graph that it was given to this file");

  command->add_option("--stage", request.stage, "What to print")
      ->check(CLI::IsMember(
          {"graph", "primitives", "nests", "kernels", "weights", "plan", "llvm", "assembly"}));
  command->add_flag("--dot", request.dot, "Draw the graph, in Graphviz's DOT language");
  command->add_option("-o,--output", request.output,
                      "Write to this file; a graph's weights go beside it");
}

CLI::App* add_minify_command(CLI::App& app, MinifyRequest& request) {
  CLI::App* command =
      add_command(app, "minify", "Find the smallest graph and inputs that still fail", request);
  CLI::Option* fails = command->add_option(
      "--fails", request.fails, "The failure: mismatch (default), nan, exception, crash or hang");
  CLI::Option* passes =
      command->add_option("--passes", request.passes, "Passes to run before compiling")
          ->delimiter(',')
          ->allow_extra_args(false);
  command
      ->add_option("--test", request.test,
                   "A shell command that exits with 0 if the graph $1 fails on the inputs $2")
      ->excludes(fails, passes);
  command->add_option("--jobs", request.jobs, "How many cases to test at once")
      ->check(CLI::Range(1, 1024));
  command->add_option("--timeout", request.seconds, "The most seconds for one test")
      ->check(CLI::Range(1e-3, 1e6));
  command->add_option("-o,--output", request.output, "The folder for the best case so far");
  command->add_option("--python", request.python, "What tests repro.py; '' skips that");

  command->add_flag("--worker", request.is_worker)->group("");
  command->add_option("--stop-after", request.stop_after)->group("");
  return command;
}

CLI::App* add_build_command(CLI::App& app, BuildRequest& request) {
  CLI::App* command =
      add_command(app, "build",
                  "Write a C library that holds a model, with its header and an example", request);
  command->remove_option(command->get_option("--seed"));
  command->get_option("--size")->description(
      "Fix a size: NAME=SIZE, or SIZE for every dynamic size");
  command->get_option("--threads")->description("How many threads the work is cut up for");
  command->add_option("-o,--output", request.output, "The folder to write to")->required();
  command->add_option("--name", request.name, "Starts the names of the files and the functions");
  command->add_option("--max", request.max, "An upper bound: NAME=N, or N for every dynamic size")
      ->allow_extra_args(false);
  command->add_option("--min", request.min, "A lower bound, likewise")->allow_extra_args(false);
  command->add_option("--target", request.target, "x86_64-linux-gnu or aarch64-linux-gnu");
  command->add_option("--cpu", request.cpu, "avx2 (the default on x86), avx512, neon or native");
  return command;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Fuseline compiles PyTorch programs to native code.", "fuseline");
  app.set_version_flag("--version", "fuseline " FUSELINE_VERSION);
  app.require_subcommand(1);

  RunRequest run_request;
  CLI::App* run_command = add_command(app, "run", "Compile a graph and run it once", run_request);
  run_command->add_option("--output", run_request.output,
                          "Write the outputs to this safetensors file");
  run_command->add_flag("--check", run_request.check, "Compare the outputs with the interpreter's");

  BenchRequest bench_request;
  CLI::App* bench_command =
      add_command(app, "bench", "Compile a graph and time its calls", bench_request);
  bench_command->add_option("--seconds", bench_request.seconds, "How long to measure")
      ->check(CLI::Range(1e-3, 1e6));
  bench_command->add_flag("--profile", bench_request.profile, "Also time each kernel");

  ExplainRequest explain_request;
  CLI::App* explain_command = add_command(
      app, "explain", "Write a web page on a graph's kernels, passes and profile", explain_request);
  explain_command->add_option("-o,--output", explain_request.output, "The page's file")->required();
  explain_command->add_option("--seconds", explain_request.seconds, "How long to measure")
      ->check(CLI::Range(1e-3, 1e6));

  BuildRequest build_request;
  const CLI::App* build_command = add_build_command(app, build_request);

  OptRequest opt_request;
  add_opt_command(app, opt_request);

  StatsRequest stats_request;
  CLI::App* stats_command = add_command(
      app, "stats", "Count control flow and non-tensor work, before and after optimisation",
      stats_request);
  stats_command->add_flag("--json", stats_request.json, "Print JSON in place of a table");

  MinifyRequest minify_request;
  const CLI::App* minify_command = add_minify_command(app, minify_request);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (*stats_command) return stats(stats_request);
  if (*run_command) return run(run_request);
  if (*build_command) return build(build_request);
  if (*explain_command) return explain(explain_request);
  if (*minify_command) return minify(minify_request);
  return *bench_command ? bench(bench_request) : opt(opt_request);
}

int report(const std::exception& error) {
  std::fflush(stdout);
  const bool lacks_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  std::fprintf(stderr, "fuseline: error: %s\n", lacks_memory ? "out of memory" : error.what());
  return dynamic_cast<const UsageError*>(&error) ? 2 : 1;
}

/// Memory may also run out where nothing can be thrown: freeing a JSON tree takes some.
void report_lack_of_memory_at_termination() {
  static const std::terminate_handler usual = std::set_terminate([] {
    try {
      if (const std::exception_ptr thrown = std::current_exception())
        std::rethrow_exception(thrown);
    } catch (const std::bad_alloc& error) {
      std::_Exit(report(error));
    } catch (...) {
    }
    usual();
  });
}

}  // namespace
}  // namespace fuseline::cli

int main(int argc, char** argv) {
  // Passing a limit on the size of files is then an error like a full disk, and is cleaned up.
  std::signal(SIGXFSZ, SIG_IGN);
  fuseline::cli::report_lack_of_memory_at_termination();
  fuseline::cli::defer_signals();
  try {
    const int status = fuseline::cli::dispatch(argc, argv);
    fuseline::cli::raise_deferred_signal();
    fuseline::require(std::fflush(stdout) == 0, "cannot write to the standard output");
    return status;
  } catch (const std::exception& error) {
    fuseline::cli::raise_deferred_signal();
    return fuseline::cli::report(error);
  }
}
