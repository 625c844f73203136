#pragma once

#include <map>
#include <string>

#include "formats/script/code.h"
#include "formats/script/pickle.h"
#include "formats/script/source_marks.h"

namespace fuseline::script {

/// The contents of a TorchScript archive, in either of its formats.
class Archive {
 public:
  /// `root` is the one folder of `zip`.
  Archive(ZipArchive& zip, const std::string& root);

  /// Counts some work, and while it lives a level of nesting. Both have limits, since functions may
  /// call themselves, and pickles may hold themselves.
  class Effort {
   public:
    explicit Effort(Archive& archive, size_t bytes = 0);
    Effort(const Effort&) = delete;
    Effort& operator=(const Effort&) = delete;
    ~Effort() { --archive_.depth_; }

   private:
    Archive& archive_;
  };

  ScriptCode code;
  Unpickler pickles;
  SourceMarks marks;

  /// Older versions had other meanings for a few operators.
  int64_t version = 0;

  const Pickled* module = nullptr;
  std::vector<Pickled*> constants;  ///< The code calls the first `CONSTANTS.c0`.

 private:
  int depth_ = 0;
  int64_t work_ = 0;
};

/// Fills `archive` from the format of PyTorch 1.0 to 1.2, which has its modules in `model.json`.
void read_first_format(ZipArchive& zip, const std::string& root, Archive& archive);

}  // namespace fuseline::script
