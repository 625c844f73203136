#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/Triple.h>

#include <cstdlib>

#include "codegen/codegen.h"
#include "support/error.h"

namespace fuseline::codegen {
namespace {

Machine detect() {
  std::map<std::string, bool> features;
  for (const auto& feature : llvm::sys::getHostCPUFeatures())
    features[feature.first().str()] = feature.second;
  return Machine::of(llvm::sys::getProcessTriple(), llvm::sys::getHostCPUName().str(), features);
}

loops::Target target_named(std::string_view name) {
  if (name == "avx2") return loops::kAvx2;
  if (name == "avx512") return loops::kAvx512;
  if (name == "neon") return loops::kNeon;
  fail("FUSELINE_ISA must be 'avx2', 'avx512', 'neon' or unset, not '{}'", name);
}

}  // namespace

Machine Machine::of(const std::string& triple, const std::string& cpu,
                    std::map<std::string, bool> features) {
  Machine machine{triple, cpu, "", loops::kNeon, false};
  for (const auto& [name, is_on] : features) machine.features += (is_on ? "+" : "-") + name + ",";
  if (!llvm::Triple(triple).isX86()) {
    // A processor's name implies these even where the system has turned them off, which LLVM does
    // not report. The schedules use only NEON.
    machine.features += "-sve,-sve2,-sme";
    return machine;
  }

  require<Unsupported>(features["avx2"] && features["fma"] && features["f16c"],
                       "on x86, Fuseline needs a processor with AVX2, FMA and F16C");
  machine.has_avx512 = features["avx512bw"] && features["avx512dq"] && features["avx512vl"];
  machine.target = machine.has_avx512 ? loops::kAvx512 : loops::kAvx2;
  if (!machine.has_avx512) machine.features += "-avx512f";
  return machine;
}

Machine Machine::host() {
  // Asking the processor is slow in a virtual machine.
  static const Machine detected = detect();
  Machine machine = detected;
  const char* variable = std::getenv("FUSELINE_ISA");
  const std::string_view forced = variable ? variable : "";
  if (forced.empty()) return machine;

  machine.target = target_named(forced);
  if (machine.has_avx512 && forced != "avx512") {
    machine.has_avx512 = false;
    machine.features += "-avx512f";
  }
  return machine;
}

Machine Machine::any_with(std::string_view instructions) {
  const loops::Target target = target_named(instructions);
  if (instructions == "neon")
    return {"aarch64-unknown-linux-gnu", "generic", "+neon", target, false};
  const bool has_avx512 = instructions == "avx512";
  return {"x86_64-unknown-linux-gnu", has_avx512 ? "x86-64-v4" : "x86-64-v3", "", target,
          has_avx512};
}

}  // namespace fuseline::codegen
