#pragma once

// The vocabulary that schedules are written in: loops over a nest's axes, and its expressions'
// values within them.

#include <functional>
#include <map>
#include <vector>

#include "fusion/nest.h"
#include "loops/kernel_builder.h"
#include "target/target.h"

namespace fuseline::backend {

/// The values `[start, start + length)` of an axis. They lie between two of its cuts.
struct Span {
  IntExpr axis;
  IntExpr cut;  ///< The cut at or before `start`.
  IntExpr start;
  IntExpr length;
};

/// A place within a kernel's loops. An inner loop works on a copy, so what it computes stays in it.
struct Scope {
  /// An expression's value has been put in scratch memory, at an address in terms of the axes.
  struct Kept {
    int memory;
    IntExpr address;
  };

  std::vector<std::pair<IntExpr, IntExpr>> bindings;
  std::vector<std::pair<IntExpr, IntExpr>> cuts;
  Lanes lanes;
  std::map<int, Register> values;
  std::map<int, Kept> kept;

  /// A copy in which `span`'s axis is `offset` after its start.
  Scope at(const Span& span, const IntExpr& offset) const;

  /// `index` in terms of the kernel's loop variables.
  IntExpr resolve(const IntExpr& index) const { return recombined(substitute(index, bindings)); }
};

class Emitter {
 public:
  using Body = std::function<void(Scope&)>;

  /// An axis whose items are `block` values long; with a block of 1 it is simply bound.
  struct Tiling {
    IntExpr axis;
    int64_t block = 1;
  };

  /// A kernel that is complete.
  struct Finished {
    KernelBuilder builder;
    std::string name;
    int64_t cycles;
  };

  struct Settings {
    const Target& target;
    bool exact;
    int64_t weight_bytes;
  };

  /// The buffers that a schedule needs are added to `program`.
  Emitter(const Nest& nest, Sequence& program, KernelBuilder& builder, const Settings& settings);

  /// Makes an item of each combination of blocks. `body` gets the spans of `tilings`, in order.
  void parallel(const std::vector<Tiling>& tilings,
                const std::function<void(Scope&, const std::vector<Span>&)>& body);

  /// Before the items, copies to scratch memory the strided operands that vary along `axis` alone,
  /// so that each of a task's `rows` reads them as whole vectors.
  void stage_shared_operands(const IntExpr& axis, const IntExpr& rows);

  /// The whole of `axis`, split at its cuts; or what the tile has of it.
  std::vector<Span> spans(const Scope& scope, const IntExpr& axis) const;

  /// The length of what is cut into blocks along `axis`: all of it, or what the tile has.
  const IntExpr& cut_length(const IntExpr& axis) const {
    return tile_rows && tile_rows->axis == axis ? tile_rows->length : axis.extent();
  }

  void serial(const Scope& scope, const Span& span, const Body& body);

  /// Steps through `span` in vectors of `wide` lanes, and through what is left in narrower or
  /// partly idle ones, of at least `narrow` lanes.
  void vectorized(const Scope& scope, const Span& span, int narrow, int wide, const Body& body);

  /// Loops over all of `axes`. The last is vectorised, unless `wide` is 1.
  void loops(const Scope& scope, const Shape& axes, int narrow, int wide, const Body& body);

  /// Emits what is missing of an expression. Reductions must be in `scope` already.
  Register value(Scope& scope, int expr);

  /// Emits the parts of `roots` that stay the same along `axes`, before loops over those.
  void hoist(Scope& scope, const std::vector<int>& roots, const Shape& axes);

  void store_results(Scope& scope, const std::vector<Store>& stores);
  void store_results(Scope& scope) { store_results(scope, nest.stores); }
  std::vector<int> stored_values() const;

  /// Tells `scope` that the expressions of `kind` lie in `sums`, as a matrix of `rows` by
  /// `columns`.
  void keep(Scope& scope, Expr::Kind kind, const Strip& sums, const Span& rows,
            const Span& columns) const;

  /// Computes and stores the epilogue of a block of the GEMM, which lies in `sums`.
  void emit_epilogue(Scope scope, const Strip& sums, const Span& rows, const Span& columns,
                     int lanes);

  /// Fetches what `emit_epilogue` will read and write for these rows, unless all of it is small.
  void prefetch_epilogue(const Scope& scope, const Span& rows, const Span& columns);

  /// Memory for a new constant of the plan, and for one of `count` zeros.
  int constant(const Tensor& tensor) { return memory_of(program.add_buffer(Buffer::of(tensor))); }
  int zeros(DType dtype, int64_t count);

  /// Each of these adds a buffer, which several kernels may use. Panels are packed after all
  /// schedules have asked for theirs.
  int add_temporary(DType dtype, const IntExpr& elements);
  int add_panels(const Packing& packing);

  DType dtype_of(int buffer) const { return program.buffers[buffer].dtype; }
  int memory_of(int buffer) { return builder.parameter(buffer, dtype_of(buffer)); }

  /// Whether an expression's value changes along one of `axes`.
  bool varies(int expr, const Shape& axes) const;

  /// The lanes of one register of the widest dtype in use, and of a step that keeps the processor
  /// busy without running out of registers.
  int narrow_lanes() const { return narrow_lanes_; }
  int wide_lanes() const;

  /// Roughly, the cycles that one register's worth of elements takes.
  int64_t cost() const { return cost_; }

  /// Ends the kernel, whose items take about `cycles` in all. `builder` then starts another, which
  /// runs after it.
  void finish_kernel(std::string name, int64_t cycles);

  const Nest& nest;
  Sequence& program;
  const Target& target;
  const bool exact;            ///< No rewrite may change the rounding.
  const int64_t weight_bytes;  ///< The size of the weights of all the program's GEMMs.
  const std::vector<Shape> varying_axes;
  KernelBuilder& builder;
  std::vector<Finished> kernels;

  /// In a group, the rows that the present tile needs. Only those are computed, by plain loops in
  /// place of items, and the kernel goes on when the schedule finishes it.
  std::optional<Span> tile_rows;

  bool is_in_loop = false;  ///< Whether the plan runs the nest in each iteration of a loop.

 private:
  bool shares_by_columns(const std::vector<Tiling>& tilings) const;
  Register compute(Scope& scope, const Expr& expr);
  Register checked_position(Scope& scope, const Expr& expr);

  std::map<int, Scope::Kept> staged_;
  int narrow_lanes_;
  int64_t staged_bytes_ = 0;
  int64_t cost_ = 0;
};

/// The least power of two that is at least `count`, but no more than `most`.
int lanes_for(const IntExpr& count, int most);

/// The length of the block that begins at `start`, where `all` is cut into blocks of `size`.
inline IntExpr block_length(const IntExpr& all, int64_t size, const IntExpr& start) {
  return floor_mod(all, size) == 0 ? size : min(size, all - start);
}

inline Layout panel_layout(const Packing& packing) {
  const Dims sizes = packing.sizes();
  return Layout::row_major({sizes.begin(), sizes.end()});
}

/// Chooses one of the schedules below, which have a file each.
void schedule_nest(Emitter& emitter);

void schedule_elementwise(Emitter& emitter);
void schedule_reduction(Emitter& emitter);
bool scatters_rows(const Emitter& emitter);
void schedule_scatter(Emitter& emitter);
void schedule_gemm(Emitter& emitter);
void schedule_depthwise(Emitter& emitter);
void schedule_attention(Emitter& emitter);
void schedule_sort(Emitter& emitter);
void schedule_fourier(Emitter& emitter);
void schedule_winograd(Emitter& emitter, int outputs);

}  // namespace fuseline::backend
