#include "fuseline/formats/graph_file.h"

#include <charconv>
#include <filesystem>
#include <set>

#include "formats/input_file.h"
#include "formats/onnx.h"
#include "formats/other_files.h"
#include "formats/pt2.h"
#include "formats/safetensors.h"
#include "formats/script.h"
#include "formats/zip_archive.h"
#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"
#include "support/stack.h"
#include "tensor/mapped_file.h"

namespace fuseline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kVersionMark = "# fuseline ir ";
constexpr int kVersion = 1;

/// The second line of a saved graph that has weights. Their file then names the graph's file in its
/// metadata, under `kOwnerKey`.
constexpr std::string_view kWeightsMark = "# with weights of its own";
constexpr const char* kOwnerKey = "fuseline_graph";

std::string_view leading_comments(std::string_view text) {
  return text.substr(0, text.find("graph"));
}

bool has_mark(std::string_view text, std::string_view mark) {
  return leading_comments(text).find(mark) != std::string_view::npos;
}

/// Text with the mark keeps any extension but `.ir`, so that `net.v1` and `net.v2` have a file
/// each.
std::string weights_path(const std::string& path, std::string_view text) {
  const bool keeps_extension = has_mark(text, kWeightsMark) && !path.ends_with(".ir");
  return keeps_extension ? path + ".safetensors"
                         : fs::path(path).replace_extension(".safetensors").string();
}

std::vector<Node*> named_weights(const Graph& graph) {
  std::vector<Node*> nodes = graph.body().all_nodes();
  std::erase_if(nodes, [](const Node* node) {
    return node->kind != kConstant || !node->find_attribute("weight");
  });
  return nodes;
}

/// Whether the file `weights` was written by saving a graph as `path`, so that the next may replace
/// it. Any other, such as a checkpoint, is not ours to lose.
bool belongs_to_graph(const std::string& weights, const std::string& path) {
  std::error_code absent;
  if (!fs::is_regular_file(weights, absent)) return false;
  try {
    const SafetensorsIndex index = read_safetensors_index(InputFile(weights));
    const auto owner = index.metadata.find(kOwnerKey);
    const bool has_owner = owner != index.metadata.end();
    if (has_owner && owner->second == fs::path(path).filename()) return true;

    // The two files may have been renamed, or be from a release that marked neither.
    if (!fs::is_regular_file(path, absent)) return false;
    const InputFile file(path);
    const std::string_view text = file.bytes();
    if (!has_mark(text, kVersionMark) || has_mark(text, kWeightsMark) != has_owner ||
        weights_path(path, text) != weights)
      return false;
    const Graph graph = parse(text);
    std::set<std::string> names;
    for (const Node* node : named_weights(graph))
      names.insert(node->attribute("weight").as<std::string>());
    return names == index.names;
  } catch (const Error&) {
    return false;
  }
}

/// Text without the mark is PyTorch's, or typed by hand.
void check_version(std::string_view text, const std::string& path) {
  const std::string_view comments = leading_comments(text);
  const size_t mark = comments.find(kVersionMark);
  if (mark == std::string_view::npos) return;
  int version = 0;
  std::from_chars(comments.data() + mark + kVersionMark.size(), comments.data() + comments.size(),
                  version);
  require<Unsupported>(version <= kVersion,
                       "{} has format version {}, and this Fuseline reads up to {}", path, version,
                       kVersion);
}

void bind_weight(Node& node, const NamedTensors& weights, const std::string& path) {
  const auto& name = node.attribute("weight").as<std::string>();
  const auto found = weights.find(name);
  require(found != weights.end(), "{} lacks the weight '{}'", path, name);

  const Tensor& tensor = found->second;
  const TensorType& type = node.output()->type.details();
  const std::optional<Layout> layout = type.layout();
  require((type.dtype_name.empty() || type.dtype() == tensor.dtype()) &&
              (!layout || layout->sizes == Layout::of(tensor).sizes),
          "the weight '{}' is {} in {}, but {} in the graph", name, tensor.str(), path,
          node.output()->type.str());
  node.attributes.push_back({"value", Datum(with_declared_strides(tensor, type))});
  release_pages(tensor);
}

