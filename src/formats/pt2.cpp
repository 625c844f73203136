// A zip archive, whose one folder holds `models/model.json` and a file for each storage.

#include "formats/pt2.h"

#include <optional>

#include "formats/json.h"
#include "formats/other_files.h"
#include "formats/pt2/program.h"
#include "formats/pt2/weights.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

/// The newest schema that this was written for. A later minor version only adds to it.
constexpr int64_t kMajorVersion = 8;
constexpr int64_t kMinorVersion = 20;

constexpr size_t kMostJsonBytes = 256 << 20;
constexpr size_t kMostMarkBytes = 64;

/// The user's extra files may have any name, but lie deeper than the archive's own mark.
std::string find_root(const ZipArchive& archive) {
  constexpr std::string_view kMark = "archive_format";
  std::optional<std::string> root;
  for (const std::string& name : archive.names()) {
    const std::string folder = name.substr(0, name.rfind('/') + 1);
    if (name.substr(folder.size()) == kMark && (!root || folder.size() < root->size()))
      root = folder;
  }
  if (root) return *root;
  refuse_other_archive(archive.names());
  fail("this zip archive is not from torch.export.save or torch.jit.save: it lacks {}", kMark);
}

void check_marks(ZipArchive& archive, const std::string& root) {
  const auto check = [&](const std::string& name, std::string_view known) {
    const std::string found = archive.text(root + name, kMostMarkBytes);
    require<Unsupported>(found == known, "its {} is '{}', and this Fuseline reads only '{}'", name,
                         found, known);
  };
  check("archive_format", "pt2");
  check("archive_version", "0");
  if (archive.has(root + "byteorder")) check("byteorder", "little");
}

/// `torch.export.save` writes one, named `model`. A package may have others.
std::string find_model(const ZipArchive& archive, const std::string& root) {
  const std::string folder = root + "models/";
  constexpr std::string_view kEnding = ".json";
  std::vector<std::string> models;
  for (const std::string& name : archive.names()) {
    if (name.starts_with(folder) && name.ends_with(kEnding))
      models.push_back(name.substr(folder.size(), name.size() - folder.size() - kEnding.size()));
  }
  if (contains(models, "model")) return "model";
  require(!models.empty(),
          "the archive lacks {}model.json. If it is a package from AOTInductor, which has no "
          "graph, save the exported program with torch.export.save",
          folder);
  require<Unsupported>(models.size() == 1,
                       "it holds {} programs; save one of them with torch.export.save",
                       models.size());
  return models[0];
}

Model read_program(ZipArchive& archive) {
  const std::string root = find_root(archive);
  check_marks(archive, root);
  const std::string model = find_model(archive, root);
  const auto read_json = [&](const std::string& name) {
    return parse_json(archive.text(root + name, kMostJsonBytes));
  };

  const Json program = read_json("models/" + model + ".json");
  const int64_t major = integer_of(program.at("schema_version").at("major"));
  const int64_t minor = integer_of(program.at("schema_version").at("minor"));
  const std::string versions =
      fmt::format("its schema version is {}.{}, and this Fuseline knows {}.0 to {}.{}", major,
                  minor, kMajorVersion, kMajorVersion, kMinorVersion);
  require<Unsupported>(major == kMajorVersion, "{}", versions);

  try {
    pt2::ArchiveWeights weights(archive);
    for (const std::string_view kind : {"weights", "constants"}) {
      const std::string folder = fmt::format("data/{}/", kind);
      if (archive.has(root + folder + model + ".pt")) refuse_pickled_export();
      weights.add(root + folder,
                  read_json(fmt::format("{}{}_{}_config.json", folder, model, kind)));
    }
    return pt2::import_program(program, weights);
  } catch (Error& error) {
    if (minor > kMinorVersion) error.add_context("", "\n  " + versions);
    throw;
  }
}

}  // namespace

Model read_pt2(ZipArchive& archive) {
  try {
    return read_program(archive);
  } catch (const Json::exception& error) {
    fail("its JSON is damaged: {}", cause_of(error));
  }
}

}  // namespace fuseline
