// The states that `pickle` keeps of a weight and of a graph.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>

#include "bindings.h"
#include "exchange.h"
#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"
#include "tensor/evictable_memory.h"

namespace fuseline::python {
namespace {

/// ATen's number for the dtype, the sizes, the strides and the memory.
using WeightState = std::tuple<int64_t, Dims, Dims, nb::bytes>;

/// The text, and a weight or None for each constant that has a name in it.
using GraphState = std::pair<nb::bytes, nb::list>;

/// Equal for two windows on the same elements.
auto identity_of(const Tensor& tensor) {
  return std::tuple(reinterpret_cast<intptr_t>(tensor.address()), info(tensor.dtype()).aten_code,
                    tensor.sizes(), tensor.strides());
}

WeightState state_of(const Weight& weight) {
  const Tensor& tensor = weight.tensor;
  return {info(tensor.dtype()).aten_code, tensor.sizes(), tensor.strides(),
          nb::bytes(TensorLease(tensor).data(), tensor.span() * size_of(tensor.dtype()))};
}

void restore_weight(Weight* self, const WeightState& state) {
  const auto& [code, sizes, strides, bytes] = state;
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::aten_code, code);
  if (!dtype || sizes.size() != strides.size()) fail("a pickled weight is damaged");
  const Tensor stored(*dtype, sizes, strides, nullptr);
  require(std::cmp_equal(bytes.size(), stored.span() * size_of(*dtype)),
          "a pickled weight is damaged");
  new (self) Weight{Tensor::empty_weight(*dtype, sizes, strides)};
  std::copy_n(bytes.c_str(), bytes.size(), static_cast<char*>(self->tensor.address()));
}

/// A constant without a name gets an empty one, which keeps its elements out of the text. Tied
/// constants stay one weight.
GraphState state_of_graph(const GraphHandle& handle) {
  const Graph graph = handle.graph->clone();
  std::map<decltype(identity_of({})), nb::object> known;
  nb::list weights;
  for (Node* node : graph.body().all_nodes()) {
    if (node->kind != kConstant) continue;
    const bool is_named = node->find_attribute("weight") != nullptr;
    if (const Datum* value = node->output()->constant(); value && value->is<Tensor>()) {
      nb::object& weight = known[identity_of(value->as<Tensor>())];
      if (!weight) weight = nb::cast(Weight{value->as<Tensor>()});
      weights.append(weight);
      if (!is_named) node->attributes.push_back({"weight", Datum(std::string())});
    } else if (is_named) {
      weights.append(nb::none());
    }
  }
  const std::string text = graph.str();
  return {nb::bytes(text.data(), text.size()), weights};
}

void restore_graph(GraphHandle* self, const GraphState& state) {
  Graph graph = parse(std::string_view(state.first.c_str(), state.first.size()));
  size_t next = 0;
  for (Node* node : graph.body().all_nodes()) {
    if (node->kind != kConstant || !node->find_attribute("weight")) continue;
    const nb::object weight = state.second[next++];
    if (node->attribute("weight").as<std::string>().empty())
      std::erase_if(node->attributes, [](const Attribute& each) { return each.name == "weight"; });
    if (!weight.is_none())
      node->attributes.push_back({"value", Datum(nb::cast<const Weight&>(weight).tensor)});
  }
  new (self) GraphHandle{GraphHandle::of(std::move(graph))};
}

}  // namespace

void bind_pickling() {
  nb::borrow<nb::class_<Weight>>(nb::type<Weight>())
      .def("__getstate__", state_of)
      .def("__setstate__", restore_weight)
      .def_prop_ro("identity", [](const Weight& self) {
        const auto [address, code, sizes, strides] = identity_of(self.tensor);
        return nb::make_tuple(address, code, nb::tuple(nb::cast(sizes)),
                              nb::tuple(nb::cast(strides)));
      });
  nb::borrow<nb::class_<GraphHandle>>(nb::type<GraphHandle>())
      .def("__getstate__", state_of_graph)
      .def("__setstate__", restore_graph);
}

}  // namespace fuseline::python
