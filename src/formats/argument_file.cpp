#include "formats/argument_file.h"

#include "executor/overlap.h"
#include "formats/safetensors.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

using Kind = Type::Kind;

constexpr std::string_view kPlace = ":place";

/// The longest gap in the numbers of a list's items.
constexpr size_t kMostNones = 1024;

class ArgumentWriter {
 public:
  void add(const std::string& name, const Datum& datum) {
    if (datum.is<Tensor>()) names_.push_back(name);
    if (datum.is<Tensor>()) stored_[name] = datum.as<Tensor>();
    if (datum.is<double>()) stored_[name] = Tensor::from(DType::kFloat64, {}, {datum.as<double>()});
    if (datum.is<int64_t>()) stored_[name] = Tensor::from(DType::kInt64, {}, {datum.as<int64_t>()});
    if (datum.is<bool>()) stored_[name] = Tensor::from(DType::kBool, {}, {datum.as<bool>()});
    if (datum.is<std::string>()) add_text(name, datum.as<std::string>());
    if (datum.is<Device>()) add_text(name, datum.as<Device>().name);
    if (!datum.items()) return;

    if (datum.items()->empty()) add_text(name, "");
    for (size_t index = 0; index < datum.items()->size(); ++index)
      add(fmt::format("{}.{}", name, index), (*datum.items())[index]);
  }

  NamedTensors finish() {
    const auto tensors =
        mapped(names_, [&](const auto& name) -> const Tensor* { return &stored_.at(name); });
    const std::vector<Placement> places = find_overlaps(tensors);
    std::vector<int> sharers(places.size());
    for (const Placement& place : places) ++sharers[place.first];

    for (size_t index = 0; index < tensors.size(); ++index) {
      const Dims& strides = tensors[index]->strides();
      const auto [first, byte] = places[index];
      if (sharers[first] == 1 && strides == row_major_strides(tensors[index]->sizes())) continue;
      std::vector<Scalar> place{first, byte};
      append(place, strides);
      stored_[names_[index] + std::string(kPlace)] =
          Tensor::from(DType::kInt64, {std::ssize(place)}, place);
    }
    return stored_;
  }

 private:
  void add_text(const std::string& name, const std::string& text) {
    stored_[name] = Tensor::from(DType::kUInt8, {std::ssize(text)},
                                 mapped(text, [](char c) { return Scalar(int{c}); }));
  }

  NamedTensors stored_;
  std::vector<std::string> names_;
};

/// Moves each tensor that comes with a place there.
void restore_places(NamedTensors& stored) {
  std::map<std::string, std::pair<Dims, Tensor>> placed;
  std::map<int64_t, int64_t> bytes;
  for (const auto& [name, tensor] : stored) {
    const auto found = stored.find(name + std::string(kPlace));
    if (found == stored.end()) continue;
    const Dims place = mapped(found->second.values(), [](const Scalar& x) { return x.integer(); });
    require(place.size() == tensor.sizes().size() + 2 && place[1] >= 0 && place[1] < kMaxElements,
            "the place of '{}' is damaged", name);
    const Tensor window(tensor.dtype(), tensor.sizes(), {place.begin() + 2, place.end()}, nullptr);
    bytes[place[0]] = std::max(bytes[place[0]], place[1] + window.span() * size_of(tensor.dtype()));
    placed[name] = {place, window};
  }

  std::map<int64_t, Tensor> blocks;
  for (const auto& [number, count] : bytes) {
    blocks[number] = Tensor::empty(DType::kUInt8, {count});
    std::fill_n(static_cast<char*>(blocks[number].data()), count, 0);
  }
  for (const auto& [name, entry] : placed) {
    const auto& [place, window] = entry;
    const Tensor start = blocks[place[0]].view({}, {}, place[1]);
    const Tensor tensor(window.dtype(), window.sizes(), window.strides(), start.data(),
                        start.owner());
    tensor.assign(stored[name]);
    stored[name] = tensor;
    stored.erase(name + std::string(kPlace));
  }
}

Datum as_type(const Tensor& tensor, const Type& type) {
  if (type.is(Kind::kString) || type.is(Kind::kDevice)) {
    std::string text;
    for (const Scalar& byte : tensor.values()) text += static_cast<char>(byte.integer());
    return text;
  }
  if (tensor.numel() == 0 && (type.is(Kind::kList) || type.is(Kind::kTuple))) return List{};
  if (type.holds_tensor() || !tensor.sizes().empty()) return tensor;
  const Scalar number = tensor.at(0);
  if (number.dtype() == DType::kBool) return number.integer() != 0;
  return is_floating(number.dtype()) ? Datum(number.real()) : Datum(number.integer());
}

/// Takes what is stored under `name` out of `stored`.
std::optional<Datum> take(NamedTensors& stored, const std::string& name, const Type& type) {
  if (type.is(Kind::kOptional)) return take(stored, name, type.element());
  if (auto entry = stored.extract(name)) return as_type(entry.mapped(), type);
  if (!type.is(Kind::kList) && !type.is(Kind::kTuple)) return std::nullopt;

  const bool is_list = type.is(Kind::kList);
  std::vector<Datum> items;
  size_t found = 0;
  const auto has_more = [&](size_t index) {
    if (!is_list) return index < type.elements().size();
    const auto next = stored.lower_bound(name + ".");
    return next != stored.end() && next->first.starts_with(name + ".") &&
           index < found + kMostNones;
  };
  for (size_t index = 0; has_more(index); ++index) {
    const std::optional<Datum> item =
        take(stored, fmt::format("{}.{}", name, index), type.elements()[is_list ? 0 : index]);
    items.push_back(item.value_or(Datum()));
    if (item) found = items.size();
  }
  if (found == 0) return std::nullopt;
  if (is_list) items.resize(found);
  return is_list ? Datum(List{std::move(items)}) : Datum(Tuple{std::move(items)});
}

}  // namespace

PendingFile write_arguments(const std::string& path, const Graph& graph,
                            const std::vector<Datum>& arguments) {
  ArgumentWriter writer;
  for (size_t index = 0; index < arguments.size(); ++index)
    writer.add(graph.inputs()[index]->name, arguments[index]);
  return write_safetensors(path, writer.finish());
}

StoredArguments read_arguments(const std::string& path, const Graph& graph) {
  NamedTensors stored = read_safetensors(InputFile(path));
  restore_places(stored);
  StoredArguments result;
  for (const Value* input : graph.inputs()) {
    if (std::optional<Datum> datum = take(stored, input->name, input->type))
      result.given[input] = *std::move(datum);
  }
  for (const auto& [name, tensor] : stored) result.unknown.push_back(name);
  return result;
}

}  // namespace fuseline
