#include "minify/process.h"

#include <cstring>
#include <deque>
#include <filesystem>
#include <sstream>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline::minify {
namespace {

/// The last line of `text` that holds one of `marks`.
std::string last_line(const std::string& text, const std::vector<std::string_view>& marks) {
  std::istringstream lines(text);
  std::string found;
  for (std::string line; std::getline(lines, line);) {
    const auto is_in_line = [&](std::string_view mark) { return line.find(mark) != line.npos; };
    if (!line.empty() && any_of(marks, is_in_line)) found = line;
  }
  return found;
}

}  // namespace

std::string describe(const Ending& ending) {
  if (ending.timed_out) return "hang: it did not end within the time limit";
  const std::string how = ending.status < 0 ? std::string(strsignal(-ending.status))
                                            : fmt::format("exit status {}", ending.status);
  // What a failed assertion, an uncaught exception or a sanitiser says tells crashes apart.
  const std::string cause =
      last_line(ending.output, {"Assertion", "what():", "LLVM ERROR", "SUMMARY:", "error: "});
  return "crash: " + how + (cause.empty() ? "" : "; " + cause);
}

Test process_test(std::function<Command(const CaseFiles&)> command,
                  std::function<Verdict(const Ending&)> judge, const Limits& limits) {
  return [=](const std::vector<const Case*>& cases) {
    const std::deque<TemporaryFolder> folders(cases.size());
    for (size_t index = 0; index < cases.size(); ++index)
      CaseFiles(folders[index].path()).save(*cases[index]);
    std::deque<Process> processes;
    for (const TemporaryFolder& folder : folders)
      processes.emplace_back(command(CaseFiles(folder.path())));
    return mapped(processes, [&](const Process& process) { return judge(process.wait(limits)); });
  };
}

Test command_test(const std::string& command, const Limits& limits) {
  const bool names_files =
      any_of(std::vector{"$1", "$2", "${1", "${2", "$@"},
             [&](const char* use) { return command.find(use) != command.npos; });
  const std::string line = names_files ? command : command + " \"$@\"";
  const auto judge = [](const Ending& ending) -> Verdict {
    // The shell's statuses for a command that it cannot find or start.
    require(ending.status != 126 && ending.status != 127, "the test command cannot run: {}",
            last_line(ending.output, {""}));
    return ending.status == 0 ? Verdict("the test command exits with 0") : std::nullopt;
  };
  const auto words = [line](const CaseFiles& files) {
    return Command{"/bin/sh", "-c", line, "sh", files.graph, files.inputs};
  };
  return process_test(words, judge, limits);
}

std::string try_script(const std::string& python, const std::string& path,
                       const std::string& expected, const Limits& limits) {
  const Ending ending = Process({python, std::filesystem::absolute(path)}).wait(limits);
  if (ending.status == 0) return expected.empty() ? "" : "it runs, but does not show the failure";
  const std::string outcome = ending.status > 0 ? ending.output : describe(ending);
  if (!expected.empty() && outcome.find(expected) != outcome.npos) return "";
  return "it ends with " + last_line(outcome, {""});
}

}  // namespace fuseline::minify
