#pragma once

#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__x86_64__)
/// Linux kills a process that touches AMX's registers without having asked for them. The answer
/// holds for all its threads, and for its forks.
static inline bool fuseline_may_use_amx(void) {
  enum { kRequestPermission = 0x1023, kTileData = 18 };
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif
