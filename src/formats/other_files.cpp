#include "formats/other_files.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kExport =
    "  torch.export.save(torch.export.export(model.eval(), example_inputs), \"model.pt2\")";

[[noreturn]] void refuse_weights(std::string_view what) {
  fail<Unsupported>(
      "this is {}, which holds no graph. Load it into the model in PyTorch, and export that:\n{}",
      what, kExport);
}

[[noreturn]] void refuse_arrays() {
  fail<Unsupported>(
      "this holds NumPy's arrays, not a program. An input is given as "
      "--input NAME=FILE.npy");
}

bool is_safetensors(std::string_view bytes) {
  return bytes.size() > 8 && bytes.substr(4).starts_with("\0\0\0\0{"sv);
}

}  // namespace

void refuse_other_file(std::string_view bytes) {
  if (is_safetensors(bytes)) refuse_weights("a safetensors checkpoint");
  if (bytes.size() > 1 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5)
    refuse_weights("a pickled checkpoint");
  if (bytes.starts_with("\x93NUMPY")) refuse_arrays();
  require<Unsupported>(!bytes.starts_with("version https://git-lfs"),
                       "this is a Git LFS pointer. Fetch the file itself with `git lfs pull`");
}

void refuse_other_archive(const std::vector<std::string>& names) {
  const auto has = [&](std::string_view ending) {
    return any_of(names, [&](const std::string& name) { return name.ends_with(ending); });
  };
  if (has("/data.pkl")) refuse_weights("a checkpoint from torch.save");
  if (has("serialized_exported_program.json")) refuse_pickled_export();
  if (has(".npy")) refuse_arrays();
}

void refuse_pickled_export() {
  fail<Unsupported>(
      "this archive is from an older PyTorch, which pickled the weights. Save it again with a "
      "current one:\n  torch.export.save(torch.export.load(path), \"model.pt2\")");
}

}  // namespace fuseline
