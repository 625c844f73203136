#include <dlfcn.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/interface.h"

enum { kLineBytes = 1024, kMostPlaceSize = 1024 };

static int fewer(int a, int b) { return a < b ? a : b; }

static bool read_line(const char* folder, const char* name, char line[kLineBytes]) {
  char path[3 * kLineBytes];
  snprintf(path, sizeof path, "%s/%s", folder, name);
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

static int version_1_limit(const char* folder) {
  char quota[kLineBytes];
  char period[kLineBytes];
  if (!read_line(folder, "cpu.cfs_quota_us", quota)) return kFuselineMaxThreads;
  if (!read_line(folder, "cpu.cfs_period_us", period)) return kFuselineMaxThreads;
  return processors_for(strtol(quota, NULL, 10), strtol(period, NULL, 10));
}

static int version_2_limit(const char* folder) {
  char line[kLineBytes];
  if (!read_line(folder, "cpu.max", line)) return kFuselineMaxThreads;
  char* rest = NULL;
  const long quota = strtol(line, &rest, 10);
  return processors_for(quota, strtol(rest, NULL, 10));
}

/// The tightest quota on the way from `group` to the root of the hierarchy that is mounted at
/// `mount`. In a container that root may be the group itself, whose longer path then does not
/// exist.
static int tightest_limit(const char* mount, const char* group, int (*limit_of)(const char*)) {
  char folder[2 * kLineBytes + 32];
  const size_t root = strlen("/sys/fs/cgroup/") + strlen(mount);
  snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s%s", mount, group + (*mount ? 0 : 1));
  int limit = kFuselineMaxThreads;
  while (true) {
    limit = fewer(limit, limit_of(folder));
    if (strlen(folder) <= root) return limit;
    *strrchr(folder, '/') = '\0';
  }
}

static bool names_cpu(const char* controllers) {
  char list[kLineBytes + 2];
  snprintf(list, sizeof list, ",%s,", controllers);
  return strstr(list, ",cpu,") != NULL;
}

/// Each line of the file is `number:controllers:/group`. Version 2 names no controllers.
static int quota_limit(void) {
  FILE* groups = fopen("/proc/self/cgroup", "re");
  if (!groups) return kFuselineMaxThreads;
  int limit = kFuselineMaxThreads;
  for (char line[kLineBytes]; fgets(line, sizeof line, groups);) {
    line[strcspn(line, "\n")] = '\0';
    char* controllers = strchr(line, ':');
    char* group = controllers ? strstr(++controllers, ":/") : NULL;
    if (!group) continue;
    *group++ = '\0';
    if (*controllers == '\0') limit = fewer(limit, tightest_limit("", group, version_2_limit));
    if (!names_cpu(controllers)) continue;
    // The mount is named for all its controllers, and usually has a link for each.
    limit = fewer(limit, tightest_limit(controllers, group, version_1_limit));
    limit = fewer(limit, tightest_limit("cpu", group, version_1_limit));
  }
  fclose(groups);
  return limit;
}

// A built model is not linked with libdl, in which older C libraries have this.
#pragma weak dlsym

/// With `OMP_PROC_BIND` or `OMP_PLACES`, OpenMP binds the thread that loads it to a single place.
/// That is no limit on the process, so such a mask is widened to all places.
static void undo_openmp_binding(FuselineProcessors* allowed) {
  if (!dlsym) return;
  int (*binding)(void) = dlsym(RTLD_DEFAULT, "omp_get_proc_bind");
  int (*count_places)(void) = dlsym(RTLD_DEFAULT, "omp_get_num_places");
  int (*place_size)(int) = dlsym(RTLD_DEFAULT, "omp_get_place_num_procs");
  void (*list_place)(int, int*) = dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids");
  if (!binding || !count_places || !place_size || !list_place || binding() == 0) return;

  FuselineProcessors all = {{0}};
  bool is_bound = false;
  for (int place = 0; place < count_places(); ++place) {
    int members[kMostPlaceSize];
    if (place_size(place) > kMostPlaceSize) return;
    list_place(place, members);
    FuselineProcessors own = {{0}};
    for (int index = 0; index < place_size(place); ++index) {
      CPU_SET_S(members[index], sizeof own, (cpu_set_t*)&own);
      CPU_SET_S(members[index], sizeof all, (cpu_set_t*)&all);
    }
    is_bound |= memcmp(&own, allowed, sizeof own) == 0;
  }
  if (is_bound) *allowed = all;
}

int fuseline_find_processors(FuselineProcessors* allowed) {
  if (sched_getaffinity(0, sizeof *allowed, (cpu_set_t*)allowed) != 0) return 0;
  undo_openmp_binding(allowed);
  return CPU_COUNT_S(sizeof *allowed, (cpu_set_t*)allowed);
}

int fuseline_count_processors(void) {
  static _Atomic int quota;
  if (quota == 0) quota = quota_limit();
  FuselineProcessors allowed;
  const int count = fuseline_find_processors(&allowed);
  return count > 0 ? fewer(count, quota) : 1;
}
