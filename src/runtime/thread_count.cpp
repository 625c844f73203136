#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "runtime/runtime.h"

namespace fuseline::runtime {
namespace {

constexpr int kLineBytes = 4096;

bool read_line(const char* folder, const char* name, char (&line)[kLineBytes]) {
  char path[2 * kLineBytes];
  std::snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", folder, name);
  std::FILE* file = std::fopen(path, "re");
  if (!file) return false;
  const bool found = std::fgets(line, kLineBytes, file) != nullptr;
  std::fclose(file);
  return found;
}

/// A quota of "max" or -1, which reads as zero or less, sets no limit.
int processors_for(long quota, long period) {
  if (quota <= 0 || period <= 0) return kMaxThreads;
  return static_cast<int>(std::clamp<long>(quota / period, 1, kMaxThreads));
}

int version_1_limit() {
  char quota[kLineBytes];
  char period[kLineBytes];
  if (!read_line("/cpu", "cpu.cfs_quota_us", quota)) return kMaxThreads;
  if (!read_line("/cpu", "cpu.cfs_period_us", period)) return kMaxThreads;
  return processors_for(std::strtol(quota, nullptr, 10), std::strtol(period, nullptr, 10));
}

/// The tightest quota on the way from this process's group to the root.
int version_2_limit() {
  char line[kLineBytes];
  char folder[kLineBytes] = "";
  if (std::FILE* file = std::fopen("/proc/self/cgroup", "re")) {
    while (std::fgets(line, sizeof line, file)) std::sscanf(line, "0::%4095[^\n]", folder);
    std::fclose(file);
  }

  int limit = kMaxThreads;
  while (true) {
    if (read_line(folder, "cpu.max", line)) {
      char* rest = nullptr;
      const long quota = std::strtol(line, &rest, 10);
      limit = std::min(limit, processors_for(quota, std::strtol(rest, nullptr, 10)));
    }
    char* slash = std::strrchr(folder, '/');
    if (!slash) return limit;
    *slash = '\0';
  }
}

}  // namespace

int default_thread_count() {
  cpu_set_t allowed;
  const int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  static const int quota = std::min(version_1_limit(), version_2_limit());
  return std::min(count, quota);
}

}  // namespace fuseline::runtime
