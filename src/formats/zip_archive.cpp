#include "formats/zip_archive.h"

#include <zip.h>

#include <algorithm>
#include <cstring>

#include "fuseline/support/error.h"

namespace fuseline {
namespace {

constexpr int64_t kMostEntries = 1 << 20;

/// What is read may unpack to this many bytes, and so many more for each byte of the file. Trained
/// weights hardly shrink, and a graph's JSON shrinks less than that.
constexpr uint64_t kFreeBytes = 256 << 20;
constexpr uint64_t kMostRatio = 100;

constexpr size_t kPiece = 256 << 10;

}  // namespace

/// libzip reads through this. It does not say where an entry lies, but its reads show that.
struct ZipArchive::Cursor {
  static zip_int64_t serve(void* state, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    auto& self = *static_cast<Cursor*>(state);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_TELL: return static_cast<zip_int64_t>(self.position);
      case ZIP_SOURCE_ERROR: return zip_error_to_data(&self.error, data, length);
      case ZIP_SOURCE_STAT:
        static_cast<zip_stat_t*>(data)->size = self.bytes.size();
        static_cast<zip_stat_t*>(data)->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target = zip_source_seek_compute_offset(self.position, self.bytes.size(),
                                                                  data, length, &self.error);
        if (target < 0) return -1;
        self.position = target;
        return 0;
      }
      case ZIP_SOURCE_READ: {
        const size_t count = self.bytes.copy(static_cast<char*>(data), length, self.position);
        self.position += count;
        return static_cast<zip_int64_t>(count);
      }
      default: return 0;
    }
  }

  std::string_view bytes;
  size_t position = 0;
  zip_error_t error{};
};

struct ZipArchive::Entry : zip_stat_t {};

ZipArchive::ZipArchive(const InputFile& file)
    : file_(file), cursor_(std::make_unique<Cursor>()), archive_(nullptr, zip_discard) {
  cursor_->bytes = file.bytes();
  zip_error_t error{};
  zip_source_t* source = zip_source_function_create(Cursor::serve, cursor_.get(), &error);
  archive_.reset(zip_open_from_source(source, ZIP_RDONLY, &error));
  if (!archive_) {
    zip_source_free(source);
    const std::string cause = zip_error_strerror(&error);
    zip_error_fini(&error);
    fail("the archive is cut short or damaged: its list of entries cannot be read ({})", cause);
  }

  const int64_t count = zip_get_num_entries(archive_.get(), 0);
  require(count <= kMostEntries, "the archive has more than {} entries", kMostEntries);
  for (int64_t index = 0; index < count; ++index) {
    if (const char* name = zip_get_name(archive_.get(), index, 0)) names_.emplace_back(name);
  }
}

ZipArchive::~ZipArchive() = default;

bool ZipArchive::has(const std::string& name) const {
  return zip_name_locate(archive_.get(), name.c_str(), 0) >= 0;
}

std::string ZipArchive::text(const std::string& name, size_t most) {
  const Entry entry = admit(name, most);
  std::string text(entry.size, '\0');
  read(entry, text.data());
  return text;
}

Tensor ZipArchive::bytes(const std::string& name) {
  const Entry entry = admit(name, kMaxElements);
  const Dims sizes{static_cast<int64_t>(entry.size)};
  if (entry.comp_method != ZIP_CM_STORE || entry.size == 0) {
    Tensor tensor = Tensor::empty_weight(DType::kUInt8, sizes, {1});
    read(entry, static_cast<char*>(tensor.address()));
    return tensor;
  }
  read(entry, nullptr);
  return file_.tensor_at(&file_.bytes()[cursor_->position - entry.size], DType::kUInt8, sizes,
                         alignof(double));
}

ZipArchive::Entry ZipArchive::admit(const std::string& name, size_t most) {
  Entry entry{};
  require(zip_stat(archive_.get(), name.c_str(), 0, &entry) == 0, "the archive lacks {}", name);
  require<Unsupported>(entry.encryption_method == ZIP_EM_NONE, "{} is encrypted", name);
  require(entry.size <= most, "{} has {} bytes, more than the limit of {}", name, entry.size, most);

  const uint64_t size = file_.bytes().size();
  require(entry.comp_size <= size - packed_bytes_ &&
              (entry.comp_method != ZIP_CM_STORE || entry.size == entry.comp_size),
          "the archive is damaged: {} does not fit in it", name);
  packed_bytes_ += entry.comp_size;
  unpacked_bytes_ += entry.size;
  require(unpacked_bytes_ <= kFreeBytes + kMostRatio * size,
          "with {}, the archive unpacks to more than the limit of {} MiB and {} times its own size",
          name, kFreeBytes >> 20, kMostRatio);
  return entry;
}

/// Without a `destination`, this only checks the entry.
void ZipArchive::read(const Entry& entry, char* destination) {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> stream(
      zip_fopen_index(archive_.get(), entry.index, 0), zip_fclose);
  if (!stream) fail("{} cannot be read ({})", entry.name, zip_strerror(archive_.get()));

  // Asking for more than the entry claims finds its end, where the checksum is compared.
  std::string piece(std::min<size_t>(entry.size + 1, kPiece), '\0');
  size_t done = 0;
  while (const zip_int64_t count = zip_fread(stream.get(), piece.data(), piece.size())) {
    if (count < 0) fail("{} is damaged ({})", entry.name, zip_file_strerror(stream.get()));
    require(done + count <= entry.size, "{} is longer than the archive says", entry.name);
    if (destination) std::memcpy(destination + done, piece.data(), count);
    done += count;
  }
  require(done == entry.size, "{} is shorter than the archive says", entry.name);
  const size_t passed = std::min<size_t>(entry.comp_size, cursor_->position);
  file_.release(file_.bytes().substr(cursor_->position - passed, passed));
}

}  // namespace fuseline
