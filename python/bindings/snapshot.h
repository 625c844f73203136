#pragma once

#include <vector>

#include "bindings.h"

namespace fuseline::python {

/// What some of Python's containers held at one time, so that a call can tell in nanoseconds
/// whether they still do. It owns no object: `fuseline._capture.state` keeps them all alive.
class Snapshot {
 public:
  enum class Kind : uint8_t {
    kDict,      ///< All entries, in their order, against a copy.
    kEntries,   ///< Those that another dict has keys for. It has `kAbsent` for a missing one.
    kClass,     ///< The attributes of a class, against a dict.
    kList,      ///< All items, against a copy.
    kCell,      ///< The variable of a closure, against its value or `kAbsent`.
    kFunction,  ///< Its code and its defaults, against a pair.
    kWindow,    ///< A tensor, against a `Window`.
    kCall,      ///< What a function of no arguments returns.
  };

  void add(Kind kind, nb::handle subject, nb::handle saved);

  bool holds();

  /// The numbers of the facts that no longer hold, in the order in which they were added.
  std::vector<size_t> changed();

 private:
  struct Fact {
    Kind kind;
    PyObject* subject;
    PyObject* saved;
    const uint64_t* dict_version = nullptr;
    uint64_t version = 0;  ///< Of a dict or a class, when it was last found to agree.
  };

  static bool holds(Fact& fact);
  static bool agrees(const Fact& fact);

  std::vector<Fact> facts_;
};

}  // namespace fuseline::python
