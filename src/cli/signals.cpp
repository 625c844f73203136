// Ctrl-C and the like end the command at once, unless it has temporary files to remove first.

#include <csignal>

#include "cli/commands.h"
#include "support/interrupt.h"

namespace fuseline::cli {
namespace {

volatile std::sig_atomic_t pending_signal = 0;

void handle(int signal) {
  pending_signal = signal;
  // The handler has been reset, so this or a second signal ends the process.
  if (temporary_files == 0) std::raise(signal);
}

}  // namespace

void defer_signals() {
  struct sigaction action{};
  action.sa_handler = handle;
  action.sa_flags = SA_RESETHAND;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // A signal that is ignored, as under `nohup`, stays so.
    struct sigaction before{};
    if (sigaction(signal, nullptr, &before) == 0 && before.sa_handler != SIG_IGN)
      sigaction(signal, &action, nullptr);
  }
  interrupt_check = [] { return int{pending_signal}; };
}

void raise_deferred_signal() {
  if (pending_signal != 0) std::raise(pending_signal);
}

}  // namespace fuseline::cli
