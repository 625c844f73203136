#include "fuseline/passes/pass_manager.h"

namespace fuseline::passes {

Constraint this_before_that(std::string first, std::string second) {
  return [first = std::move(first), second = std::move(second)](const std::string& early,
                                                                const std::string& late) {
    return early != second || late != first;
  };
}

PassError::PassError(std::string pass, std::vector<std::string> earlier, int step,
                     const std::exception& error)
    : Error(fmt::format(
          "the pass '{}' failed{}{}: {}", pass, step > 1 ? fmt::format(" in step {}", step) : "",
          earlier.empty() ? "" : " after " + join(earlier, std::identity()), error.what())),
      pass(std::move(pass)),
      earlier(std::move(earlier)),
      cause(std::current_exception()) {}

}  // namespace fuseline::passes
