#include "formats/graph_file.h"

#include <charconv>
#include <filesystem>

#include "formats/other_files.h"
#include "formats/pt2.h"
#include "formats/safetensors.h"
#include "formats/zip_archive.h"
#include "ir/parser.h"
#include "support/error.h"
#include "tensor/mapped_file.h"

namespace fuseline {
namespace {

constexpr std::string_view kVersionMark = "# fuseline ir ";
constexpr int kVersion = 1;

std::string weights_path(const std::string& path) {
  return std::filesystem::path(path).replace_extension(".safetensors");
}

/// Text without the mark is PyTorch's, or typed by hand.
void check_version(std::string_view text, const std::string& path) {
  const std::string_view comments = text.substr(0, text.find("graph"));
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

Graph read_ir(const InputFile& file, Loading loading) {
  const std::string& path = file.path();
  file.naming_errors([&] {
    refuse_other_file(file.bytes());
    require(!path.ends_with(".pt2"), "it is damaged, or not an archive from torch.export.save");
  });
  check_version(file.bytes(), path);
  Graph graph = parse(file.bytes(), path);

  std::optional<NamedTensors> weights;
  for (Node* node : graph.body().all_nodes()) {
    if (node->kind != kConstant || !node->find_attribute("weight")) continue;
    if (!weights) weights = read_safetensors(InputFile(weights_path(path), loading));
    bind_weight(*node, *weights, weights_path(path));
  }
  return graph;
}

}  // namespace

Model load_model(const std::string& path, Loading loading) {
  const InputFile file(path, loading);
  return ZipArchive::is_one(file.bytes()) ? read_pt2(file) : Model{read_ir(file, loading)};
}

Graph load(const std::string& path, Loading loading) { return load_model(path, loading).graph; }

void save(const Graph& graph, const std::string& path) {
  require(weights_path(path) != path && !path.ends_with(".pt2"),
          "a graph is saved as NAME.ir, not as {}", path);
  graph.lint();
  const Graph copy = graph.clone();
  const NamedTensors weights = name_weights(copy);
  const std::string text = fmt::format("{}{}\n{}", kVersionMark, kVersion, copy.str());

  PendingFile file(path, {text});
  if (!weights.empty()) write_safetensors(weights_path(path), weights).commit();
  file.commit();
}

}  // namespace fuseline