/// Gives a name of its own to each constant whose elements the text will not hold.
NamedTensors name_weights(const Graph& graph) {
  NamedTensors weights;
  for (Node* node : graph.body().all_nodes()) {
    if (node->kind != kConstant) continue;
    const Datum* value = node->output()->constant();
    const bool is_named = node->find_attribute("weight") != nullptr;
    require(value || !is_named, "a weight of the graph has no data, so it cannot be saved");
    if (!value || !value->is<Tensor>() ||
        (!is_named && value->as<Tensor>().numel() <= kSmallTensor))
      continue;

    std::string stem =
        is_named ? node->attribute("weight").as<std::string>() : node->output()->name;
    if (stem.empty()) stem = "constant";
    std::string name = stem;
    while (weights.contains(name)) name = fmt::format("{}.{}", stem, weights.size() + name.size());
    const Tensor tensor = weights[name] = value->as<Tensor>();
    node->output()->type = Type::of(tensor);
    node->attributes = {{"weight", Datum(name)}};
  }
  return weights;
}

Graph read_ir(const InputFile& file) {
  const std::string& path = file.path();
  file.naming_errors([&] {
    refuse_other_file(file.bytes());
    require(!path.ends_with(".pt2"), "it is damaged, or not an archive from torch.export.save");
    require(!path.ends_with(".pt"), "it is damaged, or not an archive from torch.jit.save");
    require(!path.ends_with(".onnx"), "it is damaged, or not an ONNX model");
  });
  check_version(file.bytes(), path);
  Graph graph = parse(file.bytes(), path);

  const std::vector<Node*> nodes = named_weights(graph);
  if (nodes.empty()) return graph;
  const std::string beside = weights_path(path, file.bytes());
  const NamedTensors weights = read_safetensors(InputFile(beside, file.loading()));
  for (Node* node : nodes) bind_weight(*node, weights, beside);
  return graph;
}

}  // namespace

Model read_model(const InputFile& file, const ForeignSchemas& foreign) {
  const auto read_archive = [&] {
    ZipArchive zip(file);
    const std::optional<std::string> root = find_script_root(zip);
    return root ? read_script(zip, *root, foreign) : read_pt2(zip);
  };
  Model model;
  with_large_stack([&] {
    if (ZipArchive::is_one(file.bytes())) {
      model = file.naming_errors(read_archive);
    } else {
      model = is_onnx(file.bytes()) ? read_onnx(file) : Model{read_ir(file)};
    }
  });
  return model;
}

Model load_model(const std::string& path, Loading loading, const ForeignSchemas& foreign) {
  return read_model(InputFile(path, loading), foreign);
}

Graph load(const std::string& path, Loading loading) { return load_model(path, loading).graph; }

std::vector<std::string> files_of_model(const std::string& path) {
  std::error_code absent;
  if (!fs::is_regular_file(path, absent)) return {};
  const InputFile file(path, Loading::kMap);
  if (is_onnx(file.bytes())) {
    std::vector<std::string> files = onnx_data_files(file);
    files.insert(files.begin(), path);
    return files;
  }
  const bool has_weights =
      !ZipArchive::is_one(file.bytes()) && file.bytes().find("weight") != std::string_view::npos;
  if (!has_weights) return {path};
  return {path, weights_path(path, file.bytes())};
}

void save(const Graph& graph, const std::string& path) {
  require(!path.ends_with(".safetensors") && !path.ends_with(".pt2") && !path.ends_with(".onnx"),
          "a graph is saved as NAME.ir, not as {}", path);
  graph.lint();
  const Graph copy = graph.clone();
  const NamedTensors weights = name_weights(copy);
  const std::string marks = fmt::format("{}{}\n{}", kVersionMark, kVersion,
                                        weights.empty() ? "" : fmt::format("{}\n", kWeightsMark));

  const std::string beside = weights_path(path, kWeightsMark);
  std::error_code ignored;
  require(
      weights.empty() || !fs::is_regular_file(beside, ignored) || belongs_to_graph(beside, path),
      "saving {} would overwrite {}, which was not saved with it; choose another name, or move "
      "that file",
      path, beside);

  PendingFile file(path, {marks, copy.str()});
  if (!weights.empty())
    write_safetensors(beside, weights, {{kOwnerKey, fs::path(path).filename()}}).commit();
  file.commit();
}

}  // namespace fuseline
