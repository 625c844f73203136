#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "cli/commands.h"

namespace fuseline::cli {

Model load_mapped(const Request& request) {
  std::signal(SIGBUS, [](int) {
    constexpr std::string_view kMessage =
        "fuseline: error: the file of weights was cut short, or failed, while it was in use\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
    _exit(1);
  });
  return load_model(request.file, Loading::kMap);
}

void require_no_input_at(const std::string& output, const Request& request) {
  namespace fs = std::filesystem;
  std::error_code absent;
  if (!fs::is_regular_file(output, absent)) return;
  std::vector<std::string> inputs = files_of_model(request.file);
  inputs.push_back(request.inputs_file);
  for (const std::string& input : request.inputs) inputs.push_back(split_assignment(input).second);
  for (const std::string& input : inputs) {
    require<UsageError>(!fs::equivalent(output, input, absent),
                        "{} is an input of this command, and would be lost; choose another output",
                        output);
  }
}

}  // namespace fuseline::cli
