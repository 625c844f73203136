// The graph builder, for the importers of TorchScript and FX.

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "exchange.h"
#include "formats/graph_builder.h"
#include "handles.h"

namespace fuseline::python {
namespace {

using namespace nb::literals;
using Values = GraphBuilder::Values;
using TypeTexts = std::vector<std::string_view>;

class BuilderHandle {
 public:
  GraphHandle graph() const { return {graph_}; }
  void locate(std::string mark, std::string scope) const {
    builder_->source = {std::move(mark), std::move(scope)};
  }

  ValueHandle constant(nb::handle value) const {
    return {graph_, builder_->constant(owned(value))};
  }
  ValueHandle weight(const Weight& weight, const std::string& name) const {
    return {graph_, builder_->weight(weight.tensor, name)};
  }

  NodeHandle insert(std::string_view kind, nb::handle inputs, const TypeTexts& types,
                    const nb::dict& attributes) const {
    Node* node = builder_->insert(kind, values_of(inputs), mapped(types, type_from_text));
    for (const auto [name, value] : attributes)
      node->attributes.push_back({nb::cast<std::string>(name), owned(value)});
    return {graph_, node};
  }

  ValueHandle insert_outside(std::string_view kind, nb::handle inputs,
                             std::string_view type) const {
    return {graph_, builder_->insert_outside(kind, values_of(inputs), type_from_text(type))};
  }

  void add_block(const NodeHandle& node, const TypeTexts& types, nb::handle body) const {
    builder_->add_block(node.in(graph_), mapped(types, type_from_text), [&](const Values& inputs) {
      return values_of(body(handles(graph_, inputs)));
    });
  }

 private:
  /// What is not a value of the graph becomes a constant.
  Values values_of(nb::handle items) const {
    Values values;
    for (const nb::handle item : items) {
      const bool is_value = nb::isinstance<ValueHandle>(item);
      values.push_back(is_value ? nb::cast<ValueHandle>(item).in(graph_) : constant(item).part);
    }
    return values;
  }

  std::shared_ptr<GraphBuilder> builder_ = std::make_shared<GraphBuilder>();
  std::shared_ptr<Graph> graph_{builder_, &builder_->graph};
};

}  // namespace

void bind_builder(nb::module_& module) {
  nb::class_<BuilderHandle>(module, "GraphBuilder")
      .def(nb::init<>())
      .def_prop_ro("graph", &BuilderHandle::graph)
      .def("locate", &BuilderHandle::locate)
      .def("constant", &BuilderHandle::constant, "value"_a.none())
      .def("weight", &BuilderHandle::weight)
      .def("insert", &BuilderHandle::insert, "kind"_a, "inputs"_a, "types"_a,
           "attributes"_a = nb::dict())
      .def("insert_outside", &BuilderHandle::insert_outside)
      .def("add_block", &BuilderHandle::add_block);
}

}  // namespace fuseline::python
