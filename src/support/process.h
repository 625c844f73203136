#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "support/interrupt.h"

namespace fuseline {

/// A new folder, which is removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }

 private:
  TemporaryMark mark_;
  std::string path_;
};

/// A child in a process group of its own, which ends with this object. Its `TMPDIR` is a folder
/// that is then removed, since a child that is killed cannot clean up.
class Process {
 public:
  /// A program and its arguments. No shell reads them.
  using Command = std::vector<std::string>;

  struct Ending {
    int status = 0;  ///< The exit status, or minus the signal that ended it.
    bool timed_out = false;
    std::string output;  ///< The standard output and error.
  };

  struct Limits {
    double seconds = 60;
    std::function<void()> poll;  ///< Is called while waiting, and may throw.
  };

  /// Throws `ExecutionError` if the program cannot be started.
  explicit Process(Command command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  Ending wait(const Limits& limits) const;

 private:
  TemporaryFolder folder_;
  std::string log_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  pid_t id_ = 0;
};

}  // namespace fuseline
