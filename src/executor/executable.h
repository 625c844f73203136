#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "codegen/loaded_code.h"
#include "executor/context.h"
#include "executor/lowering.h"
#include "executor/regions.h"

namespace fuseline {

/// What a function has for one signature: a plan as machine code, with what a call needs around
/// it, or else regions.
class Executable {
 public:
  Executable(const Graph& source, const std::vector<Datum>& arguments, ProgramContext& program,
             const Variation& variation, Splitting splitting, bool bounds_sizes);

  /// Thrown if `bounds_sizes` has kept the graph from compiling. Without it, the graph is split at
  /// each size that depends on the data.
  struct NeedsSplit {};

  const Signature& signature() const { return lowering_.signature; }
  const Graph& graph() const { return lowering_.optimized; }
  bool is_split() const { return regions_ != nullptr; }
  int64_t arena_bytes(const Binding& binding) const {
    return signature().evaluate(plan_.arena_bytes, binding);
  }

  /// Adds its kernels and the bytes of its weights.
  void add_stats(Stats& stats) const;

  /// Runs a call that the signature has matched. It allocates the outputs, and borrows an arena.
  std::vector<Datum> run(Binding& binding, const std::vector<Datum>& arguments,
                         CallContext& call) const;

  /// Times each step of a call that the signature has matched, for about `seconds`. What the call
  /// writes, it writes to copies.
  Profile profile(Binding binding, const std::vector<Datum>& arguments, double seconds) const;

 private:
  struct Output {
    DType dtype;
    IntExpr elements;
    IntExpr room;  ///< It is more if the elements depend on the data.
  };

  void compile(const std::vector<Datum>& arguments, Splitting splitting);
  void require_modest_bounds() const;

  /// Lowers the graph, and returns the node that keeps it from being one plan, if there is one.
  const Node* lower(Splitting splitting);

  void find_changes(const Arg& before, const Arg& after, int& place);

  /// The value of a size in a call. For one that depends on the data, the call must have ended.
  int64_t evaluate(const IntExpr& size, const Binding& binding) const;

  /// What a result that lies at `data` in the memory number `place` is, beyond its elements.
  Provenance provenance_of(const Sym& result, const void* data, int place, const Binding& binding,
                           uint64_t& call) const;
  [[noreturn]] void report_failure(int status, const runtime::Context& context) const;

  ProgramContext& program_;
  Lowering lowering_;
  backend::Plan plan_;
  std::unique_ptr<codegen::LoadedCode> code_;
  std::unique_ptr<Regions> regions_;
  std::vector<void*> constants_;
  std::vector<Output> outputs_;

  /// The tensors among the arguments that a call changes, by their places, as it leaves them.
  std::vector<std::pair<int, Sym>> changes_;

  /// The place of each tensor among the arguments, by its `Sym::object`.
  std::map<uint64_t, int> places_;

  /// Whether the last call shared more than two of its steps among threads.
  mutable std::atomic<bool> has_many_jobs_ = false;
};

}  // namespace fuseline
