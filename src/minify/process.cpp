#include "minify/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <deque>
#include <filesystem>
#include <sstream>
#include <thread>

#include "support/files.h"
#include "support/ranges.h"

namespace fuseline::minify {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

/// A temporary folder.
class Scratch {
 public:
  Scratch() : path_(fs::temp_directory_path() / "fuseline-XXXXXX") {
    if (!mkdtemp(path_.data()))
      fail<ExecutionError>("cannot make the folder {}: {}", path_, std::strerror(errno));
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

/// A child in a process group of its own, which ends with this object.
class Process {
 public:
  explicit Process(Command command) : log_(scratch_.path() + "/output") {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log_.c_str(), O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

    std::vector<char*> words;
    for (std::string& word : command) words.push_back(word.data());
    words.push_back(nullptr);
    const int error = posix_spawnp(&id_, words[0], &files, &attributes, words.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    require<ExecutionError>(error == 0, "cannot run {}: {}", command[0], std::strerror(error));
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    kill(-id_, SIGKILL);
    waitpid(id_, nullptr, 0);
  }

  Ending wait(const Limits& limits) const {
    for (auto pause = std::chrono::microseconds(200);; pause = std::min(2 * pause, kLongestPause)) {
      // It is reaped only after its group is killed, so that the number stays its own until then.
      siginfo_t ended{};
      if (waitid(P_PID, id_, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 && errno != EINTR)
        fail<ExecutionError>("cannot wait for a test: {}", std::strerror(errno));
      if (ended.si_pid != 0) {
        const int status = ended.si_code == CLD_EXITED ? ended.si_status : -ended.si_status;
        return {status, false, read_file(log_)};
      }
      if (std::chrono::duration<double>(Clock::now() - start_).count() > limits.seconds)
        return {-SIGKILL, true, read_file(log_)};
      if (limits.poll) limits.poll();
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  static constexpr std::chrono::microseconds kLongestPause{10'000};

  Scratch scratch_;
  std::string log_;
  Clock::time_point start_ = Clock::now();
  pid_t id_ = 0;
};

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
    const std::deque<Scratch> folders(cases.size());
    for (size_t index = 0; index < cases.size(); ++index)
      CaseFiles(folders[index].path()).save(*cases[index]);
    std::deque<Process> processes;
    for (const Scratch& folder : folders) processes.emplace_back(command(CaseFiles(folder.path())));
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
  const Ending ending = Process({python, fs::absolute(path)}).wait(limits);
  if (ending.status == 0) return expected.empty() ? "" : "it runs, but does not show the failure";
  const std::string outcome = ending.status > 0 ? ending.output : describe(ending);
  if (!expected.empty() && outcome.find(expected) != outcome.npos) return "";
  return "it ends with " + last_line(outcome, {""});
}

}  // namespace fuseline::minify
