#include "formats/onnx.h"

#include <protozero/exception.hpp>

#include "formats/json.h"
#include "formats/onnx/importer.h"
#include "formats/onnx/signature.h"
#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

/// All inputs are parameters by themselves. One output is the result, and several are a named
/// tuple.
std::string describe_calling(const Model& model) {
  const auto names = mapped(model.graph.inputs(), [](const Value* input) { return input->name; });
  const size_t count = model.output_names.size();
  const Json outputs{
      {"kind", "namedtuple"}, {"keys", model.output_names}, {"items", Json::array_t(count)}};
  Json calling{{"names", names},
               {"arguments", Json::array_t(names.size())},
               {"result", count == 1 ? Json() : outputs}};
  if (model.output_names.size() == 1) calling["name"] = model.output_names[0];
  return calling.dump();
}

Model import_onnx(const onnx::Message& model, onnx::TensorReader& tensors) {
  using namespace onnx;
  const std::optional<Message> graph = model.message(model_field::kGraph);
  if (!graph) fail("it is cut short, or has no graph");

  NodeEmitter emitter;
  const Terms inputs = declare_inputs(*graph, emitter.builder);
  const Terms outputs = Importer(model, tensors).import_main(*graph, inputs);

  Model result{.output_names = output_names(*graph)};
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Term& output = outputs[index];
    Value* value = emitter.value_of(output.is_tensor() ? aten("contiguous", output) : output);
    if (value->name.empty()) value->name = result.output_names[index];
    emitter.builder.graph.add_output(value);
  }
  result.graph = std::move(emitter.builder.graph);
  result.graph.lint();
  passes::dce(result.graph);
  result.calling = describe_calling(result);
  return result;
}

Model read_onnx_with(const InputFile& file, onnx::TensorReader& tensors) {
  return file.naming_errors([&] {
    try {
      return import_onnx(onnx::Message(file.bytes()), tensors);
    } catch (const protozero::exception& error) {
      fail("it is cut short, or its protocol buffer is damaged: {}", error.what());
    } catch (const Json::exception&) {
      fail("the name of an input or an output is not UTF-8");
    }
  });
}

}  // namespace

// Writers put the fields in order. The first is the version of ONNX's IR, a number below 128.
bool is_onnx(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == '\x08' && (bytes[1] & 0x80) == 0 &&
         contains(std::string_view("\x12\x1a\x22\x28\x32\x3a\x42"), bytes[2]);
}

Model read_onnx(const InputFile& file) {
  onnx::TensorReader tensors(file);
  return read_onnx_with(file, tensors);
}

std::vector<std::string> onnx_data_files(const InputFile& file) {
  onnx::TensorReader tensors(file);
  read_onnx_with(file, tensors);
  return tensors.data_files();
}

}  // namespace fuseline
