// A program's own copies of PyTorch's tensors.

#include <nanobind/stl/optional.h>

#include "bindings.h"
#include "exchange.h"
#include "runtime/runtime.h"
#include "tensor/evictable_memory.h"

namespace fuseline::python {
namespace {

using namespace nb::literals;

/// Most of a large copy's time goes to page faults, which threads can take side by side.
void copy_bytes(char* to, const char* from, int64_t bytes, int threads) {
  static constexpr int64_t kPiece = 2 << 20;
  void* const arguments[] = {to, const_cast<char*>(from), &bytes};
  runtime::parallel_for(
      [](void* const* given, int64_t begin, int64_t end, void*) {
        const int64_t start = begin * kPiece;
        const int64_t length = std::min(end * kPiece, *static_cast<int64_t*>(given[2])) - start;
        std::copy_n(static_cast<char*>(given[1]) + start, length,
                    static_cast<char*>(given[0]) + start);
      },
      arguments, (bytes + kPiece - 1) / kPiece, 1, threads);
}

/// A large one that `is_deferred` reads `source` until it is settled.
Tensor snapshot(const Tensor& source, int threads, bool is_deferred) {
  Tensor copy = Tensor::empty_weight(source.dtype(), source.sizes(), source.strides());
  copy.provenance.is_excerpt = source.provenance.storage_offset != 0;
  const auto* from = static_cast<const char*>(source.data());
  if (source.provenance.is_conjugate) {
    copy.assign(source);  // Files and libraries hold a weight's plain values.
  } else if (is_deferred && copy.evictable()) {
    copy.evictable()->borrow(from, [threads](char* to, const char* part, int64_t bytes) {
      copy_bytes(to, part, bytes, threads);
    });
  } else {
    copy_bytes(static_cast<char*>(copy.address()), from, source.span() * size_of(source.dtype()),
               threads);
  }
  return copy;
}

/// A tensor of PyTorch's on the memory at `data`, which is the weight's.
nb::object export_weight(const Weight& weight, void* data) {
  const Tensor& tensor = weight.tensor;
  return Exchange().export_outputs(
      {Tensor(tensor.dtype(), tensor.sizes(), tensor.strides(), data, tensor.owner())});
}

}  // namespace

void bind_weights(nb::module_& module) {
  nb::class_<Weight>(module, "Weight")
      .def(
          "__init__",
          [](Weight* self, nb::handle tensor, std::optional<int> threads, bool is_deferred) {
            static const int processors = runtime::default_thread_count();
            Exchange exchange;
            exchange.reads_storage = true;
            new (self) Weight{snapshot(exchange.import(tensor).as<Tensor>(),
                                       threads.value_or(processors), is_deferred)};
          },
          "tensor"_a, "threads"_a.none() = 1, "is_deferred"_a = false)
      .def_static(
          "without_copy",
          [](nb::handle tensor, nb::handle owner) {
            Exchange exchange;
            exchange.reads_storage = true;
            const Tensor source = exchange.import(tensor).as<Tensor>();
            Tensor alias(source.dtype(), source.sizes(), source.strides(), source.data(),
                         foreign_owner(owner));
            alias.provenance.is_excerpt = source.provenance.storage_offset != 0;
            alias.provenance.is_conjugate = source.provenance.is_conjugate;
            return Weight{std::move(alias)};
          },
          "A weight on the memory of `tensor`, which `owner` keeps alive and unchanged.")
      .def("settle", [](const Weight& self) {
        if (self.tensor.evictable()) self.tensor.evictable()->settle();
      });

  module.def(
      "share", [](const Weight& weight) { return export_weight(weight, weight.tensor.data()); },
      "A tensor on the weight's memory, which is then never evicted.");
  module.def(
      "lend", [](const Weight& weight) { return export_weight(weight, weight.tensor.address()); },
      "A tensor on the weight's memory, whose elements are there only while a Lease lives.");
  nb::class_<TensorLease>(module, "Lease")
      .def("__init__",
           [](TensorLease* self, const Weight& weight) { new (self) TensorLease(weight.tensor); });
}

}  // namespace fuseline::python
