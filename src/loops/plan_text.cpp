#include <fmt/core.h>

#include <set>

#include "ir/printer.h"
#include "loops/plan.h"
#include "support/ranges.h"

namespace fuseline::loops {
namespace {

using enum Action::Kind;

std::string text_of(const Location& location) {
  constexpr std::string_view kPlaces[] = {"argument", "constant", "arena"};
  return fmt::format("{}[{}]{}", kPlaces[static_cast<int>(location.kind)], location.position.str(),
                     location.offset == 0 ? "" : fmt::format(" + {}", location.offset));
}

std::string text_of(const Plan& plan, const Action& action) {
  const auto& [kind, number, symbol, value, place] = action;
  const std::string operand = text_of(place) + (value == 0 ? "" : " + " + value.str());
  switch (kind) {
    case kAssign: return fmt::format("{} = {}", symbol.str(), value.str());
    case kLoad: return fmt::format("{} = {}", symbol.str(), operand);
    case kSkipIfNot: return fmt::format("unless {}: go to {}", operand, number);
    case kSkipFrom: return fmt::format("if {} >= {}: go to {}", symbol.str(), value.str(), number);
    case kSkip:
    case kRepeat: return fmt::format("go to {}", number);
    case kRaise: return "raise " + quote(plan.raises[number]);
    case kRun: break;
  }
  const Step& step = plan.steps[number];
  return fmt::format(
      "kernel{}({})  # {}", step.kernel,
      join(step.parameters, [](const Location& location) { return text_of(location); }),
      step.work.schedule);
}

}  // namespace

std::string Plan::str() const {
  std::set<size_t> targets;
  for (const Action& action : actions) {
    if (action.is_jump()) targets.insert(action.number);
  }
  std::string text = fmt::format("plan, with an arena of {} bytes:\n", arena_bytes.str());
  for (size_t index = 0; index <= actions.size(); ++index) {
    if (targets.contains(index)) text += fmt::format("{}:\n", index);
    if (index < actions.size()) text += "  " + text_of(*this, actions[index]) + "\n";
  }
  for (size_t index = 0; index < kernels.size(); ++index)
    text += fmt::format("\nkernel{}:\n{}", index, kernels[index].str());
  return text;
}

}  // namespace fuseline::loops
