// The minifier on graphs that only Python can run. Their tensors stay in Python, on any device and
// of any dtype, and the core gets stand-ins that have only their sizes.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "exchange.h"
#include "fuseline/support/ranges.h"
#include "minify.h"
#include "support/hash.h"

namespace fuseline::python {
namespace {

using namespace nb::literals;
using namespace minify;

/// The memory of a stand-in. All its elements are `token`, which tells its contents from others'.
struct Held {
  uint64_t token;
  nb::object object;
};

const Held& held_by(const Tensor& tensor) { return *static_cast<Held*>(tensor.owner().get()); }

Tensor stand_in(nb::handle object, uint64_t token) {
  const bool is_tensor = nb::isinstance(object, imported_module("torch").attr("Tensor"));
  Dims sizes;
  if (is_tensor && !nb::cast<bool>(object.attr("is_nested")))
    sizes = nb::cast<Dims>(object.attr("shape"));
  const bool is_index = is_tensor && !nb::cast<bool>(object.attr("is_floating_point")());
  const auto held = std::make_shared<Held>(Held{token, nb::borrow(object)});
  return {is_index ? DType::kInt64 : DType::kFloat64, sizes, Dims(sizes.size()), &held->token,
          held};
}

/// The object for a leaf, or for a list or a tuple of numbers.
nb::object object_of(const Datum& datum) {
  return datum.is<Tensor>() ? held_by(datum.as<Tensor>()).object
                            : Exchange().export_outputs({datum});
}

/// Calls the methods of a `fuseline.fx._evaluate.Host`.
class ForeignHost : public Host {
 public:
  explicit ForeignHost(nb::handle host) : host_(host) {}

  /// Numbers, and lists and tuples of them, cross as they are.
  Datum datum_of(nb::handle object) {
    if (nb::cast<bool>(host_.attr("is_number")(object))) return Exchange().import(object);
    return stand_in(object, ++serial_);
  }

  Trace trace(const Case& example) override {
    const nb::object run = host_.attr("trace")(example.clone());
    Trace trace;
    trace.contents.resize(example.graph.value_count());
    std::map<std::string, const Value*> values;
    for (const Value* input : example.graph.inputs()) values[input->name] = input;
    for (const Node* node : example.graph.nodes()) values[node->output()->name] = node->output();
    const auto named = [&](nb::handle name) { return values.at(nb::cast<std::string>(name)); };

    for (size_t index = 0; index < example.inputs.size(); ++index)
      trace.contents[example.graph.inputs()[index]->id()] = example.inputs[index];
    for (const auto [name, object] : nb::dict(run.attr("contents")))
      trace.contents[named(name)->id()] = datum_of(object);
    for (const auto [names, object] : nb::dict(run.attr("rewritten")))
      trace.rewritten[{named(names[0])->node(), named(names[1])}] = datum_of(object);
    if (const nb::object failed = run.attr("failed"); !failed.is_none()) {
      trace.failed = named(failed)->node();
      trace.error = nb::cast<std::string>(run.attr("error"));
    }
    return trace;
  }

  Tensor crop(const Tensor& tensor, const Dims& starts, const Dims& sizes, bool) override {
    if (sizes == tensor.sizes()) return tensor;
    uint64_t token = held_by(tensor).token;
    for (size_t dim = 0; dim < sizes.size(); ++dim)
      token = hash_combine(hash_combine(token, starts[dim]), sizes[dim]);
    return stand_in(host_.attr("crop")(held_by(tensor).object, starts, sizes), token);
  }

  std::optional<Tensor> simplify(const Tensor& tensor, Plain plain, int64_t begin,
                                 int64_t end) override {
    constexpr const char* kNames[] = {"zeros", "ones", "whole", "row_major"};
    const int number = static_cast<int>(plain);
    const auto& [token, object] = held_by(tensor);
    const nb::object simpler = host_.attr("simplify")(object, kNames[number], begin, end);
    if (simpler.is_none()) return std::nullopt;
    return stand_in(simpler, hash_combine(hash_combine(hash_combine(~token, number), begin), end));
  }

 private:
  nb::handle host_;
  uint64_t serial_ = 0;
};

}  // namespace

void bind_foreign_minify(nb::module_& module) {
  module.def("foreign_inputs",
             [](const Case& example) { return mapped(example.inputs, object_of); });
  module.def(
      "reduce_foreign",
      [](const GraphHandle& graph, const nb::list& inputs, nb::handle test, nb::handle host,
         int jobs, bool shrinks, bool checks_premise, nb::handle improved) {
        ForeignHost foreign(host);
        Case original{graph.graph->clone()};
        for (const nb::handle input : inputs) original.inputs.push_back(foreign.datum_of(input));
        return reduce_for_python(original, test, {jobs, shrinks, checks_premise, &foreign},
                                 improved);
      },
      "graph"_a, "inputs"_a, "test"_a, "host"_a, "jobs"_a, "shrinks"_a, "checks_premise"_a,
      "improved"_a.none());
}

}  // namespace fuseline::python
