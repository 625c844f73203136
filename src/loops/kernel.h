#pragma once

// The loop IR: a kernel as structured loops over explicit vectors, ready for any code generator.

#include <optional>
#include <string>
#include <vector>

#include "ops/primitive.h"
#include "target/dot_products.h"

namespace fuseline::backend {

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

/// What is going to be done with memory that is prefetched.
enum class MemoryUse : uint8_t { kRead, kWrite, kReadOnce };

struct Instruction {
  enum class Kind : uint8_t {
    kLiteral,
    kIndex,    ///< The value of `index`.
    kApply,    ///< `op` on the operands.
    kDot,      ///< The first operand plus the dot products of the pairs after it, by the row `dot`.
    kShuffle,  ///< The lanes `picks` of two operands side by side.
    kLoad,     ///< `memory[index]`, moved by the operand if there is one.
    kStore,    ///< The first operand to `memory[index]`, moved by the second if there is one.
    kPointer,  ///< The address of `memory[index]`, or of `fallback` if outside the `bounds`.
    kPrefetch,  ///< `memory[index]` will be used as `use` says; it need not exist.
    kVariable,  ///< A mutable register, which starts as the operand.
    kGet,
    kSet,

    // The registers of the matrix row `dot` are numbered, and `picks` has those that are used.
    kZeroBlock,
    kLoadBlock,   ///< From rows of `lanes` elements, which lie `index` apart from `pointer` on.
    kStoreBlock,  ///< To such rows.
    kDotBlocks,   ///< Adds to the first register the product of the second and the third.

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
  DotProduct::Kind dot = DotProduct::Kind::kMultiplyAdd;
  MemoryUse use = MemoryUse::kRead;
  Scalar literal;
  int memory = -1;  ///< The memory that is accessed, or the number of a check.
  IntExpr index;
  IntExpr start;
  Lanes lanes;
  int rows = 1;  ///< The number of rows of a block.
  std::vector<int> picks;
  Register pointer;  ///< If it is set, the index of a load or a store counts from there.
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
  int64_t scratch_bytes = 0;  ///< The scratch memory that each thread needs.
  IntExpr items;
  int64_t grain = 1;  ///< The fewest items that are worth handing to another thread.

  /// Equal kernels have equal texts.
  std::string str() const;
};

}  // namespace fuseline::backend
