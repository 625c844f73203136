#include <llvm/Object/ArchiveWriter.h>
#include <llvm/Support/Path.h>
#include <llvm/Support/raw_ostream.h>

#include "codegen/archive.h"
#include "fuseline/support/error.h"

namespace fuseline::codegen {

std::string make_archive(const std::vector<std::string>& paths) {
  std::vector<llvm::NewArchiveMember> members;
  for (const std::string& path : paths) {
    auto member = llvm::NewArchiveMember::getFile(path, /*Deterministic=*/true);
    if (!member)
      fail<ExecutionError>("cannot read {}: {}", path, llvm::toString(member.takeError()));
    member->MemberName = llvm::sys::path::filename(path);
    members.push_back(std::move(*member));
  }

  std::string bytes;
  llvm::raw_string_ostream stream(bytes);
  if (llvm::Error error = llvm::writeArchiveToStream(
          stream, members, llvm::SymtabWritingMode::NormalSymtab, llvm::object::Archive::K_GNU,
          /*Deterministic=*/true, /*Thin=*/false))
    fail<ExecutionError>("cannot make a static library: {}", llvm::toString(std::move(error)));
  return bytes;
}

}  // namespace fuseline::codegen
