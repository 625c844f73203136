#pragma once

// The pickles of a TorchScript archive. Nothing that one names is called or looked up: the few
// functions that PyTorch uses there are known by their names, and any other is refused.

#include <deque>
#include <string>
#include <vector>

#include "formats/storages.h"
#include "fuseline/ir/datum.h"

namespace fuseline::script {

/// A value in a pickle. Containers and objects may be shared, and may even hold themselves.
struct Pickled {
  enum class Kind : uint8_t {
    kPlain,  ///< It has a `datum` without items.
    kList,
    kTuple,
    kDict,         ///< Its `items` are each key, and then that key's value.
    kObject,       ///< Of the class `name`. Its one item, if it has that, is its state.
    kMember,       ///< Of the enum `name`. Its one item is its value.
    kName,         ///< A class or a function.
    kUnsupported,  ///< A value that a graph cannot hold. `name` says of what kind it is.
  };

  /// These throw `InvalidProgram` if it is of another kind.
  const std::string& text() const;
  int64_t integer() const;
  double real() const;
  Pickled& item(size_t index) const;

  Kind kind = Kind::kPlain;
  Datum datum;
  std::string name;
  std::vector<Pickled*> items;
};

class Unpickler {
 public:
  explicit Unpickler(ZipArchive& archive) : archive_(archive), storages_(archive) {}

  /// The value in the entry `name`, whose tensors are in `folder`. It lives as long as this does.
  Pickled& read(const std::string& name, const std::string& folder = "");

  Pickled& add(Pickled value);

  /// `dtype` is its name as in `Float`.
  Pickled& add_tensor(std::string_view dtype, const std::string& entry, const Dims& sizes,
                      const Dims& strides, int64_t offset);

  /// The tensors that the pickles of the first format refer to by their numbers.
  std::vector<Pickled*> numbered_tensors;

 private:
  class Machine;

  ZipArchive& archive_;
  Storages storages_;
  std::deque<Pickled> values_;
  size_t bytes_read_ = 0;
  size_t items_ = 0;
};

}  // namespace fuseline::script
