#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/interface.h"

enum { kLineBytes = 4096 };

static int fewer(int a, int b) { return a < b ? a : b; }

static bool read_line(const char* folder, const char* name, char line[kLineBytes]) {
  char path[2 * kLineBytes];
  snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", folder, name);
  FILE* file = fopen(path, "re");
  if (!file) return false;
  const bool found = fgets(line, kLineBytes, file) != NULL;
  fclose(file);
  return found;
}

/// A quota of "max" or -1, which reads as zero or less, sets no limit.
static int processors_for(long quota, long period) {
  if (quota <= 0 || period <= 0 || quota / period > kFuselineMaxThreads) return kFuselineMaxThreads;
  return quota < period ? 1 : (int)(quota / period);
}

static int version_1_limit(void) {
  char quota[kLineBytes];
  char period[kLineBytes];
  if (!read_line("/cpu", "cpu.cfs_quota_us", quota)) return kFuselineMaxThreads;
  if (!read_line("/cpu", "cpu.cfs_period_us", period)) return kFuselineMaxThreads;
  return processors_for(strtol(quota, NULL, 10), strtol(period, NULL, 10));
}

/// The tightest quota on the way from this process's group to the root.
static int version_2_limit(void) {
  char line[kLineBytes];
  char folder[kLineBytes] = "";
  FILE* groups = fopen("/proc/self/cgroup", "re");
  if (groups) {
    while (fgets(line, sizeof line, groups)) sscanf(line, "0::%4095[^\n]", folder);
    fclose(groups);
  }

  int limit = kFuselineMaxThreads;
  while (true) {
    if (read_line(folder, "cpu.max", line)) {
      char* rest = NULL;
      const long quota = strtol(line, &rest, 10);
      limit = fewer(limit, processors_for(quota, strtol(rest, NULL, 10)));
    }
    char* slash = strrchr(folder, '/');
    if (!slash) return limit;
    *slash = '\0';
  }
}

int fuseline_count_processors(void) {
  static _Atomic int quota;
  if (quota == 0) quota = fewer(version_1_limit(), version_2_limit());
  cpu_set_t allowed;
  const int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return fewer(count, quota);
}
