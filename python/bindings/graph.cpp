#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "exchange.h"
#include "fuseline/formats/graph_file.h"
#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "handles.h"
#include "ir/literal_parser.h"
#include "ops/operator.h"

namespace fuseline::python {
namespace {

using namespace nb::literals;

template <class Part>
nb::class_<Handle<Part>> bind_handle(nb::module_& module, const char* name, const char* doc) {
  return nb::class_<Handle<Part>>(module, name, doc)
      .def(
          "__eq__", [](const Handle<Part>& a, const Handle<Part>& b) { return a.part == b.part; },
          nb::is_operator())
      .def("__hash__", [](const Handle<Part>& self) { return std::hash<Part*>()(self.part); });
}

NodeHandle place(const GraphHandle& self, Node* node, const std::optional<NodeHandle>& before) {
  return {self.graph,
          node->insert_before(before ? before->in(self.graph) : self.graph->body().tail())};
}

NodeHandle insert(const GraphHandle& self, std::string_view kind,
                  const std::vector<ValueHandle>& inputs,
                  const std::vector<std::string_view>& types,
                  const std::optional<NodeHandle>& before) {
  const auto values =
      mapped(inputs, [&](const ValueHandle& input) { return input.in(self.graph); });
  const NodeHandle node =
      place(self, self.graph->create(kind, {}, mapped(types, type_from_text)), before);
  for (Value* value : values) node->add_input(value);
  return node;
}

/// For each operator that makes tensors; `code` is ATen's number.
void set_default_dtype(const GraphHandle& self, int64_t code) {
  for (Node* node : self.graph->body().all_nodes()) {
    std::erase_if(node->attributes,
                  [](const Attribute& attribute) { return attribute.name == "default_dtype"; });
    if (code != info(DType::kFloat32).aten_code && node->kind.starts_with("aten::") &&
        any_of(node->outputs(), [](const Value* output) { return output->type.holds_tensor(); }))
      node->attributes.push_back({"default_dtype", Datum(code)});
  }
}

/// A copy that has constants in place of the inputs that `values` names.
GraphHandle with_constant_inputs(const GraphHandle& self, const nb::dict& values) {
  Graph result;
  Graph::Copies copies;
  for (const Value* input : self.graph->inputs()) {
    const char* name = input->name.c_str();
    copies[input] =
        values.contains(name)
            ? result.body().append(result.create_constant(owned(values[name])))->output()
            : result.add_input(input->type, input->name);
  }
  for (const Node* node : self.graph->nodes()) result.append_copy(*node, result.body(), copies, {});
  for (const Value* output : self.graph->outputs()) result.add_output(copies.at(output));
  return GraphHandle::of(std::move(result));
}

void bind_parts(nb::module_& module) {
  nb::class_<Type>(module, "Type", "The type of a value.")
      .def_prop_ro("holds_tensor", &Type::holds_tensor)
      .def("__eq__", &Type::operator==, nb::is_operator())
      .def("__str__", &Type::str)
      .def("__repr__", &Type::str);

  bind_handle<Value>(module, "Value", "An input of a block, or an output of a node.")
      .def_prop_rw(
          "name", [](const ValueHandle& self) { return self->name; },
          [](const ValueHandle& self, std::string name) { self->name = std::move(name); })
      .def_prop_rw(
          "type", [](const ValueHandle& self) { return self->type; },
          [](const ValueHandle& self, nb::handle type) {
            self->type = type_from_text(nb::str(type).c_str());
          })
      .def_prop_ro("node",
                   [](const ValueHandle& self) { return NodeHandle{self.graph, self->node()}; })
      .def("_constant",
           [](const ValueHandle& self) {
             require(self->constant() != nullptr, "%{} is not a constant with a value", self->name);
             const Datum& value = *self->constant();
             return Exchange().export_outputs(
                 {value.is<Tensor>() ? value.as<Tensor>().clone() : value});
           })
      .def_prop_ro("users",
                   [](const ValueHandle& self) {
                     return handles(self.graph,
                                    mapped(self->uses(), [](const Use& use) { return use.user; }));
                   })
      .def(
          "replace_all_uses_with",
          [](const ValueHandle& self, const ValueHandle& other) {
            self->replace_all_uses_with(other.in(self.graph));
          },
          "other"_a)
      .def("__repr__",
           [](const ValueHandle& self) { return "%" + self->name + " : " + self->type.str(); });

  bind_handle<Node>(module, "Node", "One use of an operator.")
      .def_prop_rw(
          "kind", [](const NodeHandle& self) { return self->kind; },
          [](const NodeHandle& self, std::string kind) { self->kind = std::move(kind); })
      .def_prop_rw(
          "source", [](const NodeHandle& self) { return self->source.mark; },
          [](const NodeHandle& self, std::string mark) { self->source.mark = std::move(mark); })
      .def_prop_rw(
          "scope", [](const NodeHandle& self) { return self->source.scope; },
          [](const NodeHandle& self, std::string scope) { self->source.scope = std::move(scope); })
      .def_prop_ro("inputs",
                   [](const NodeHandle& self) { return handles(self.graph, self->inputs()); })
      .def_prop_ro("outputs",
                   [](const NodeHandle& self) { return handles(self.graph, self->outputs()); })
      .def_prop_ro("blocks",
                   [](const NodeHandle& self) { return handles(self.graph, self->blocks()); })
      .def(
          "set_input",
          [](const NodeHandle& self, size_t index, const ValueHandle& value) {
            self->set_input(index, value.in(self.graph));
          },
          "index"_a, "value"_a)
      .def("erase", [](const NodeHandle& self) { self->erase(); })
      .def("_schema",
           [](const NodeHandle& self) {
             const Operator* op = find_operator(*self.part);
             return op ? std::optional(op->schema.text) : std::nullopt;
           })
      .def("__repr__", [](const NodeHandle& self) { return "<Node " + self->kind + ">"; });

  bind_handle<Block>(module, "Block", "A branch, or the body of a loop.")
      .def_prop_ro("inputs",
                   [](const BlockHandle& self) { return handles(self.graph, self->inputs()); })
      .def_prop_ro("outputs",
                   [](const BlockHandle& self) { return handles(self.graph, self->outputs()); })
      .def_prop_ro("nodes",
                   [](const BlockHandle& self) { return handles(self.graph, self->nodes()); });
}

}  // namespace

Type type_from_text(std::string_view text) {
  Scanner scanner(text, "a type");
  Type type = parse_type(scanner);
  if (!scanner.at_end()) scanner.fail_expecting("the end of the type");
  return type;
}

Datum owned(nb::handle object) {
  Exchange exchange;
  const Datum value = exchange.import(object);
  require(!value.items() || !Type::of(value).holds_tensor() || value.items()->empty(),
          "a constant list cannot hold tensors; use prim::ListConstruct");
  return Exchange::is_tensor(object) ? value.as<Tensor>().clone() : value;
}

void bind_graph(nb::module_& module) {
  bind_parts(module);
  nb::class_<GraphHandle>(module, "Graph", "A program as a graph of operators.")
      .def("__init__", [](GraphHandle* self) { new (self) GraphHandle{GraphHandle::of({})}; })
      .def("__str__",
           [](const GraphHandle& self) {
             const std::string text = self.graph->str();
             return nb::steal<nb::str>(
                 PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
           })
      .def("__repr__", [](nb::handle self) { return nb::str(self); })
      .def("_set_default_dtype", set_default_dtype)
      .def("_with_constant_inputs", with_constant_inputs)
      .def(
          "lint", [](const GraphHandle& self) { self.graph->lint(); },
          "Raises InvalidProgram unless the graph is well formed.")
      .def(
          "save",
          [](const GraphHandle& self, const std::filesystem::path& path) {
            save(*self.graph, path);
          },
          "path"_a, "Writes NAME.ir, and any weights to NAME.safetensors.")
      .def_prop_ro(
          "inputs",
          [](const GraphHandle& self) { return handles(self.graph, self.graph->inputs()); })
      .def_prop_ro(
          "outputs",
          [](const GraphHandle& self) { return handles(self.graph, self.graph->outputs()); })
      .def_prop_ro("nodes",
                   [](const GraphHandle& self) { return handles(self.graph, self.graph->nodes()); })
      .def(
          "add_input",
          [](const GraphHandle& self, std::string name, std::string_view type) {
            return ValueHandle{self.graph,
                               self.graph->add_input(type_from_text(type), std::move(name))};
          },
          "name"_a, "type"_a = "Tensor")
      .def(
          "add_output",
          [](const GraphHandle& self, const ValueHandle& value) {
            self.graph->add_output(value.in(self.graph));
          },
          "value"_a)
      .def("insert", insert, "kind"_a, "inputs"_a, "types"_a = nb::make_tuple("Tensor"),
           nb::kw_only(), "before"_a = nb::none(),
           "Adds a node with outputs of these types, at the end or before another.")
      .def(
          "constant",
          [](const GraphHandle& self, nb::handle value, const std::optional<NodeHandle>& before) {
            return ValueHandle{
                self.graph,
                place(self, self.graph->create_constant(owned(value)), before)->output()};
          },
          "value"_a.none(), nb::kw_only(), "before"_a = nb::none(),
          "Adds a constant, at the end or before a node.");
}

}  // namespace fuseline::python
