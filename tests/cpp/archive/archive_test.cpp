#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "archive/packer.h"
#include "archive/unpacker.h"
#include "base/dtype.h"
#include "support/temp_folder.h"

namespace tidemill::archive {
namespace {

store::TensorEntry entry_of(DType dtype, const Shape& shape) {
  return {"t", dtype, shape, store::Box::whole(shape), false, choose_tiling(dtype, shape), {}};
}

TEST(Batches, CoverAnyShapeInOrderWithinTheLimit) {
  std::vector<store::TensorEntry> entries;
  uint64_t total = 0;
  for (const Shape& shape : std::vector<Shape>{
           {}, {0, 4}, {7}, {4097, 28673}, {300, 250'001}, {3, 50'000'001}, {64, 1 << 20}, {8, 1408, 2048}}) {
    entries.push_back(entry_of(DType::kFloat32, shape));
    EXPECT_TRUE(entries.back().tiling.fits(DType::kFloat32, shape));
    total += byte_size(DType::kFloat32, shape);
  }
  uint64_t offset = 0;
  for (const Batch& batch : plan_batches(entries)) {
    ASSERT_EQ(batch.offset, offset);
    ASSERT_LE(batch.bytes, kMaxBandBytes);
    size_t covered = 0;
    for (const PlacedTile& tile : batch.tiles) {
      ASSERT_LE(tile.start + (tile.shape.rows - 1) * tile.stride + tile.shape.row_bytes(), batch.bytes);
      covered += tile.shape.bytes();
    }
    ASSERT_EQ(covered, batch.bytes);
    offset += batch.bytes;
  }
  EXPECT_EQ(offset, total);
}

TEST(Batches, RefuseABandPastTheLimit) {
  store::TensorEntry entry = entry_of(DType::kFloat32, {256, 1 << 20});
  entry.tiling = {256, 1 << 20, 256, 1024};
  EXPECT_THROW(plan_batches({&entry, 1}), CorruptionError);
}

TEST(Batches, FinishInOrderAndStopAtAFailure) {
  std::vector<Batch> batches(200);
  for (size_t i = 0; i < batches.size(); ++i) batches[i].offset = i;
  uint64_t finished = 0;
  const auto work = [](const Batch& batch, size_t) {
    if (batch.offset == 150) throw Error("stop");
  };
  const auto finish = [&](const Batch& batch, size_t) { EXPECT_EQ(batch.offset, finished++); };
  EXPECT_THROW(run_in_order(batches, 4, work, finish), Error);
  EXPECT_GT(finished, 140);
  EXPECT_LE(finished, 150);
}

TEST(Archive, GivesBackAFileWhoseTensorsAreUnaligned) {
  const tidemill::testing::TempFolder folder;
  const auto storage = store::local_storage();
  const std::vector<Span> spans = {{"head", DType::kUInt8, {3}},
                                   {"matrix", DType::kFloat32, {515, 2051}},
                                   {"tail", DType::kBFloat16, {9}}};
  std::string contents(3 + 515 * 2051 * 4 + 18, '\0');
  std::minstd_rand random(1);
  for (char& byte : contents) byte = static_cast<char>(random() % 61);
  store::write_whole(*storage, folder.path() / "in", contents);

  Packer packer(storage->create(folder.path() / "archive"), {}, 3);
  EXPECT_THROW(packer.add(*storage->open(folder.path() / "in"), {spans[0]}), Error);
  packer.add(*storage->open(folder.path() / "in"), spans);
  EXPECT_LT(packer.finish(""), contents.size());

  const auto reader = store::Reader::open_file(storage, folder.path() / "archive");
  Unpacker unpacker(reader->rank_file(0), 3);
  const auto out = storage->create(folder.path() / "out");
  EXPECT_THROW(unpacker.extract(1, 3, *out), CorruptionError);
  unpacker.extract(0, 3, *out);

  const auto file = storage->open(folder.path() / "out");
  ASSERT_EQ(file->size(), contents.size());
  Buffer scratch;
  EXPECT_EQ(std::memcmp(file->read(0, contents.size(), scratch).data(), contents.data(), contents.size()), 0);
}

}  // namespace
}  // namespace tidemill::archive
