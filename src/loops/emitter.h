#pragma once

// The vocabulary that schedules are written in: loops over a nest's axes, and its expressions'
// values within them.

#include <functional>
#include <map>
#include <vector>

#include "loops/kernel.h"
#include "loops/nest.h"
#include "loops/target.h"

namespace fuseline::loops {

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

  Emitter(const Nest& nest, std::vector<Buffer>& buffers, const Target& target);

  /// Makes an item of each combination of blocks. `body` gets the spans of `tilings`, in order.
  void parallel(const std::vector<Tiling>& tilings,
                const std::function<void(Scope&, const std::vector<Span>&)>& body);

  /// Before the items, copies to scratch memory the strided operands that vary along `axis` alone,
  /// so that each of a task's `rows` reads them as whole vectors.
  void stage_shared_operands(const IntExpr& axis, const IntExpr& rows);

  /// The whole of `axis`, split at its cuts.
  std::vector<Span> spans(const Scope& scope, const IntExpr& axis) const;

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

  void store_results(Scope& scope);
  std::vector<int> stored_values() const;

  /// Tells `scope` that the expressions of `kind` lie in `sums`, as a matrix of `rows` by
  /// `columns`.
  void keep(Scope& scope, Expr::Kind kind, const Strip& sums, const Span& rows,
            const Span& columns) const;

  /// Computes and stores what follows a block of the contraction, which lies in `sums`.
  void finish_block(Scope scope, const Strip& sums, const Span& rows, const Span& columns,
                    int lanes);

  /// Fetches what `finish_block` will read and write for these rows, unless all of it is small.
  void prefetch_block(const Scope& scope, const Span& rows, const Span& columns);

  /// The buffer of a new constant of the plan, for use in several kernels.
  int add_constant(const Tensor& tensor);

  /// Memory for a new constant of the plan, and for one of `count` zeros.
  int constant(const Tensor& tensor);
  int zeros(DType dtype, int64_t count);

  /// Sets aside the kernel so far, to run before the one that `builder` then starts.
  void start_next_kernel();

  int memory_of(int buffer) { return builder.parameter(buffer, buffers[buffer].dtype); }

  /// Whether an expression's value changes along one of `axes`.
  bool varies(int expr, const Shape& axes) const;

  /// The lanes of one register of the widest dtype in use, and of a step that keeps the processor
  /// busy without running out of registers.
  int narrow_lanes() const { return narrow_lanes_; }
  int wide_lanes() const;

  /// Roughly, the cycles that one register's worth of elements takes.
  int64_t cost() const { return cost_; }

  /// Sets the kernel's grain from the cycles that all its items take.
  void set_total_cycles(int64_t cycles);

  const Nest& nest;
  std::vector<Buffer>& buffers;
  const Target& target;
  KernelBuilder builder;
  std::vector<KernelBuilder> earlier;

 private:
  const Shape& free_axes(int expr);
  Register compute(Scope& scope, const Expr& expr);
  Register checked_position(Scope& scope, const Expr& expr);

  std::vector<std::optional<Shape>> free_axes_;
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

// The schedules, a file each.
void schedule_elementwise(Emitter& emitter);
void schedule_reduction(Emitter& emitter);
void schedule_matmul(Emitter& emitter);
void schedule_depthwise(Emitter& emitter);
void schedule_attention(Emitter& emitter);
void schedule_sort(Emitter& emitter);

void schedule_winograd(Emitter& emitter);

/// Whether Winograd's method suits the nest's convolution, and is faster than the plain one.
bool winograd_pays(const Nest& nest);

}  // namespace fuseline::loops
