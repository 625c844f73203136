#include "fusion/sequence.h"

#include <fmt/core.h>

#include "fuseline/support/ranges.h"
#include "ir/printer.h"

namespace fuseline::backend {
namespace {

std::string role_of(const Buffer& buffer) {
  using enum Buffer::Kind;
  switch (buffer.kind) {
    case kArgument: return fmt::format("argument {}", buffer.argument);
    case kTemporary: return "temporary";
    case kConstant: return buffer.is_written ? "state" : "constant";
    case kPanels: return buffer.packing.value().str();
    case kImportances: break;
  }
  return "the importances of the channels of " + buffer.packing.value().weights.str();
}

}  // namespace

Buffer Buffer::temporary(DType dtype, const IntExpr& elements) {
  return {Kind::kTemporary, dtype, elements};
}

Buffer Buffer::of(const Tensor& constant) {
  return {Kind::kConstant, constant.dtype(), constant.numel(), 0, constant};
}

int Sequence::add_buffer(Buffer buffer) {
  buffers.push_back(std::move(buffer));
  return static_cast<int>(buffers.size()) - 1;
}

Shape Sequence::with_runtime_symbols(Shape sizes) const {
  append(sizes, runtime_symbols);
  return sizes;
}

std::string buffer_name(int buffer) { return fmt::format("b{}", buffer); }

std::string Sequence::buffers_text() const {
  std::string text = "buffers:\n";
  for (int index = 0; index < std::ssize(buffers); ++index) {
    const Buffer& buffer = buffers[index];
    text += fmt::format("  {} : {}[{}]  # {}\n", buffer_name(index), name_of(buffer.dtype),
                        buffer.elements.str(), role_of(buffer));
  }
  return text;
}

std::string Sequence::actions_text(const Namer& run_text, const Namer& buffer_text) const {
  const auto line = [&](const Action& action) {
    using enum Action::Kind;
    const auto& [kind, number, symbol, value, buffer] = action;
    const std::string place =
        buffer < 0 ? "" : buffer_text(buffer) + (value == 0 ? "" : " + " + value.str());
    switch (kind) {
      case kRun: return "  " + run_text(number);
      case kAssign: return fmt::format("  {} = {}", symbol.str(), value.str());
      case kLoad: return fmt::format("  {} = {}", symbol.str(), place);
      case kReserve: return "  reserve " + place;
      case kLabel: return fmt::format("label{}:", number);
      case kJumpIfNot: return fmt::format("  unless {}: go to label{}", place, number);
      case kJumpIfAtLeast:
        return fmt::format("  if {} >= {}: go to label{}", symbol.str(), value.str(), number);
      case kJump:
      case kRepeat: return fmt::format("  go to label{}", number);
      case kRaise: break;
    }
    return "  raise " + quote(raises[number]);
  };
  return join(actions, [&](const Action& action) { return line(action) + "\n"; }, "");
}

}  // namespace fuseline::backend
