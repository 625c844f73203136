#include "codegen/machine.h"

#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/Triple.h>

#include <cstdlib>

#include "fuseline/support/error.h"
#include "runtime/runtime.h"

namespace fuseline::codegen {
namespace {

using backend::Target;

Machine detect() {
  std::map<std::string, bool> features;
  for (const auto& feature : llvm::sys::getHostCPUFeatures())
    features[feature.first().str()] = feature.second;
  Machine machine =
      Machine::of(llvm::sys::getProcessTriple(), llvm::sys::getHostCPUName().str(), features);
  machine.target.caches = backend::Caches::of_host(machine.target.caches);
  return machine;
}

/// Gives the schedules another target. LLVM splits vectors that the machine does not have.
void imitate(Machine& machine, std::string_view name) {
  const Target own = std::exchange(machine.target, Target::named(name));
  machine.target.has_vector_ldexp &= own.has_vector_ldexp;
  machine.target.has_lane_masks &= own.has_lane_masks;
  if (own.name == "avx512" && name != own.name) machine.features += "-avx512f";
}

}  // namespace

Machine Machine::of(const std::string& triple, const std::string& cpu,
                    std::map<std::string, bool> features) {
  std::string list;
  for (const auto& [name, is_on] : features) list += (is_on ? "+" : "-") + name + ",";

  // A processor's name implies SVE even where the system has turned it off, which LLVM does not
  // report. The schedules use only NEON.
  if (!llvm::Triple(triple).isX86())
    return {triple, cpu, list + "-sve,-sve2,-sme", Target::named("neon")};

  require<Unsupported>(features["avx2"] && features["fma"] && features["f16c"],
                       "on x86, Fuseline needs a processor with AVX2, FMA and F16C");
  if (features["avx512bw"] && features["avx512dq"] && features["avx512vl"])
    return {triple, cpu, list, Target::named("avx512")};
  return {triple, cpu, list + "-avx512f", Target::named("avx2")};
}

Machine Machine::host() {
  // Asking the processor is slow in a virtual machine.
  static const Machine detected = detect();
  Machine machine = detected;
  if (const char* forced = std::getenv("FUSELINE_ISA"); forced && *forced) imitate(machine, forced);
  machine.target.cores = runtime::default_thread_count();
  return machine;
}

Machine Machine::any_with(std::string_view instructions) {
  const Target target = Target::named(instructions);
  if (instructions == "neon") return {"aarch64-unknown-linux-gnu", "generic", "+neon", target};
  return {"x86_64-unknown-linux-gnu", instructions == "avx512" ? "x86-64-v4" : "x86-64-v3", "",
          target};
}

}  // namespace fuseline::codegen
