#include <CLI/CLI.hpp>
#include <cstdio>

#include "cli/commands.h"
#include "passes/passes.h"
#include "support/ranges.h"

namespace fuseline::cli {
namespace {

CLI::App* add_command(CLI::App& app, const std::string& name, const std::string& purpose,
                      Request& request) {
  CLI::App* command = app.add_subcommand(name, purpose);
  command
      ->add_option("FILE", request.file, "A graph as IR text, with any weights in NAME.safetensors")
      ->required();
  command->add_option("--input", request.inputs, "One input, as NAME=FILE.npy or NAME=VALUE")
      ->allow_extra_args(false);
  command->add_option("--inputs", request.inputs_file, "A safetensors file of inputs, by name");
  command
      ->add_option("--size", request.sizes,
                   "For random inputs: NAME=SIZE, or SIZE for every open size")
      ->allow_extra_args(false);
  command->add_option("--seed", request.seed, "For random inputs");
  command->add_option("--threads", request.options.threads, "The most threads to use")
      ->check(CLI::PositiveNumber);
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
      ->check(CLI::PositiveNumber);

  OptRequest opt_request;
  CLI::App* opt_command =
      add_command(app, "opt", "Run passes on a graph, and print it or a later stage", opt_request);
  opt_command->add_option("--passes", opt_request.passes, "The passes to run, separated by commas")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(mapped(
          passes::all(), [](const passes::NamedPass& pass) { return std::string(pass.name); })));
  opt_command->add_option("--stage", opt_request.stage, "What to print")
      ->check(CLI::IsMember({"graph", "primitives", "plan", "llvm", "assembly"}));
  opt_command->add_option("-o,--output", opt_request.output,
                          "Write to this file; a graph's weights go beside it");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (*run_command) return run(run_request);
  return *bench_command ? bench(bench_request) : opt(opt_request);
}

}  // namespace
}  // namespace fuseline::cli

int main(int argc, char** argv) {
  try {
    const int status = fuseline::cli::dispatch(argc, argv);
    fuseline::require(std::fflush(stdout) == 0, "cannot write to the standard output");
    return status;
  } catch (const std::exception& error) {
    std::fflush(stdout);
    std::fprintf(stderr, "fuseline: error: %s\n", error.what());
    return dynamic_cast<const fuseline::cli::UsageError*>(&error) ? 2 : 1;
  }
}
