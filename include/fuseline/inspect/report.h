#pragma once

#include <string>
#include <vector>

#include "fuseline/executor/program.h"

namespace fuseline {

/// A web page that needs no other file: the profile of this call, the graph in its fused groups,
/// and what each pass changed. Like `Program::profile`, it disturbs nothing.
std::string explain(const Program& program, const std::vector<Datum>& arguments,
                    const std::string& title = "", double seconds = kProfileSeconds);

}  // namespace fuseline
