#include "plan/pack.h"

#include <fmt/core.h>

#include "support/interrupt.h"

namespace fuseline::backend {

PackedProgram pack(ScheduledProgram program, WeightStore& store, int threads) {
  // A weight that a kernel also reads as it is, such as a tied embedding, must not be evicted when
  // it is packed. Asking for its data pins it.
  for (const Step& step : program.steps) {
    for (const Step::Parameter& parameter : step.parameters) {
      const Buffer& buffer = program.buffers[parameter.buffer];
      if (buffer.kind == Buffer::Kind::kConstant) buffer.constant.data();
    }
  }

  for (Buffer& buffer : program.buffers) {
    if (!buffer.packing) continue;
    throw_if_interrupted();
    const PackedWeights packed = store.find_or_pack(*buffer.packing, threads);
    buffer.constant = buffer.kind == Buffer::Kind::kPanels ? packed.panels : packed.importances;
  }
  return {std::move(program)};
}

std::string PackedProgram::str() const {
  std::string text = "packed weights:\n";
  for (int index = 0; index < std::ssize(buffers); ++index) {
    const Buffer& buffer = buffers[index];
    if (buffer.kind != Buffer::Kind::kPanels) continue;
    text += fmt::format("  {} : {} = {}  # {} bytes\n", buffer_name(index), buffer.constant.str(),
                        buffer.packing.value().str(), buffer.bytes().str());
  }
  return text;
}

}  // namespace fuseline::backend
