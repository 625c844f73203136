// Runs in PyTorch the operators that Fuseline lacks.

#include <nanobind/stl/string.h>

#include "bindings.h"
#include "exchange.h"
#include "fuseline/executor/program.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "gil.h"
#include "ops/operator.h"

namespace fuseline::python {
namespace {

/// Or only the name of the overload, if the node's effects go beyond any schema.
std::string schema_text(const Node& node) {
  if (node.find_attribute("schema")) return node.attribute("schema").as<std::string>();
  const Operator* op = find_operator(node);
  if (op) return op->schema.text;
  return node.find_attribute("overload")
             ? node.kind + "." + node.attribute("overload").as<std::string>()
             : "";
}

/// The same elements as a new object, whose memory `owner` keeps alive.
Tensor with_owner(const Tensor& tensor, std::shared_ptr<void> owner) {
  Tensor result(tensor.dtype(), tensor.sizes(), tensor.strides(), tensor.data(), std::move(owner));
  result.provenance.is_conjugate = tensor.provenance.is_conjugate;
  return result;
}

/// Calls a `fuseline._program.fallback.Fallback`.
class PythonFallback : public Fallback {
 public:
  explicit PythonFallback(nb::object object) : object_(std::move(object)) {}
  PythonFallback(const PythonFallback&) = delete;
  PythonFallback& operator=(const PythonFallback&) = delete;
  ~PythonFallback() override {
    const WithGil gil;
    object_.reset();
  }

  void expect(const Node& node) override {
    const WithGil gil;
    object_.attr("expect")(node.kind, schema_text(node), whereabouts(node.source));
  }

  std::vector<Datum> run(const Node& node, const std::vector<Datum>& arguments) override {
    const WithGil gil;
    std::vector<Tensor> given;
    collect_tensors(Tuple{arguments}, given);
    // The caller's own tensors may be NumPy arrays.
    const Datum lent = map_leaves(Tuple{arguments}, [](const Datum& leaf) -> Datum {
      if (!leaf.is<Tensor>()) return leaf;
      const auto& tensor = leaf.as<Tensor>();
      return with_owner(tensor, {tensor.data(), [held = keeper_of(tensor)](void*) {}});
    });
    const nb::object results = object_.attr("run")(
        node.kind, schema_text(node), whereabouts(node.source), Exchange().export_outputs({lent}));
    try {
      Exchange exchange;
      exchange.takes_foreign = exchange.takes_any_device = true;
      return *map_leaves(exchange.import(results), [&](const Datum& leaf) {
                return leaf.is<Tensor>() ? Datum(kept(leaf.as<Tensor>(), given)) : leaf;
              }).items();
    } catch (Error& error) {
      error.add_context("the result of " + node.kind + ": ", whereabouts(node.source));
      throw;
    }
  }

 private:
  /// An opaque result may view the caller's tensor, and outlive the call that has borrowed that.
  static std::shared_ptr<void> keeper_of(const Tensor& tensor) {
    const bool is_borrowed = tensor.owner() && tensor.owner().use_count() == 0;
    return is_borrowed ? foreign_owner(static_cast<PyObject*>(tensor.owner().get()))
                       : tensor.owner();
  }

  /// A view of an argument stays one, and all else keeps PyTorch's memory alive.
  static Tensor kept(const Tensor& result, const std::vector<Tensor>& arguments) {
    for (const Tensor& argument : arguments) {
      const auto distance =
          reinterpret_cast<uintptr_t>(result.data()) - reinterpret_cast<uintptr_t>(argument.data());
      if (distance < static_cast<uintptr_t>(argument.span() * size_of(argument.dtype())))
        return with_owner(result, argument.owner());
    }
    // It may be a view of a foreign tensor, which a write must reach.
    const nb::handle object = static_cast<PyObject*>(result.owner().get());
    return with_owner(result, {result.data(), [held = foreign_owner(object)](void*) {}});
  }

  nb::object object_;
};

}  // namespace

std::shared_ptr<Fallback> as_fallback(nb::object object) {
  return object.is_none() ? nullptr : std::make_shared<PythonFallback>(std::move(object));
}

}  // namespace fuseline::python
