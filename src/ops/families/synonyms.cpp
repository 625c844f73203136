// Operators that are another under a different schema. Those whose schemas differ only in the name
// are declared with it.

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

/// An operator's name, as a template's argument.
template <size_t size>
struct Name {
  constexpr Name(const char (&given)[size]) { std::copy_n(given, size, text); }
  char text[size];
};

template <Name name>
Arg same_as(const Invocation& call) {
  return call_aten(call.tracer, name.text, call.arguments);
}

void add_special_names(Table& table) {
  table.add("aten::special_round(Tensor self, *, int decimals=0) -> Tensor", same_as<"round">,
            kElementwise);
  table.add("aten::special_logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
            same_as<"logsumexp">);
  table.add("aten::special_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
            same_as<"softmax">);
  table.add("aten::special_log_softmax(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
            same_as<"log_softmax">);
}

/// Declares the operators that skip a check, or autograd's bookkeeping, in eager.
void add_unsafe_names(Table& table) {
  table.add("aten::unsafe_chunk(Tensor self, int chunks, int dim=0) -> Tensor[]", same_as<"chunk">,
            kMayAlias);
  table.add(
      "aten::unsafe_split.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[] "
      "aten::unsafe_split_with_sizes(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor[]",
      same_as<"split">, kMayAlias);
  table.add("aten::_unsafe_index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
            same_as<"index">);
  table.add(
      "aten::_unsafe_index_put(Tensor self, Tensor?[] indices, Tensor values, bool "
      "accumulate=False) -> Tensor",
      same_as<"index_put">);
  table.add(
      "aten::_index_put_impl_(Tensor(a!) self, Tensor?[] indices, Tensor values, "
      "bool accumulate=False, bool unsafe=False) -> Tensor(a!)",
      [](const Invocation& call) {
        return call_aten(call.tracer, "index_put_",
                         {call.arguments.begin(), call.arguments.end() - 1});
      });
}

}  // namespace

void add_synonyms(Table& table) {
  add_special_names(table);
  add_unsafe_names(table);
  table.add("aten::atan2.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)",
            [](const Sym& y, const Sym& x, const Sym& out) {
              const Sym angle = aten("atan2", y, x);
              require(is_floating(out.dtype()), "the output must be of a floating-point dtype");
              require<Unsupported>(decide_equal(angle.sizes(), out.sizes()),
                                   "resizing an output is not supported");
              for (const Sym& operand : {y, x}) require_no_partial_overlap(out, operand);
              return write(out, angle);
            });
  table.add("aten::row_stack(Tensor[] tensors) -> Tensor", same_as<"vstack">);
  table.add("aten::ger(Tensor self, Tensor vec2) -> Tensor", same_as<"outer">);
  table.add("aten::linalg_matmul(Tensor self, Tensor other) -> Tensor", same_as<"matmul">);
  table.add(
      "aten::linalg_diagonal(Tensor(a) A, *, int offset=0, int dim1=-2, int dim2=-1) -> Tensor(a)",
      same_as<"diagonal">);
}

}  // namespace fuseline::ops
