#include "codegen/machine.h"

#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/Triple.h>
#include <sys/auxv.h>

#include <cstdlib>

#include "fuseline/support/error.h"
#include "runtime/amx.h"
#include "runtime/runtime.h"

namespace fuseline::codegen {
namespace {

using backend::Target;

Target with_extensions(std::string_view set, std::map<std::string, bool>& features) {
  std::string name(set);
  for (const backend::Extension& extension : backend::extensions()) {
    if (extension.set == set && !extension.name.empty() && features[std::string(extension.feature)])
      name += fmt::format("+{}", extension.name);
  }
  return Target::named(name);
}

Machine detect() {
  std::map<std::string, bool> features;
  for (const auto& feature : llvm::sys::getHostCPUFeatures())
    features[feature.first().str()] = feature.second;
#if defined(__aarch64__)
  // LLVM does not look for these.
  features["dotprod"] = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  features["bf16"] = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
  features["i8mm"] = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#else
  if (!features["amx-int8"] || !features["amx-bf16"] || !fuseline_may_use_amx())
    features["amx-int8"] = features["amx-bf16"] = false;
#endif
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
  for (backend::DotProduct& dot : machine.target.dot_products) {
    dot.is_native = own.name == machine.target.name &&
                    std::ranges::count(own.dot_products, dot.kind, &backend::DotProduct::kind) > 0;
  }
  if (own.name == "avx512" && machine.target.name != own.name) machine.features += "-avx512f";
}

}  // namespace

Machine Machine::of(const std::string& triple, const std::string& cpu,
                    std::map<std::string, bool> features) {
  std::string list;
  for (const auto& [name, is_on] : features) list += (is_on ? "+" : "-") + name + ",";

  // A processor's name implies SVE even where the system has turned it off, which LLVM does not
  // report. The schedules use only NEON.
  if (!llvm::Triple(triple).isX86())
    return {triple, cpu, list + "-sve,-sve2,-sme", with_extensions("neon", features)};

  require<Unsupported>(features["avx2"] && features["fma"] && features["f16c"],
                       "on x86, Fuseline needs a processor with AVX2, FMA and F16C");
  if (features["avx512bw"] && features["avx512dq"] && features["avx512vl"])
    return {triple, cpu, list, with_extensions("avx512", features)};
  return {triple, cpu, list + "-avx512f", with_extensions("avx2", features)};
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
  std::string features;
  for (const backend::Extension& extension : backend::extensions()) {
    if (target.has(extension) && !extension.feature.empty())
      features += fmt::format("+{},", extension.feature);
  }
  if (target.name == "neon")
    return {"aarch64-unknown-linux-gnu", "generic", features + "+neon", target};
  return {"x86_64-unknown-linux-gnu", target.name == "avx512" ? "x86-64-v4" : "x86-64-v3",
          features + "+avx2", target};
}

}  // namespace fuseline::codegen
