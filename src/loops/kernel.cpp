#include "loops/kernel.h"

#include <fmt/core.h>

#include "fuseline/support/ranges.h"

namespace fuseline::backend {
namespace {

std::string name(const Register& value) { return fmt::format("r{}", value.id); }

std::string statement(const Instruction& instruction) {
  using enum Instruction::Kind;
  const std::string operands = join(instruction.operands, name);
  const std::string index = instruction.index.str();
  const Lanes& lanes = instruction.lanes;
  const std::string place = fmt::format(
      "m{}{}[{}]{}", instruction.memory,
      instruction.pointer.id < 0 ? "" : "@" + name(instruction.pointer), index,
      lanes.count == 1 ? "" : fmt::format(" lanes {}/{}", lanes.active.str(), lanes.count));
  const std::string blocks =
      join(instruction.picks, [](int number) { return fmt::format("t{}", number); });
  switch (instruction.kind) {
    case kLiteral: return instruction.literal.str();
    case kIndex: return "index " + index;
    case kApply: return fmt::format("{} {}", info(instruction.op).name, operands);
    case kDot: return fmt::format("{} {}", row_of(instruction.dot).name, operands);
    case kShuffle:
      return fmt::format(
          "shuffle {} <{}>", operands,
          join(instruction.picks, [](int pick) { return std::to_string(pick); }, " "));
    case kLoad: return "load " + place + (operands.empty() ? "" : " + " + operands);
    case kStore: return "store " + place + " = " + operands;
    case kZeroBlock: return fmt::format("{} = 0", blocks);
    case kLoadBlock: return fmt::format("{} = load {} rows {}", blocks, instruction.rows, place);
    case kStoreBlock: return fmt::format("store {} rows {} = {}", instruction.rows, place, blocks);
    case kDotBlocks: return fmt::format("{} {}", row_of(instruction.dot).name, blocks);
    case kPointer:
      return "address " + place +
             join(
                 instruction.bounds,
                 [&](const Bound& bound) {
                   return fmt::format(" unless {} outside {}: m{}", bound.position.str(),
                                      bound.size.str(), instruction.fallback);
                 },
                 "");
    case kPrefetch:
      return std::array{"prefetch ", "claim ", "stream "}[static_cast<int>(instruction.use)] +
             place;
    case kVariable: return "variable " + operands;
    case kGet: return "get " + operands;
    case kSet: return "set " + operands;
    case kSort: return "sort " + operands;
    case kCheck: return fmt::format("check {} {} within {}", instruction.memory, operands, index);
    case kLoop: return fmt::format("for {} < {} {{", index, instruction.index.extent().str());
    case kWhen: return fmt::format("if {} > 0 {{", index);
    case kLet:
      return fmt::format("{} = {}", index, operands.empty() ? instruction.start.str() : operands);
    case kItems:
      return fmt::format("parallel {} < {} from item {} {{", index,
                         instruction.index.extent().str(), instruction.start.str());
    case kEnd: break;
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
  using enum Instruction::Kind;
  size_t depth = 1;
  for (const Instruction& instruction : body) {
    depth -= instruction.kind == kEnd;
    text.append(2 * depth, ' ');
    if (const Register& result = instruction.result; result.id >= 0) {
      text += fmt::format("{} : {}x{} = ", name(result), name_of(result.dtype), result.lanes);
    }
    text += statement(instruction) + "\n";
    depth += instruction.kind == kLoop || instruction.kind == kWhen || instruction.kind == kItems;
  }
  return text;
}

}  // namespace fuseline::backend
