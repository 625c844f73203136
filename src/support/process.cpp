#include "support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <thread>

#include "support/files.h"

namespace fuseline {

TemporaryFolder::TemporaryFolder() {
  std::error_code error;
  const std::filesystem::path parent = std::filesystem::temp_directory_path(error);
  require<ExecutionError>(!error, "cannot use the folder for temporary files: {}", error.message());
  path_ = std::filesystem::absolute(parent) / "fuseline-XXXXXX";
  if (!mkdtemp(path_.data()))
    fail<ExecutionError>("cannot make the folder {}: {}", path_, std::strerror(errno));
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Process::Process(Command command) : log_(folder_.path() + "/output") {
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
  std::string own_folder = "TMPDIR=" + folder_.path();
  std::vector<char*> variables{own_folder.data()};
  for (char** variable = environ; *variable; ++variable) {
    if (!std::string_view(*variable).starts_with("TMPDIR=")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  const int error =
      posix_spawnp(&id_, words[0], &files, &attributes, words.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  require<ExecutionError>(error == 0, "cannot run {}: {}", command[0], std::strerror(error));
}

Process::~Process() {
  kill(-id_, SIGKILL);
  waitpid(id_, nullptr, 0);
}

Process::Ending Process::wait(const Limits& limits) const {
  constexpr std::chrono::microseconds kLongestPause{10'000};
  for (auto pause = std::chrono::microseconds(200);; pause = std::min(2 * pause, kLongestPause)) {
    // It is reaped only after its group is killed, so that the number stays its own until then.
    siginfo_t ended{};
    if (waitid(P_PID, id_, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 && errno != EINTR)
      fail<ExecutionError>("cannot wait for a process: {}", std::strerror(errno));
    if (ended.si_pid != 0) {
      const int status = ended.si_code == CLD_EXITED ? ended.si_status : -ended.si_status;
      return {status, false, read_file(log_)};
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    if (elapsed.count() > limits.seconds) return {-SIGKILL, true, read_file(log_)};
    if (limits.poll) limits.poll();
    throw_if_interrupted();
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace fuseline
