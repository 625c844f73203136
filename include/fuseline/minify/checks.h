#pragma once

// The built-in tests of failure.

#include <optional>
#include <string>
#include <vector>

#include "fuseline/executor/program.h"
#include "fuseline/minify/minify.h"
#include "fuseline/passes/pass_manager.h"

namespace fuseline::minify {

class InterpreterHost;

enum class Symptom : uint8_t {
  kMismatch,   ///< Compiled code differs from the interpreter, or only it raises an error.
  kNan,        ///< An operator makes a NaN, though no input or weight has one.
  kException,  ///< Compiling or running raises an error.
  kCrash,      ///< Compiling or running kills the process, which only another process can tell.
  kHang,       ///< Compiling or running does not end, likewise.
};

/// Their names, in the same order.
inline const std::vector<std::string> kSymptoms{"mismatch", "nan", "exception", "crash", "hang"};

/// Throws `InvalidProgram` if there is none of that name.
Symptom find_symptom(std::string_view name);

/// A graph with branches or loops is interpreted where another would be compiled.
struct Check {
  Symptom symptom = Symptom::kMismatch;

  /// These run on the graph before it is compiled.
  std::vector<passes::Pass<Graph>> passes;

  /// If set, the graph goes only through this many of `stages()`, and is then interpreted.
  std::optional<size_t> stop_after;

  Options options;
  uint64_t seed = 0;

  /// Finds the first NaN, if the plain interpreter should not.
  InterpreterHost* host = nullptr;

  /// The names of `passes`, and then of the compiler's own.
  std::vector<std::string> stages() const;

  Verdict operator()(const Case& example) const;

  /// `test`, which runs this check, without the verdicts that are not its symptom.
  Test narrowed(Test test) const;

  /// The first of `stages()` after which `example` goes wrong, or else "the back end". Empty if it
  /// is not the compiler that fails. `test_for` runs a check, perhaps in another process.
  std::string first_faulty_pass(const Case& example,
                                const std::function<Test(const Check&)>& test_for) const;
};

}  // namespace fuseline::minify
