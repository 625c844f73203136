#include "loops/kernel.h"

#include <fmt/core.h>

#include <numeric>

#include "loops/target.h"
#include "support/ranges.h"

namespace fuseline::loops {
namespace {

using Kind = Instruction::Kind;

/// Scratch space on the stack needs no register for its address, but a thread may have little.
constexpr int64_t kMaxStackBytes = 12 << 10;

std::string name(const Register& value) { return fmt::format("r{}", value.id); }

std::string statement(const Instruction& instruction) {
  const std::string operands = join(instruction.operands, name);
  const std::string index = instruction.index.str();
  const Lanes& lanes = instruction.lanes;
  const std::string place = fmt::format(
      "m{}{}[{}]{}", instruction.memory,
      instruction.pointer.id < 0 ? "" : "@" + name(instruction.pointer), index,
      lanes.count == 1 ? "" : fmt::format(" lanes {}/{}", lanes.active.str(), lanes.count));
  switch (instruction.kind) {
    case Kind::kLiteral: return instruction.literal.str();
    case Kind::kIndex: return "index " + index;
    case Kind::kApply: return fmt::format("{} {}", info(instruction.op).name, operands);
    case Kind::kShuffle:
      return fmt::format(
          "shuffle {} <{}>", operands,
          join(instruction.picks, [](int pick) { return std::to_string(pick); }, " "));
    case Kind::kLoad: return "load " + place + (operands.empty() ? "" : " + " + operands);
    case Kind::kStore: return "store " + place + " = " + operands;
    case Kind::kPointer:
      return "address " + place +
             join(
                 instruction.bounds,
                 [&](const Bound& bound) {
                   return fmt::format(" unless {} outside {}: m{}", bound.position.str(),
                                      bound.size.str(), instruction.fallback);
                 },
                 "");
    case Kind::kPrefetch:
      return (instruction.literal.integer() != 0 ? "claim " : "prefetch ") + place;
    case Kind::kVariable: return "variable " + operands;
    case Kind::kGet: return "get " + operands;
    case Kind::kSet: return "set " + operands;
    case Kind::kSort: return "sort " + operands;
    case Kind::kCheck:
      return fmt::format("check {} {} within {}", instruction.memory, operands, index);
    case Kind::kLoop: return fmt::format("for {} < {} {{", index, instruction.index.extent().str());
    case Kind::kWhen: return fmt::format("if {} > 0 {{", index);
    case Kind::kLet:
      return fmt::format("{} = {}", index, operands.empty() ? instruction.start.str() : operands);
    case Kind::kItems:
      return fmt::format("parallel {} < {} from item {} {{", index,
                         instruction.index.extent().str(), instruction.start.str());
    case Kind::kEnd: break;
  }
  return "}";
}

}  // namespace

Lanes Lanes::of(int count, const IntExpr& active) {
  if (count == 1) return {};
  return {IntExpr::variable("lane", active.is_constant() ? active : count), count, active};
}

std::string Kernel::str() const {
  std::string text = fmt::format("  {} items, at least {} to a task\n", items.str(), grain);
  for (size_t index = 0; index < memories.size(); ++index) {
    const auto [dtype, elements, offset] = memories[index];
    text += fmt::format("  m{} : {}{}\n", index, name_of(dtype),
                        elements > 0 ? fmt::format("[{}] scratch", elements) : "*");
  }
  size_t depth = 1;
  for (const Instruction& instruction : body) {
    depth -= instruction.kind == Kind::kEnd;
    text.append(2 * depth, ' ');
    if (const Register& result = instruction.result; result.id >= 0) {
      text += fmt::format("{} : {}x{} = ", name(result), name_of(result.dtype), result.lanes);
    }
    text += statement(instruction) + "\n";
    depth += instruction.kind == Kind::kLoop || instruction.kind == Kind::kWhen ||
             instruction.kind == Kind::kItems;
  }
  return text;
}

int KernelBuilder::parameter(int buffer, DType dtype) {
  const auto [place, is_new] = parameters_.try_emplace(buffer, kernel.memories.size());
  if (is_new) {
    kernel.memories.push_back({dtype});
    buffers.push_back(buffer);
  }
  return place->second;
}

int KernelBuilder::scratch(DType dtype, int64_t elements) {
  const int64_t bytes = (elements * size_of(dtype) + kCacheLine - 1) / kCacheLine * kCacheLine;
  Memory& memory = kernel.memories.emplace_back(Memory{dtype, elements});
  if (stack_bytes_ + bytes <= kMaxStackBytes) {
    stack_bytes_ += bytes;
  } else {
    memory.offset = std::exchange(kernel.scratch_bytes, kernel.scratch_bytes + bytes);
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
              value.lanes);
}

Register KernelBuilder::shuffle(const Register& a, const Register& b, std::vector<int> picks) {
  const auto lanes = static_cast<int>(picks.size());
  return emit({.kind = Kind::kShuffle, .operands = {a, b}, .picks = std::move(picks)}, a.dtype,
              lanes);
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

Strip KernelBuilder::anchor(const Strip& strip, const std::vector<Bound>& bounds, int fallback) {
  Instruction pointer{
      .kind = Kind::kPointer, .memory = strip.memory, .index = strip.start, .fallback = fallback};
  for (const Bound& bound : bounds) {
    if (!provably_at_most(0, bound.position) || !provably_at_most(bound.position + 1, bound.size))
      pointer.bounds.push_back(bound);
  }
  return {strip.memory, 0, strip.stride, emit(std::move(pointer), DType::kInt64, 1)};
}

void KernelBuilder::prefetch(int memory, const IntExpr& address, bool for_writing) {
  kernel.body.push_back(
      {.kind = Kind::kPrefetch, .literal = for_writing, .memory = memory, .index = address});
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

}  // namespace fuseline::loops
