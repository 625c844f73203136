#include <unistd.h>

#include <csignal>

#include "cli/commands.h"
#include "formats/graph_file.h"

namespace fuseline::cli {

Graph load_mapped(const Request& request) {
  std::signal(SIGBUS, [](int) {
    constexpr std::string_view kMessage =
        "fuseline: error: the file of weights was cut short, or failed, while it was in use\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
    _exit(1);
  });
  return load(request.file, Loading::kMap);
}

}  // namespace fuseline::cli
