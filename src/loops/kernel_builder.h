#pragma once

#include <functional>
#include <map>
#include <vector>

#include "loops/kernel.h"

namespace fuseline::backend {

/// Appends instructions to a kernel.
class KernelBuilder {
 public:
  using LoopBody = std::function<void(const IntExpr&)>;

  /// The memory that stands for the plan's `buffer`.
  int parameter(int buffer, DType dtype);
  int scratch(DType dtype, int64_t elements);

  /// The next scratch memory starts `bytes` into the thread's, over whatever was put there before.
  void seek_scratch(int64_t bytes) { next_scratch_ = bytes; }

  /// Lets the scratch `memory` stand for `buffer`, which then is no parameter.
  void keep_in(int memory, int buffer) { parameters_[buffer] = memory; }

  Register literal(const Scalar& value);
  Register index(const IntExpr& value, const Lanes& lanes = {});
  Register apply(ScalarOp op, const std::vector<Register>& operands);
  Register cast(const Register& value, DType dtype);

  /// A dtype of another size gives another number of lanes.
  Register bit_cast(const Register& value, DType dtype);
  Register shuffle(const Register& a, const Register& b, std::vector<int> picks);

  /// Adds to `sums` the products of `left` and `right`, which have an entry for each of the row's
  /// operand vectors.
  Register dot(const DotProduct& row, const Register& sums, const std::vector<Register>& left,
               const std::vector<Register>& right);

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
  void store(const Strip& strip, const IntExpr& offset, const Register& value,
             const Lanes& lanes = {});

  /// These work on the numbered registers of a matrix instruction. A block is `rows` rows of
  /// `strip`, of `count` elements each.
  void zero_block(const DotProduct& row, int sums);
  void load_block(const DotProduct& row, int number, const Strip& strip, int rows, int count);
  void dot_blocks(const DotProduct& row, int sums, int left, int right);
  void store_block(const DotProduct& row, int sums, const Strip& strip);

  /// `strip` if all `bounds` hold, and else one at the start of the memory `fallback`. Either way
  /// its address is computed here, once.
  Strip anchor(const Strip& strip, const std::vector<Bound>& bounds = {}, int fallback = -1);

  void prefetch(int memory, const IntExpr& address, MemoryUse use = MemoryUse::kRead);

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
  std::vector<int> buffers;         ///< The buffer that each parameter stands for, in order.
  std::vector<const Node*> checks;  ///< The node that each check was made for, in order.

 private:
  Register emit(Instruction instruction, DType dtype, int lanes);
  void move_block(Instruction::Kind kind, const DotProduct& row, int number, const Strip& strip,
                  int rows, int count);
  void nest(Instruction::Kind kind, const IntExpr& extent, const IntExpr& start,
            const LoopBody& body);

  std::map<int, int> parameters_;
  int loops_ = 0;
  int64_t stack_bytes_ = 0;
  int64_t next_scratch_ = 0;
};

}  // namespace fuseline::backend
