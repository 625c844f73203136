#pragma once

// Tests that run in other processes, so that they may crash or hang.

#include <functional>
#include <string>
#include <vector>

#include "fuseline/minify/minify.h"
#include "minify/case_files.h"
#include "support/process.h"

namespace fuseline::minify {

using Command = Process::Command;
using Ending = Process::Ending;
using Limits = Process::Limits;

/// The failure that an ending is, other than a plain exit: a `hang` or a `crash`.
std::string describe(const Ending& ending);

/// Saves each case in a temporary folder, runs the command for those files, and judges its ending.
Test process_test(std::function<Command(const CaseFiles&)> command,
                  std::function<Verdict(const Ending&)> judge, const Limits& limits);

/// A case fails if the shell command exits with 0. The paths of the graph and of its inputs are
/// `$1` and `$2`, and are appended to a command that mentions neither.
Test command_test(const std::string& command, const Limits& limits);

/// Runs a script, which should exit with 0, or if `expected` is given, fail with that in its output
/// or in the description of its ending. Returns what it did instead, or an empty string.
std::string try_script(const std::string& python, const std::string& path,
                       const std::string& expected, const Limits& limits);

}  // namespace fuseline::minify
