#pragma once

#include <string>
#include <vector>

#include "fuseline/executor/program.h"

namespace fuseline {

/// What a program's precision costs on one call. An error is the distance from the value at full
/// precision, over the length of that. Elements that are not finite there are left out.
struct PrecisionErrors {
  struct Layer {
    SourceOperator source;
    double error;  ///< That of its result, which includes the errors of the layers before it.
  };

  /// Runs the call with and without the precision, on copies of the arguments and the state.
  PrecisionErrors(const Program& program, const std::vector<Datum>& arguments);

  double error = 0;           ///< The error of all floats among the results together.
  std::vector<Layer> layers;  ///< The operators outside blocks that take a matrix of weights.

  std::string str() const;
};

}  // namespace fuseline
