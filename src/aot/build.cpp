#include "fuseline/aot/build.h"

#include <cerrno>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>

#include "aot/c_text.h"
#include "aot/sources.h"
#include "codegen/archive.h"
#include "fuseline/support/ranges.h"
#include "ops/operator.h"
#include "support/files.h"
#include "support/process.h"
#include "support/stack.h"

namespace fuseline {
namespace {

namespace fs = std::filesystem;
using namespace aot;

constexpr size_t kLongestName = 100;

struct Artifact {
  std::string name;
  std::string bytes;
};

/// Compiles and links in a temporary folder.
class Workshop {
 public:
  Workshop(const Platform& platform, const std::string& name) : platform_(platform), name_(name) {}

  std::vector<Artifact> make_libraries(const BuiltModel& model, const Sources& sources) {
    std::vector<std::string> objects{compile_library(sources), assemble_weights(sources.weights)};
    for (const Variant& variant : model.variants)
      objects.push_back(write(variant.entry_name + ".o", {variant.object.files.front()}));

    // All is bound at loading, so that no run enters the dynamic linker.
    const std::string shared = fmt::format("lib{}.so", name_);
    std::vector<std::string> arguments{
        "-shared", "-o", path(shared), "-Wl,-soname," + shared, "-Wl,-z,now", "-Wl,--as-needed"};
    append(arguments, objects);
    append(arguments, std::vector<std::string>{"-lm", "-pthread"});
    platform_.run_compiler(arguments);

    std::vector<Artifact> artifacts;
    artifacts.push_back({shared, read_file(path(shared))});
    artifacts.push_back({fmt::format("lib{}.a", name_), codegen::make_archive(objects)});
    return artifacts;
  }

 private:
  std::string path(std::string_view file) const { return fs::path(folder_.path()) / file; }

  std::string write(std::string_view file, const std::vector<std::string_view>& pieces) const {
    const fs::path whole = path(file);
    std::error_code ignored;
    fs::create_directories(whole.parent_path(), ignored);
    std::ofstream stream(whole, std::ios::binary);
    for (const std::string_view piece : pieces) stream << piece;
    stream.close();
    require<ExecutionError>(stream.good(), "cannot write {}: {}", whole.string(),
                            std::strerror(errno));
    return whole;
  }

  std::string compile_library(const Sources& sources) const {
    for (const auto& [file, text] : embedded_files()) {
      if (file.starts_with("runtime/")) write(file, {text});
    }
    write("model.h", {sources.header});
    std::string object = path(name_ + ".o");
    std::vector<std::string> arguments{"-c",       write("model.c", {sources.library}),
                                       "-o",       object,
                                       "-iquote",  folder_.path(),
                                       "-O2",      "-std=gnu11",
                                       "-fPIC",    "-fwrapv",
                                       "-fno-lto", "-pthread"};
    platform_.run_compiler(arguments);
    return object;
  }

  std::string assemble_weights(const WeightImage& weights) const {
    const std::string data = write("weights.bin", weights.pieces());
    const std::string source = write(
        "weights.s", {fill_template("weights.s.in", {{"name", name_}, {"path", c_string(data)}})});
    std::string object = path(name_ + "_private_weights.o");
    platform_.run_compiler({"-c", source, "-o", object});
    fs::remove(data);
    return object;
  }

  const Platform& platform_;
  const std::string& name_;
  TemporaryFolder folder_;
};

/// No file takes its place before all are written.
std::vector<std::string> publish(const std::vector<Artifact>& artifacts, const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> made;
  for (fs::path part = folder; part.has_relative_path() && !fs::exists(part, error);
       part = part.parent_path())
    made.push_back(part);
  try {
    fs::create_directories(folder, error);
    require<ExecutionError>(!error, "cannot make the folder {}: {}", folder.string(),
                            error.message());
    std::vector<std::string> paths;
    std::deque<PendingFile> files;
    for (const Artifact& artifact : artifacts) {
      const std::string& path = paths.emplace_back(folder / artifact.name);
      require<ExecutionError>(!fs::is_directory(path, error), "cannot write {}: it is a folder",
                              path);
      files.emplace_back(path, std::vector<std::string_view>{artifact.bytes});
    }
    for (PendingFile& file : files) file.commit();
    return paths;
  } catch (...) {
    for (const fs::path& part : made) fs::remove(part, error);
    throw;
  }
}

}  // namespace

void BuildOptions::check() const {
  const bool starts_with_letter = !name.empty() && name[0] > '9' && name[0] != '_';
  require(starts_with_letter && sanitized(name) == name && name.size() <= kLongestName,
          "the name must be a letter and then letters, digits and underscores, {} at most, not {}",
          kLongestName, c_string(name));
  require(threads.value_or(1) >= 1, "the number of threads must be at least 1");
  const Platform known(*this);
}

BuildReport build(const Graph& graph, const std::string& folder, const BuildOptions& options) {
  options.check();
  require(!folder.empty(), "the folder to build in needs a name");
  const Platform platform(options);
  const Options shared{.threads = options.threads,
                       .exact = options.exact,
                       .precision = options.precision,
                       .keep_float32 = options.keep_float32,
                       .weights = std::make_shared<backend::WeightStore>()};
  const auto backends = mapped(
      platform.machines, [&](const codegen::Machine& machine) { return Backend(shared, machine); });
  graph.lint();
  require_known_operators(graph);

  std::optional<BuiltModel> compiled;
  with_large_stack([&] { compiled.emplace(FlatGraph(graph, options), backends, options.name); });
  const BuiltModel& model = compiled.value();
  const Sources sources(model, options.name, platform);
  std::vector<Artifact> artifacts = Workshop(platform, options.name).make_libraries(model, sources);
  artifacts.push_back({options.name + ".h", sources.header});
  artifacts.push_back({options.name + "_example.c", sources.example});

  BuildReport report{publish(artifacts, folder), std::ssize(model.variants), sources.weights.size(),
                     sources.context_bytes, sources.stack_bytes};
  for (const Refusal& refusal : model.refusals)
    report.notes.push_back("the model rejects some sizes, as " + refusal.message);
  if (model.flat.sizes.empty() && (options.min.contains("") || options.max.contains(""))) {
    report.notes.emplace_back(
        "despite the bounds, the library takes inputs of one shape only, since no size is dynamic; "
        "declare one with dynamic_shapes, or in an input's type");
  }
  if (!model.is_complete)
    report.notes.emplace_back("the search for sizes that lack a plan was given up; some may");
  return report;
}

}  // namespace fuseline
