#pragma once

#include <map>
#include <string>
#include <string_view>

#include "target/target.h"

namespace fuseline::codegen {

/// The processor that code is generated for, as LLVM knows it and as the schedules do.
struct Machine {
  std::string triple;
  std::string cpu;
  std::string features;
  backend::Target target;

  /// This one, with its caches and the cores that the process may use. If `FUSELINE_ISA` names an
  /// instruction set, the schedules get the target of that name, and AVX-512 is used only if it is
  /// the one named. Throws `Unsupported` on an x86 processor without AVX2, FMA and F16C.
  static Machine host();

  /// The processor that LLVM describes by this name and these features.
  static Machine of(const std::string& triple, const std::string& cpu,
                    std::map<std::string, bool> features);

  /// Any processor under Linux that has these instructions, named as for `Target::named`.
  static Machine any_with(std::string_view instructions);
};

}  // namespace fuseline::codegen
