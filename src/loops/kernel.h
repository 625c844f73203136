#pragma once

// The loop IR: a kernel as structured loops over explicit vectors, ready for any code generator.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ops/primitive.h"

namespace fuseline::loops {

/// The result of an instruction. With one lane it is a scalar, which any use broadcasts.
struct Register {
  int id = -1;
  DType dtype = DType::kInt64;
  int lanes = 1;
};

/// The lanes of a vector step. An index that mentions `variable` differs between them. Lanes from
/// `active` on touch no memory, and load zero.
struct Lanes {
  IntExpr variable = 0;
  int count = 1;
  IntExpr active = 1;

  static Lanes of(int count, const IntExpr& active);
  bool is_full() const { return active == count; }
  bool vary(const IntExpr& index) const { return count > 1 && index.depends_on(variable); }
};

/// Holds where `0 <= position < size`.
struct Bound {
  IntExpr position;
  IntExpr size;
};

/// A matrix or a run of elements in memory. Its `start` counts from `pointer` if that is set.
struct Strip {
  int memory;
  IntExpr start;
  IntExpr stride;
  Register pointer;
};

struct Instruction {
  enum class Kind : uint8_t {
    kLiteral,
    kIndex,     ///< The value of `index`.
    kApply,     ///< `op` on the operands.
    kShuffle,   ///< The lanes `picks` of two operands side by side.
    kLoad,      ///< `memory[index]`, moved by the operand if there is one.
    kStore,     ///< The first operand to `memory[index]`, moved by the second if there is one.
    kPointer,   ///< The address of `memory[index]`, or of `fallback` if outside the `bounds`.
    kPrefetch,  ///< `memory[index]` will be read, or written if `literal` is true; it need not
                ///< exist.
    kVariable,  ///< A mutable register, which starts as the operand.
    kGet,
    kSet,
    kSort,   ///< Calls `fuseline_sort` with the operands.
    kCheck,  ///< Fails the call with the second operand and `index` where the first is true.
    kLoop,   ///< Runs over the variable `index`, up to the matching `kEnd`.
    kWhen,   ///< Runs up to the matching `kEnd` if `index` is positive.
    kLet,    ///< Gives the variable `index` the value of the operand, or else `start`.
    kItems,  ///< A loop over those of the items `start + index` that this task has.
    kEnd,
  };

  Kind kind;
  Register result;
  std::vector<Register> operands;
  ScalarOp op = ScalarOp::kCast;
  Scalar literal;
  int memory = -1;  ///< For a check, its number.
  IntExpr index;
  IntExpr start;
  Lanes lanes;
  std::vector<int> picks;
  Register pointer;  ///< If it is set, a load's index counts from there.
  std::vector<Bound> bounds;
  int fallback = -1;
};

/// A parameter of a kernel, or if it has a size, scratch space.
struct Memory {
  DType dtype;
  int64_t elements = 0;

  /// Its place in the thread's scratch memory, in bytes. Without one, it is on the stack.
  std::optional<int64_t> offset;
};

/// A function that runs any range of its items. Items are independent of each other.
struct Kernel {
  std::vector<Memory> memories;
  std::vector<Instruction> body;
  int64_t scratch_bytes = 0;  ///< For each thread.
  IntExpr items;
  int64_t grain = 1;  ///< The fewest items that are worth handing to another thread.

  /// Equal kernels have equal texts.
  std::string str() const;
};

class KernelBuilder {
 public:
  using LoopBody = std::function<void(const IntExpr&)>;

  /// The memory that stands for the plan's `buffer`.
  int parameter(int buffer, DType dtype);
  int scratch(DType dtype, int64_t elements);

  Register literal(const Scalar& value);
  Register index(const IntExpr& value, const Lanes& lanes = {});
  Register apply(ScalarOp op, const std::vector<Register>& operands);
  Register cast(const Register& value, DType dtype);
  Register bit_cast(const Register& value, DType dtype);
  Register shuffle(const Register& a, const Register& b, std::vector<int> picks);

  /// True in the lanes that are active.
  Register active(const Lanes& lanes);

  /// Combines the halves of `value` with `op` until it has `lanes` lanes.
  Register fold(ScalarOp op, Register value, int lanes);

  Register load(int memory, const IntExpr& address, const Lanes& lanes = {},
                const std::vector<Register>& offset = {});
  void store(int memory, const IntExpr& address, const Register& value, const Lanes& lanes,
             const std::vector<Register>& offset = {});

  /// The elements at `offset` after the start of `strip`.
  Register load(const Strip& strip, const IntExpr& offset, const Lanes& lanes = {});

  /// `strip` if all `bounds` hold, and else one at the start of the memory `fallback`. Either way
  /// its address is computed here, once.
  Strip anchor(const Strip& strip, const std::vector<Bound>& bounds = {}, int fallback = -1);

  void prefetch(int memory, const IntExpr& address, bool for_writing = false);

  Register variable(const Scalar& initial, int lanes);
  Register get(const Register& variable);
  void set(const Register& variable, const Register& value);

  /// Calls `fuseline_sort`; its pointers are those of anchored strips.
  void sort(std::vector<Register> arguments);

  /// Fails the call, blaming `origin`, if `is_bad` holds in an active lane.
  void check(const Register& is_bad, const Lanes& lanes, const Register& value,
             const IntExpr& bound, const Node* origin);

  /// A variable for `value`, which lies in `[0, extent)`. Indices that use it stay simple.
  IntExpr let(const IntExpr& value, const IntExpr& extent);
  IntExpr let(const Register& value, const IntExpr& extent);

  /// Runs `body` if `count` is positive.
  void when(const IntExpr& count, const std::function<void()>& body);

  /// Runs `body` for each value in `[0, extent)`.
  void loop(const IntExpr& extent, const LoopBody& body);

  /// Adds `count` items to the kernel, and runs `body` for those that a task has.
  void items(const IntExpr& count, const LoopBody& body);

  Kernel kernel;
  std::vector<int> buffers;         ///< For each parameter, in order.
  std::vector<const Node*> checks;  ///< For each check, in order.
  int64_t cycles = 0;               ///< Roughly, for all items.

 private:
  Register emit(Instruction instruction, DType dtype, int lanes);
  void nest(Instruction::Kind kind, const IntExpr& extent, const IntExpr& start,
            const LoopBody& body);

  std::map<int, int> parameters_;
  int loops_ = 0;
  int64_t stack_bytes_ = 0;
};

}  // namespace fuseline::loops
