#include "loops/kernel_builder.h"

#include <fmt/core.h>

#include <numeric>

#include "fuseline/support/ranges.h"
#include "target/target.h"

namespace fuseline::backend {
namespace {

using Kind = Instruction::Kind;

/// Scratch space on the stack needs no register for its address, but a thread may have little.
constexpr int64_t kMaxStackBytes = 12 << 10;

}  // namespace

int KernelBuilder::parameter(int buffer, DType dtype) {
  const auto [place, is_new] = parameters_.try_emplace(buffer, kernel.memories.size());
  if (is_new) {
    kernel.memories.push_back({dtype});
    buffers.push_back(buffer);
  }
  return place->second;
}

int KernelBuilder::scratch(DType dtype, int64_t elements) {
  const int64_t bytes = (elements * size_of(dtype) + kAlignment - 1) / kAlignment * kAlignment;
  Memory& memory = kernel.memories.emplace_back(Memory{dtype, elements});
  if (stack_bytes_ + bytes <= kMaxStackBytes) {
    stack_bytes_ += bytes;
  } else {
    memory.offset = std::exchange(next_scratch_, next_scratch_ + bytes);
    kernel.scratch_bytes = std::max(kernel.scratch_bytes, next_scratch_);
  }
  return static_cast<int>(kernel.memories.size()) - 1;
}

Register KernelBuilder::emit(Instruction instruction, DType dtype, int lanes) {
  instruction.result = {static_cast<int>(kernel.body.size()), dtype, lanes};
  return kernel.body.emplace_back(std::move(instruction)).result;
}

Register KernelBuilder::literal(const Scalar& value) {
  return emit({.kind = Kind::kLiteral, .literal = value}, value.dtype(), 1);
}

Register KernelBuilder::index(const IntExpr& value, const Lanes& lanes) {
  const Lanes used = lanes.vary(value) ? lanes : Lanes();
  return emit({.kind = Kind::kIndex, .index = value, .lanes = used}, DType::kInt64, used.count);
}

Register KernelBuilder::apply(ScalarOp op, const std::vector<Register>& operands) {
  int lanes = 1;
  for (const Register& operand : operands) lanes = std::max(lanes, operand.lanes);
  return emit({.kind = Kind::kApply, .operands = operands, .op = op},
              is_comparison(op) ? DType::kBool : operands.back().dtype, lanes);
}

Register KernelBuilder::cast(const Register& value, DType dtype) {
  if (value.dtype == dtype) return value;
  return emit({.kind = Kind::kApply, .operands = {value}, .op = ScalarOp::kCast}, dtype,
              value.lanes);
}

Register KernelBuilder::bit_cast(const Register& value, DType dtype) {
  return emit({.kind = Kind::kApply, .operands = {value}, .op = ScalarOp::kBitCast}, dtype,
              value.lanes * size_of(value.dtype) / size_of(dtype));
}

Register KernelBuilder::shuffle(const Register& a, const Register& b, std::vector<int> picks) {
  const auto lanes = static_cast<int>(picks.size());
  return emit({.kind = Kind::kShuffle, .operands = {a, b}, .picks = std::move(picks)}, a.dtype,
              lanes);
}

Register KernelBuilder::dot(const DotProduct& row, const Register& sums,
                            const std::vector<Register>& left, const std::vector<Register>& right) {
  if (row.kind == DotProduct::Kind::kMultiplyAdd)
    return apply(ScalarOp::kFma, {left[0], right[0], sums});
  Instruction instruction{.kind = Kind::kDot, .operands = {sums}, .dot = row.kind};
  for (size_t part = 0; part < left.size(); ++part)
    append(instruction.operands, std::vector{left[part], right[part]});
  return emit(std::move(instruction), sums.dtype, sums.lanes);
}

Register KernelBuilder::active(const Lanes& lanes) {
  // A variable over all lanes, since the step's own may be known to stay below `active`.
  const Lanes all = Lanes::of(lanes.count, lanes.count);
  return apply(ScalarOp::kLess, {cast(index(all.variable, all), DType::kInt32),
                                 cast(index(lanes.active), DType::kInt32)});
}

Register KernelBuilder::fold(ScalarOp op, Register value, int lanes) {
  while (value.lanes > lanes) {
    std::vector<int> low(value.lanes / 2);
    std::vector<int> high(value.lanes / 2);
    std::iota(low.begin(), low.end(), 0);
    std::iota(high.begin(), high.end(), value.lanes / 2);
    value = apply(op, {shuffle(value, value, low), shuffle(value, value, high)});
  }
  return value;
}

Register KernelBuilder::load(int memory, const IntExpr& address, const Lanes& lanes,
                             const std::vector<Register>& offset) {
  const bool varies = lanes.vary(address) || (!offset.empty() && offset[0].lanes > 1);
  const Lanes used = varies ? lanes : Lanes();
  return emit(
      {.kind = Kind::kLoad, .operands = offset, .memory = memory, .index = address, .lanes = used},
      kernel.memories[memory].dtype, used.count);
}

void KernelBuilder::store(int memory, const IntExpr& address, const Register& value,
                          const Lanes& lanes, const std::vector<Register>& offset) {
  kernel.body.push_back({.kind = Kind::kStore,
                         .operands = {value},
                         .memory = memory,
                         .index = address,
                         .lanes = lanes});
  append(kernel.body.back().operands, offset);
}

Register KernelBuilder::load(const Strip& strip, const IntExpr& offset, const Lanes& lanes) {
  const Register result = load(strip.memory, strip.start + offset, lanes);
  kernel.body.back().pointer = strip.pointer;
  return result;
}

void KernelBuilder::store(const Strip& strip, const IntExpr& offset, const Register& value,
                          const Lanes& lanes) {
  store(strip.memory, strip.start + offset, value, lanes);
  kernel.body.back().pointer = strip.pointer;
}

void KernelBuilder::move_block(Kind kind, const DotProduct& row, int number, const Strip& strip,
                               int rows, int count) {
  const Register pointer = anchor(strip).pointer;
  kernel.body.push_back({.kind = kind,
                         .dot = row.kind,
                         .memory = strip.memory,
                         .index = strip.stride,
                         .lanes = Lanes::of(count, count),
                         .rows = rows,
                         .picks = {number},
                         .pointer = pointer});
}

void KernelBuilder::zero_block(const DotProduct& row, int sums) {
  kernel.body.push_back({.kind = Kind::kZeroBlock, .dot = row.kind, .picks = {sums}});
}

void KernelBuilder::load_block(const DotProduct& row, int number, const Strip& strip, int rows,
                               int count) {
  move_block(Kind::kLoadBlock, row, number, strip, rows, count);
}

void KernelBuilder::dot_blocks(const DotProduct& row, int sums, int left, int right) {
  kernel.body.push_back({.kind = Kind::kDotBlocks, .dot = row.kind, .picks = {sums, left, right}});
}

void KernelBuilder::store_block(const DotProduct& row, int sums, const Strip& strip) {
  move_block(Kind::kStoreBlock, row, sums, strip, row.block.rows, row.block.columns);
}

Strip KernelBuilder::anchor(const Strip& strip, const std::vector<Bound>& bounds, int fallback) {
  Instruction pointer{.kind = Kind::kPointer,
                      .memory = strip.memory,
                      .index = strip.start,
                      .pointer = strip.pointer,
                      .fallback = fallback};
  for (const Bound& bound : bounds) {
    if (!provably_at_most(0, bound.position) || !provably_at_most(bound.position + 1, bound.size))
      pointer.bounds.push_back(bound);
  }
  return {strip.memory, 0, strip.stride, emit(std::move(pointer), DType::kInt64, 1)};
}

void KernelBuilder::prefetch(int memory, const IntExpr& address, MemoryUse use) {
  kernel.body.push_back({.kind = Kind::kPrefetch, .use = use, .memory = memory, .index = address});
}

Register KernelBuilder::variable(const Scalar& initial, int lanes) {
  return emit({.kind = Kind::kVariable, .operands = {literal(initial)}}, initial.dtype(), lanes);
}

Register KernelBuilder::get(const Register& variable) {
  return emit({.kind = Kind::kGet, .operands = {variable}}, variable.dtype, variable.lanes);
}

void KernelBuilder::set(const Register& variable, const Register& value) {
  kernel.body.push_back({.kind = Kind::kSet, .operands = {variable, value}});
}

void KernelBuilder::sort(std::vector<Register> arguments) {
  kernel.body.push_back({.kind = Kind::kSort, .operands = std::move(arguments)});
}

void KernelBuilder::check(const Register& is_bad, const Lanes& lanes, const Register& value,
                          const IntExpr& bound, const Node* origin) {
  const bool has_idle_lanes = is_bad.lanes > 1 && !lanes.is_full();
  const Register condition =
      has_idle_lanes ? apply(ScalarOp::kAnd, {is_bad, active(lanes)}) : is_bad;
  const Register shown = cast(value, DType::kInt64);
  kernel.body.push_back({.kind = Kind::kCheck,
                         .operands = {condition, shown},
                         .memory = static_cast<int>(checks.size()),
                         .index = bound});
  checks.push_back(origin);
}

IntExpr KernelBuilder::let(const IntExpr& value, const IntExpr& extent) {
  if (value.is_constant() || (value.atom() && value.atom()->kind == Atom::Kind::kVariable))
    return value;
  IntExpr variable = IntExpr::variable(fmt::format("i{}", loops_++), extent);
  kernel.body.push_back({.kind = Kind::kLet, .index = variable, .start = value});
  return variable;
}

IntExpr KernelBuilder::let(const Register& value, const IntExpr& extent) {
  IntExpr variable = IntExpr::variable(fmt::format("i{}", loops_++), extent);
  kernel.body.push_back({.kind = Kind::kLet, .operands = {value}, .index = variable});
  return variable;
}

void KernelBuilder::when(const IntExpr& count, const std::function<void()>& body) {
  if (provably_at_most(1, count)) return body();
  if (provably_at_most(count, 0)) return;
  kernel.body.push_back({.kind = Kind::kWhen, .index = count});
  body();
  kernel.body.push_back({Kind::kEnd});
}

void KernelBuilder::nest(Kind kind, const IntExpr& extent, const IntExpr& start,
                         const LoopBody& body) {
  const IntExpr variable = IntExpr::variable(fmt::format("i{}", loops_++), extent);
  kernel.body.push_back({.kind = kind, .index = variable, .start = start});
  body(extent == 1 ? IntExpr(0) : variable);
  kernel.body.push_back({Kind::kEnd});
}

void KernelBuilder::loop(const IntExpr& extent, const LoopBody& body) {
  if (extent == 1) return body(0);
  if (extent.range().high <= 1) return when(extent, [&] { body(0); });
  nest(Kind::kLoop, extent, 0, body);
}

void KernelBuilder::items(const IntExpr& count, const LoopBody& body) {
  nest(Kind::kItems, count, kernel.items, body);
  kernel.items += count;
}

}  // namespace fuseline::backend
