#pragma once

// What the libFuzzer targets of the readers share. Any bytes are either refused with an error for
// the user, or give tensors that lie in valid memory.

#include <optional>
#include <string_view>

#include "formats/input_file.h"
#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"

namespace fuseline {

template <class Result>
std::optional<Result> read_or_refuse(Result (*read)(const InputFile&), std::string_view bytes) {
  try {
    return read(InputFile("the input", bytes));
  } catch (const InvalidProgram&) {
  } catch (const Unsupported&) {
  }
  return std::nullopt;
}

/// Has the sanitizer look at the first and the last element.
inline void touch(const Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const auto* start = static_cast<const volatile char*>(tensor.data());
  static_cast<void>(start[0] + start[tensor.span() * size_of(tensor.dtype()) - 1]);
}

/// A graph that is read must be well formed, and print as text that parses.
inline void check_model(std::string_view bytes) {
  const std::optional<Model> model =
      read_or_refuse<Model>([](const InputFile& file) { return read_model(file); }, bytes);
  if (!model) return;
  parse(model->graph.str());
  for (const Node* node : model->graph.nodes()) {
    const Datum* value = node->kind == kConstant ? node->output()->constant() : nullptr;
    if (value && value->is<Tensor>()) touch(value->as<Tensor>());
  }
}

}  // namespace fuseline
