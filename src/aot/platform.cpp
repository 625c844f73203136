#include "aot/platform.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>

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

/// A narrow model for any processor of a target also gets code for these, the fastest first.
struct Upgrade {
  std::string_view target;
  Precision precision;
  std::string_view instructions;
};

constexpr Upgrade kUpgrades[] = {
    {kX86, Precision::kInt8, "avx512+amx+vnni"}, {kX86, Precision::kInt8, "avx512+vnni"},
    {kX86, Precision::kInt8, "avx2+vnni"},       {kX86, Precision::kBFloat16, "avx512+amx+bf16"},
    {kX86, Precision::kBFloat16, "avx512+bf16"}, {kArm, Precision::kInt8, "neon+i8mm+dotprod"},
    {kArm, Precision::kInt8, "neon+dotprod"},    {kArm, Precision::kBFloat16, "neon+bf16"},
};

/// The width of tiles that every one of those can run at nearly its best speed.
constexpr int kSharedColumns = 16;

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

/// Makes all machines quantise and pack narrow weights as the last does, so that the library holds
/// those once.
void share_weights(std::vector<codegen::Machine>& machines) {
  backend::Target& plainest = machines.back().target;
  if (plainest.dot_products.empty()) {
    plainest.dot_products = {backend::row_of(backend::DotProduct::Kind::kSdot)};
    plainest.dot_products.front().is_native = false;
  }
  const bool is_bounded = plainest.dot_products.front().needs_bounded_weights;
  for (codegen::Machine& machine : machines) {
    machine.target.narrow_columns = kSharedColumns;
    for (backend::DotProduct& dot : machine.target.dot_products)
      dot.needs_bounded_weights |= is_bounded && dot.left == DType::kUInt8;
  }
}

}  // namespace

Platform::Platform(const BuildOptions& options) : target(target_named(options.target)) {
  std::string name = options.cpu;
  if (name == "native") {
    require(target == kOwnTarget, "the cpu 'native' is this machine's, which is not {}", target);
    name = codegen::Machine::host().target.full_name();
  }
  const size_t plus = std::min(name.find('+'), name.size());
  const InstructionSet& set = set_named(target, name.substr(0, plus));
  const Precision precision =
      std::min(options.precision, Precision::kInt8);  // 4 bits are decoded to 8.
  for (const Upgrade& upgrade : kUpgrades) {
    if (name.empty() && upgrade.target == target && upgrade.precision == precision)
      machines.push_back(codegen::Machine::any_with(upgrade.instructions));
  }
  machines.push_back(codegen::Machine::any_with(std::string(set.name) + name.substr(plus)));
  if (machines.size() > 1) share_weights(machines);
  requirement = set.requirement;
  if (plus < name.size()) requirement += ", and with " + name.substr(plus + 1);

  // As for make, it may have several words.
  const char* variable = std::getenv("CC");
  std::istringstream words(variable ? variable : "");
  compiler_.assign(std::istream_iterator<std::string>(words), {});
  if (compiler_.empty())
    compiler_.push_back(target == kOwnTarget ? "cc" : fmt::format("{}-gcc", target));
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
