#pragma once

#include <map>
#include <string>

#include "formats/script/code.h"
#include "formats/script/pickle.h"

namespace fuseline::script {

/// Finds the line of the user's own Python from which a place in an archive's code was printed.
class SourceMarks {
 public:
  SourceMarks(const ZipArchive& archive, std::string root, Unpickler& pickles)
      : archive_(archive), root_(std::move(root)), pickles_(pickles) {}

  /// As in `model.py:12`. Where the archive does not say, it is the `line` of `file` itself.
  std::string at(const SourceFile& file, uint32_t offset, int line);

 private:
  struct Table {
    const Pickled* strings = nullptr;  ///< If it is set, texts are given by their numbers in it.
    std::map<int64_t, const Pickled*> ranges;  ///< By the offset from which each holds.
  };

  const Table& table_of(const SourceFile& file);
  std::string describe(const Table& table, const Pickled& range);

  const ZipArchive& archive_;
  std::string root_;
  Unpickler& pickles_;
  std::map<const SourceFile*, Table> tables_;
  std::map<const Pickled*, std::string> marks_;
  size_t bytes_searched_ = 0;
};

}  // namespace fuseline::script
