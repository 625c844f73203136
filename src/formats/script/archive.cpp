#include "formats/script/archive.h"

#include <charconv>

#include "support/interrupt.h"

namespace fuseline::script {
namespace {

constexpr int64_t kNewestArchiveVersion = 10;
constexpr int kMostEffortDepth = 1000;
constexpr int64_t kMostEffort = 20'000'000;
constexpr size_t kBytesOfAStep = 16;

int64_t version_in(ZipArchive& zip, const std::string& root) {
  constexpr size_t kMostBytes = 64;
  if (zip.has(root + "byteorder")) {
    require<Unsupported>(zip.text(root + "byteorder", kMostBytes) == "little",
                         "it is not little-endian");
  }
  const std::string text =
      zip.text(root + (zip.has(root + "version") ? "version" : ".data/version"), kMostBytes);
  int64_t version = 0;
  std::from_chars(text.data(), text.data() + text.size(), version);
  require<Unsupported>(version >= 1 && version <= kNewestArchiveVersion,
                       "its version is {}, and this Fuseline knows 1 to {}", version,
                       kNewestArchiveVersion);
  return version;
}

}  // namespace

Archive::Archive(ZipArchive& zip, const std::string& root)
    : code(zip, root), pickles(zip), marks(zip, root, pickles), version(version_in(zip, root)) {
  if (zip.has(root + "model.json")) {
    read_first_format(zip, root, *this);
    return;
  }
  constants = pickles.read(root + "constants.pkl", root + "constants/").items;
  module = &pickles.read(root + "data.pkl", root + "data/");
}

Archive::Effort::Effort(Archive& archive, size_t bytes) : archive_(archive) {
  throw_if_interrupted();
  archive.work_ += static_cast<int64_t>(1 + bytes / kBytesOfAStep);
  require(archive.work_ <= kMostEffort, "its code and values expand to more than {} parts",
          kMostEffort);
  require(archive.depth_ < kMostEffortDepth,
          "its code or values nest too deeply, or hold themselves");
  ++archive.depth_;
}

}  // namespace fuseline::script
