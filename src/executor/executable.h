#pragma once

#include <memory>
#include <vector>

#include "codegen/codegen.h"
#include "executor/lowering.h"
#include "executor/program.h"
#include "tensor/buffer_pool.h"

namespace fuseline {

/// A plan as machine code, with what a call needs around it.
class Executable {
 public:
  Executable(const Graph& source, const std::vector<Datum>& arguments,
             const codegen::Machine& machine, const Variation& variation);

  const Signature& signature() const { return lowering_.signature; }
  const Graph& graph() const { return lowering_.optimized; }
  int64_t kernels() const { return std::ssize(lowering_.plan.steps); }
  int64_t weight_bytes() const;
  int64_t arena_bytes(const Binding& binding) const {
    return signature().evaluate(lowering_.plan.arena_bytes, binding);
  }

  /// Runs a call that the signature has matched. It allocates the outputs, and borrows an arena.
  std::vector<Datum> run(Binding& binding, int threads, BufferPool& arenas,
                         const ChangeListener& listener) const;

  /// Times each step of a call that the signature has matched, for about `seconds`. What the call
  /// writes, it writes to copies.
  Profile profile(Binding binding, const codegen::Machine& machine, double seconds) const;

 private:
  struct Output {
    DType dtype;
    IntExpr elements;
  };

  void find_changes(const Arg& before, const Arg& after, int& place);
  [[noreturn]] void report_failure(int step, const runtime::Context& context) const;

  Lowering lowering_;
  codegen::LoadedCode code_;
  std::vector<void*> constants_;
  std::vector<Output> outputs_;

  /// The tensors among the arguments that a call changes, by their places, as it leaves them.
  std::vector<std::pair<int, Sym>> changes_;
};

}  // namespace fuseline
