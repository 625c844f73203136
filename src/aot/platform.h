#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fuseline::aot {

/// What a model is built for, and the C compiler that builds for it.
class Platform {
 public:
  /// Either may be empty, as in `BuildOptions`.
  Platform(const std::string& target, const std::string& cpu);

  /// Runs the C compiler. Throws `ExecutionError`, with what it said, if it fails.
  void run_compiler(const std::vector<std::string>& arguments) const;

  std::string_view target;
  std::string instructions;  ///< As `Machine::any_with` takes them.
  std::string requirement;   ///< What they ask of a processor, in words.

  /// Whether the instructions have the extension, such as `vnni`.
  bool has(std::string_view extension) const;

 private:
  std::vector<std::string> compiler_;
};

}  // namespace fuseline::aot
