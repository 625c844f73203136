#pragma once

#include <string>

#include "fuseline/minify/case.h"

namespace fuseline::minify {

/// Python source that needs only PyTorch. It defines `forward`, which is the graph, and
/// `make_inputs`, which returns the arguments.
std::string to_python(const Case& example);

/// The end of a script that runs those, and prints the results.
inline constexpr std::string_view kPrintResults = "print(forward(*make_inputs()))\n";

/// The end of a script that fails if they hold a NaN.
inline constexpr std::string_view kAssertNoNan =
    R"(results = torch.utils._pytree.tree_leaves(forward(*make_inputs()))
print(results)
assert not any(torch.as_tensor(x).isnan().any() for x in results if x is not None), FAILURE
)";

/// A whole script: `definitions`, which may use `torch` and `FAILURE`, and then `main`.
std::string make_script(const std::string& failure, const std::string& definitions,
                        std::string_view main);

}  // namespace fuseline::minify
