// The recorder, and the policy that makes sizes dynamic, for `fuseline._capture`.

#include "capture/recorder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "capture/standalone.h"
#include "exchange.h"
#include "executor/variation.h"
#include "fuseline/ir/parser.h"
#include "fuseline/support/ranges.h"
#include "ir/literal_parser.h"

namespace fuseline::python {
namespace {

using namespace nb::literals;
using Values = Recorder::Values;

/// A value of a recorder's graph. Python code must not use it once that recorder is gone.
struct Recorded {
  Value* value;
  int64_t dtype = -1;  ///< ATen's number, for a tensor that is not opaque.
};

Recorded handle_of(Value* value) {
  const std::optional<DType> dtype = value->type.details().dtype();
  return {value, dtype ? info(*dtype).aten_code : -1};
}

std::vector<Recorded> handles_of(const Values& values) { return mapped(values, handle_of); }

/// A recorded value, a list of arguments, or a constant.
Value* value_of(Recorder& recorder, nb::handle argument) {
  if (nb::isinstance<Recorded>(argument)) return nb::inst_ptr<Recorded>(argument)->value;
  if (!PyList_Check(argument.ptr())) return recorder.constant(Exchange().import(argument));
  Values items;
  for (const nb::handle item : argument) items.push_back(value_of(recorder, item));
  return recorder.list(items);
}

Values values_of(Recorder& recorder, nb::handle arguments) {
  Values values;
  for (const nb::handle argument : arguments) values.push_back(value_of(recorder, argument));
  return values;
}

/// The results of an operator, with the items of each list and None for a missing tensor.
nb::list results_of(Recorder& recorder, const Values& values) {
  nb::list results;
  for (Value* value : values) {
    if (value->type.is(Type::Kind::kList)) {
      results.append(results_of(recorder, recorder.unpack(value)));
    } else {
      results.append(value->type.is(Type::Kind::kNone) ? nb::none() : nb::cast(handle_of(value)));
    }
  }
  return results;
}

Recorder::Call call_of(Recorder& recorder, std::string kind, nb::handle arguments, size_t results,
                       const nb::dict& attributes) {
  Recorder::Call call{std::move(kind), values_of(recorder, arguments), results};
  for (const auto [name, value] : attributes)
    call.attributes.push_back({nb::cast<std::string>(name), Exchange().import(value)});
  return call;
}

GraphBuilder::Body body_of(Recorder& recorder, nb::handle function) {
  return [&recorder, function](const Values& given) {
    return values_of(recorder, function(handles_of(given)));
  };
}

IntExpr::Range range_of(std::optional<int64_t> low, std::optional<int64_t> high) {
  return {low.value_or(INT64_MIN), high.value_or(INT64_MAX)};
}

Recorded add_input(Recorder& self, const std::string& name, nb::handle example,
                   const std::vector<std::optional<std::string>>& sizes, std::optional<int64_t> low,
                   std::optional<int64_t> high) {
  const PartialShape declared = mapped(sizes, [](const auto& text) -> std::optional<IntExpr> {
    if (!text) return std::nullopt;
    Scanner scanner(*text, "a size");
    return parse_size(scanner);
  });
  Exchange exchange;
  const Datum datum = exchange.import_held(nb::make_tuple(example))[0];
  return handle_of(self.add_input(name, datum, declared, range_of(low, high)));
}

nb::object infer(Recorder& self, std::string kind, nb::handle arguments, size_t results,
                 const nb::dict& attributes) {
  const Recorder::Outcome outcome =
      self.infer(call_of(self, std::move(kind), arguments, results, attributes));
  if (outcome.obstacle != Recorder::Obstacle::kNone) return nb::cast(outcome.obstacle);
  return nb::make_tuple(results_of(self, outcome.results), handles_of(outcome.written));
}

nb::list add_evaluated(Recorder& self, std::string kind, nb::handle arguments, size_t count,
                       const nb::dict& attributes, nb::handle results, bool depends_on_data) {
  Exchange exchange;
  const std::vector<Datum> given =
      results.is_none() ? std::vector<Datum>() : exchange.import_held(results);
  return results_of(self,
                    self.add_evaluated(call_of(self, std::move(kind), arguments, count, attributes),
                                       results.is_none() ? nullptr : &given, depends_on_data));
}

/// Each size and int among `leaves` that is to be dynamic: its leaf, its dimension and its group.
nb::list observe(Variation& self, const nb::tuple& leaves) {
  Exchange exchange;
  const std::vector<Datum> arguments = exchange.import_held(leaves);
  self.observe(arguments);
  nb::list dynamic;
  int tensors = 0;
  int integers = 0;
  for (size_t leaf = 0; leaf < arguments.size(); ++leaf) {
    const auto add = [&](const Measure& measure) {
      if (self.varies(measure))
        dynamic.append(nb::make_tuple(leaf, measure.dim, self.group(measure)));
    };
    if (arguments[leaf].is<int64_t>()) add({Measure::Kind::kInteger, integers++});
    if (!arguments[leaf].is<Tensor>()) continue;
    const auto rank = static_cast<int>(arguments[leaf].as<Tensor>().sizes().size());
    for (int dim = 0; dim < rank; ++dim) add({Measure::Kind::kSize, tensors, rank, dim});
    ++tensors;
  }
  return dynamic;
}

void bind_questions(nb::class_<Recorder>& recorder) {
  recorder
      .def("example",
           [](const Recorder& self, const Recorded& number) {
             return Exchange().export_outputs({self.example(number.value)});
           })
      .def("rank", [](Recorder& self, const Recorded& tensor) { return self.rank(tensor.value); })
      .def("offset", [](Recorder& self, const Recorded& x) { return self.offset(x.value); })
      .def("sizes",
           [](Recorder& self, const Recorded& tensor, bool prefers_values) {
             nb::list sizes;
             for (const auto& size : self.sizes(tensor.value, prefers_values)) {
               const int64_t* constant = std::get_if<int64_t>(&size);
               sizes.append(constant ? nb::cast(*constant)
                                     : nb::cast(handle_of(std::get<Value*>(size))));
             }
             return sizes;
           })
      .def("number",
           [](Recorder& self, std::string_view function, nb::handle operands) {
             Value* result = self.number(function, values_of(self, operands));
             require<Unsupported>(result != nullptr, "{} is not known of dynamic sizes", function);
             return handle_of(result);
           })
      .def("pin", [](Recorder& self, const Recorded& number) { self.pin(number.value); })
      .def("varies", [](const Recorder& self, const Recorded& x) { return self.varies(x.value); })
      .def("root",
           [](const Recorder& self, const Recorded& x) { return handle_of(self.root(x.value)); })
      .def("views_weight",
           [](const Recorder& self, const Recorded& x) { return self.views_weight(x.value); })
      .def_prop_ro("late_assumptions", &Recorder::late_assumptions)
      .def_prop_ro("late_numbers", &Recorder::late_numbers)
      .def_prop_ro("fixed_sizes", &Recorder::fixed_sizes)
      .def_prop_ro("fingerprint", &Recorder::fingerprint)
      .def_prop_ro("has_pending", &Recorder::has_pending);
}

void bind_standalone(nb::module_& module) {
  module.def("with_weights", [](const GraphHandle& handle,
                                const std::vector<std::pair<std::string, nb::object>>& weights) {
    return GraphHandle::of(with_weights(*handle.graph, mapped(weights, [](const auto& pair) {
      return std::pair(pair.first, Exchange().import(pair.second));
    })));
  });
  module.def("with_variant", [](const GraphHandle& general, const GraphHandle& variant,
                                size_t input, int64_t dim, int64_t value) {
    return GraphHandle::of(with_variant(*general.graph, *variant.graph, {input, dim, value}));
  });
}

}  // namespace

void bind_recorder(nb::module_& module) {
  nb::class_<Variation>(module, "Variation").def(nb::init<>()).def("observe", observe);
  nb::class_<Recorded>(module, "Recorded")
      .def_ro("dtype", &Recorded::dtype)
      .def_prop_ro("id", [](const Recorded& self) { return self.value->id(); })
      .def_prop_ro("is_tensor",
                   [](const Recorded& self) { return self.value->type.is(Type::Kind::kTensor); });
  nb::enum_<Recorder::Obstacle>(module, "Obstacle")
      .value("NEEDS_DATA", Recorder::Obstacle::kNeedsData)
      .value("LACKING", Recorder::Obstacle::kLacking)
      .value("REJECTED", Recorder::Obstacle::kRejected);
  const nb::class_<Recorder::Mark> mark(module, "Mark");

  nb::class_<Recorder> recorder(module, "Recorder");
  recorder.def(nb::init<const Recorder*>(), "earlier"_a.none())
      .def("locate",
           [](Recorder& self, std::string source, std::string scope) {
             self.builder().source = {std::move(source), std::move(scope)};
           })
      .def(
          "declare_size",
          [](Recorder& self, const std::string& name, int64_t value, std::optional<int64_t> low,
             std::optional<int64_t> high) { self.declare_size(name, value, range_of(low, high)); },
          "name"_a, "value"_a, "low"_a.none(), "high"_a.none())
      .def("add_input", add_input, "name"_a, "example"_a, "sizes"_a = nb::tuple(),
           "low"_a = nb::none(), "high"_a = nb::none())
      .def("add_weight",
           [](Recorder& self, const std::string& name, const Weight& weight) {
             return handle_of(self.add_weight(name, weight.tensor));
           })
      .def("make_input",
           [](Recorder& self, const Recorded& x) { return handle_of(self.make_input(x.value)); })
      .def("infer", infer)
      .def("add_evaluated", add_evaluated, "kind"_a, "arguments"_a, "count"_a, "attributes"_a,
           "results"_a.none(), "depends_on_data"_a)
      .def("branch",
           [](Recorder& self, const Recorded& condition, nb::handle when_true,
              nb::handle when_false) {
             return handles_of(
                 self.branch(condition.value, body_of(self, when_true), body_of(self, when_false)));
           })
      .def("loop",
           [](Recorder& self, nb::handle first, nb::handle goes_on, nb::handle step) {
             return handles_of(
                 self.loop(values_of(self, first), body_of(self, goes_on), body_of(self, step)));
           })
      .def("mark", &Recorder::mark)
      .def("forget_fingerprint", &Recorder::forget_fingerprint)
      .def("rewind", &Recorder::rewind)
      .def("cut",
           [](Recorder& self, nb::handle wanted) {
             Recorder::Piece piece = self.cut(values_of(self, wanted));
             return nb::make_tuple(GraphHandle::of(std::move(piece.graph)),
                                   handles_of(piece.inputs));
           })
      .def("finish", [](Recorder& self, nb::handle outputs) {
        return GraphHandle::of(self.finish(values_of(self, outputs)));
      });
  bind_questions(recorder);
  module.def("hide_sequence_protocol", [](const nb::type_object& kind) {
    if (auto* methods = reinterpret_cast<PyTypeObject*>(kind.ptr())->tp_as_sequence)
      methods->sq_item = nullptr;
  });
  bind_standalone(module);
}

}  // namespace fuseline::python
