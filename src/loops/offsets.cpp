#include "loops/offsets.h"

#include <algorithm>

namespace fuseline::backend {
namespace {

bool counts_from_memory(const Instruction& instruction) {
  using enum Instruction::Kind;
  const Instruction::Kind kind = instruction.kind;
  return (kind == kLoad || kind == kStore || kind == kPointer || kind == kPrefetch) &&
         instruction.pointer.id < 0;
}

}  // namespace

std::vector<int64_t> hoist_offsets(Kernel& kernel) {
  std::vector<int64_t> least(kernel.memories.size(), INT64_MAX);
  for (const Instruction& instruction : kernel.body) {
    if (instruction.fallback >= 0) least[instruction.fallback] = 0;
    if (!counts_from_memory(instruction) || instruction.kind == Instruction::Kind::kPrefetch)
      continue;
    least[instruction.memory] =
        std::min(least[instruction.memory], instruction.index.constant_term());
  }

  std::vector<int64_t> bytes;
  for (size_t index = 0; index < least.size(); ++index) {
    const Memory& memory = kernel.memories[index];
    if (memory.elements > 0 || least[index] < 0 || least[index] == INT64_MAX) least[index] = 0;
    if (memory.elements == 0) bytes.push_back(least[index] * size_of(memory.dtype));
  }
  for (Instruction& instruction : kernel.body) {
    if (counts_from_memory(instruction)) instruction.index += -least[instruction.memory];
  }
  return bytes;
}

void move_origin(Kernel& kernel, int memory, const IntExpr& start) {
  for (Instruction& instruction : kernel.body) {
    if (counts_from_memory(instruction) && instruction.memory == memory)
      instruction.index += -start;
  }
}

}  // namespace fuseline::backend
