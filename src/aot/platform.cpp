#include "aot/platform.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>

#include "codegen/machine.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "support/process.h"

namespace fuseline::aot {
namespace {

constexpr std::string_view kX86 = "x86_64-linux-gnu";
constexpr std::string_view kArm = "aarch64-linux-gnu";

#if defined(__x86_64__)
constexpr std::string_view kOwnTarget = kX86;
#else
constexpr std::string_view kOwnTarget = kArm;
#endif

struct InstructionSet {
  std::string_view target;
  std::string_view name;
  std::string_view other_name;  ///< As C compilers have it.
  std::string_view requirement;
};

/// The first of each target is its default.
constexpr InstructionSet kSets[] = {
    {kX86, "avx2", "x86-64-v3", "AVX2, FMA and the rest of x86-64-v3"},
    {kX86, "avx512", "x86-64-v4", "AVX-512 F, BW, CD, DQ and VL (x86-64-v4)"},
    {kArm, "neon", "armv8-a", "Advanced SIMD (ARMv8-A)"},
};

constexpr double kMostCompilerSeconds = 3600;
constexpr size_t kMostQuotedBytes = 2000;

std::string_view target_named(const std::string& name) {
  if (name.empty()) return kOwnTarget;
  for (const std::string_view target : {kX86, kArm}) {
    const std::string_view architecture = target.substr(0, target.find('-'));
    if (name == target || name == fmt::format("{}-unknown-linux-gnu", architecture)) return target;
  }
  fail("the target must be {} or {}, not '{}'", kX86, kArm, name);
}

const InstructionSet& set_named(std::string_view target, std::string_view name) {
  std::vector<std::string_view> choices;
  for (const InstructionSet& set : kSets) {
    if (set.target != target) continue;
    if (name.empty() || name == set.name || name == set.other_name) return set;
    choices.push_back(set.name);
  }
  if (target == kOwnTarget) choices.emplace_back("native");
  fail("the cpu for {} must be one of {}, not '{}'", target, join(choices, std::identity()), name);
}

}  // namespace

Platform::Platform(const std::string& target_name, const std::string& cpu)
    : target(target_named(target_name)) {
  std::string name = cpu;
  if (cpu == "native") {
    require(target == kOwnTarget, "the cpu 'native' is this machine's, which is not {}", target);
    name = codegen::Machine::host().target.full_name();
  }
  const size_t plus = std::min(name.find('+'), name.size());
  const InstructionSet& set = set_named(target, name.substr(0, plus));
  instructions = backend::Target::named(std::string(set.name) + name.substr(plus)).full_name();
  requirement = set.requirement;
  if (plus < name.size()) requirement += ", and with " + instructions.substr(set.name.size() + 1);

  // As for make, it may have several words.
  const char* variable = std::getenv("CC");
  std::istringstream words(variable ? variable : "");
  compiler_.assign(std::istream_iterator<std::string>(words), {});
  if (compiler_.empty())
    compiler_.push_back(target == kOwnTarget ? "cc" : fmt::format("{}-gcc", target));
}

bool Platform::has(std::string_view extension) const {
  return (instructions + "+").find(fmt::format("+{}+", extension)) != std::string::npos;
}

void Platform::run_compiler(const std::vector<std::string>& arguments) const {
  Process::Command command = compiler_;
  append(command, arguments);
  Process::Ending ending;
  try {
    ending = Process(command).wait({kMostCompilerSeconds});
  } catch (ExecutionError& error) {
    error.add_context("",
                      fmt::format("; building needs a C compiler for {}, which CC names", target));
    throw;
  }
  ending.output.resize(std::min(ending.output.find_last_not_of('\n') + 1, kMostQuotedBytes));
  require<ExecutionError>(ending.status == 0, "the C compiler {} failed{}{}", compiler_.front(),
                          ending.output.empty() ? "" : ":\n", ending.output);
}

}  // namespace fuseline::aot
