#include "tensor/mapped_file.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdio>

#include "support/files.h"

namespace fuseline {
namespace {

TEST(MappedFile, ATensorOutlivesItsFileAndTheReleaseOfItsPages) {
  const std::string path = testing::TempDir() + "mapped" + std::to_string(getpid());
  PendingFile(path, {std::string(10'000, '\7')}).commit();
  const Tensor tensor = [&] {
    const MappedFile file(path);
    return file.tensor_at(file.bytes().data() + 100, DType::kUInt8, {9'900});
  }();
  std::remove(path.c_str());
  EXPECT_THROW(MappedFile{path}, InvalidProgram);

  EXPECT_EQ(tensor.at(9'899).integer(), 7);
  release_pages(tensor);
  EXPECT_EQ(tensor.at(9'899).integer(), 7);
}

TEST(MappedFile, OtherTensorsKeepTheirPages) {
  const Tensor tensor = Tensor::from(DType::kInt64, {10'000}, std::vector<Scalar>(10'000, 7.0));
  release_pages(tensor);
  EXPECT_EQ(tensor.at(5'000).integer(), 7);
}

}  // namespace
}  // namespace fuseline
