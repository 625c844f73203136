#include "tensor/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "fuseline/support/error.h"

namespace fuseline {
namespace {

/// The deleter of a mapped tensor's owner, and the mark by which such a tensor is known.
struct KeepsMapping {
  void operator()(void*) { pages.reset(); }

  std::shared_ptr<void> pages;
};

}  // namespace

MappedFile::MappedFile(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) fail("cannot read {}: {}", path, std::strerror(errno));
  struct stat status{};
  const bool is_regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  size_ = is_regular ? status.st_size : 0;
  void* pages = size_ > 0 ? mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0) : nullptr;
  const int cause = errno;
  close(file);

  require(is_regular, "cannot read {}: it is not a regular file", path);
  if (pages == MAP_FAILED) fail("cannot read {}: {}", path, std::strerror(cause));
  if (pages) pages_ = {pages, [size = size_](void* start) { munmap(start, size); }};
}

Tensor MappedFile::tensor_at(const char* data, DType dtype, const Dims& sizes) const {
  // Each has an owner of its own, since tensors with one owner are taken to share memory.
  void* start = const_cast<char*>(data);
  return {dtype, sizes, row_major_strides(sizes), start, {start, KeepsMapping{pages_}}};
}

std::shared_ptr<void> owner_of_window(const Tensor& tensor, void* start) {
  if (const auto* mapping = std::get_deleter<KeepsMapping>(tensor.owner()))
    return {start, *mapping};
  return {start, [memory = tensor.owner()](void*) mutable { memory.reset(); }};
}

void release_pages(const Tensor& tensor) {
  if (!std::get_deleter<KeepsMapping>(tensor.owner()) || tensor.numel() == 0) return;
  const Tensor extent = tensor.extent();
  const size_t before = reinterpret_cast<uintptr_t>(extent.data()) % sysconf(_SC_PAGESIZE);
  madvise(static_cast<char*>(extent.data()) - before,
          before + extent.span() * size_of(tensor.dtype()), MADV_DONTNEED);
}

}  // namespace fuseline
