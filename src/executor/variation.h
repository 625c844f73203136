#pragma once

#include <compare>
#include <map>
#include <vector>

#include "fuseline/ir/datum.h"

namespace fuseline {

/// A number that a call brings along: a tensor's size or stride, or an int.
struct Measure {
  enum class Kind : uint8_t { kSize, kStride, kInteger };

  Kind kind;
  int place;  ///< Among the call's tensors and floats, or among its ints.
  int rank = 0;
  int dim = 0;

  auto operator<=>(const Measure&) const = default;
};

/// Which measures differed between the calls that a program was compiled for. The next plan makes
/// those dynamic, and so does the next capture of Python code. Once one size of a tensor has
/// varied, its outermost size counts too; and for indices and masks, all sizes do.
class Variation {
 public:
  /// One under which nothing is dynamic, not even what the graph declares so.
  static Variation fixed();
  bool is_fixed() const { return is_fixed_; }

  /// One under which a dynamic outermost size stands for 0 too.
  Variation with_zeros() const;
  bool has_zeros() const { return has_zeros_; }

  void observe(const std::vector<Datum>& arguments);

  bool varies(const Measure& measure) const;

  /// The same number for measures that have been equal in every call.
  int64_t group(const Measure& measure) const;

 private:
  struct History {
    int64_t first;
    bool varies = false;
    int64_t group = 0;
  };

  std::map<Measure, History> histories_;
  int64_t groups_ = 0;
  bool is_fixed_ = false;
  bool has_zeros_ = false;
};

}  // namespace fuseline
