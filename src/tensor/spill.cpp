#include "tensor/spill.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstdlib>

namespace fuseline {
namespace {

/// A tenth of the disk is left to others. A file past the process's limit would raise a signal.
bool has_room(int file, size_t bytes) {
  struct statvfs disk{};
  rlimit limit{};
  return fstatvfs(file, &disk) == 0 && disk.f_bavail > disk.f_blocks / 10 + bytes / disk.f_frsize &&
         getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes < limit.rlim_cur;
}

bool write_all(int file, const char* source, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = write(file, source + done, bytes - done);
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

}  // namespace

bool spill_to_file(const char* source, char* place, size_t bytes) {
  // On many systems, /tmp is itself in memory.
  const char* folder = std::getenv("TMPDIR");
  const int file =
      open(folder ? folder : "/var/tmp", O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (file < 0) return false;
  const bool is_done =
      has_room(file, bytes) && write_all(file, source, bytes) &&
      mmap(place, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file, 0) == place;
  close(file);
  return is_done;
}

}  // namespace fuseline
