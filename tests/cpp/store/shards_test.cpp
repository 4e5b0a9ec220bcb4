#include <gtest/gtest.h>

#include <random>

#include "store/index.h"
#include "store/manifest.h"
#include "store/wire.h"

namespace tidemill::store {
namespace {

TEST(Boxes, CoverExactlyOnlyWithoutGapOrOverlap) {
  const Box whole = Box::whole({4, 6});
  EXPECT_TRUE(covers_exactly(whole, {{{{0, 0}, {4, 2}}, {{0, 2}, {1, 4}}, {{1, 2}, {3, 4}}}}));
  EXPECT_FALSE(covers_exactly(whole, {{{{0, 0}, {2, 6}}, {{1, 0}, {2, 6}}}}));  // The right volume.
  EXPECT_FALSE(covers_exactly(whole, {}));
  EXPECT_TRUE(covers_exactly(Box::whole({0, 3}), {}));
}

TEST(Boxes, MapEachSharedElementOnce) {
  std::mt19937 random(1);
  const Shape global = {3, 4, 5};
  const auto pick = [&] {
    Box box = Box::whole(global);
    for (size_t d = 0; d < global.size(); ++d) {
      if (random() % 2 == 0) continue;
      box.offset[d] = random() % global[d];
      box.shape[d] = 1 + random() % (global[d] - box.offset[d]);
    }
    return box;
  };
  const auto numbers = [&](const Box& box) {
    std::vector<int64_t> all;
    for (int64_t i = 0; i < 60; ++i) {
      if (intersection(box, {{i / 20, i / 5 % 4, i % 5}, {1, 1, 1}})) all.push_back(i);
    }
    return all;
  };
  for (int round = 0; round < 500; ++round) {
    const Box from = pick();
    const Box to = pick();
    const auto source = numbers(from);
    const auto target = numbers(to);
    std::vector<int64_t> mapped;
    const auto visit = [&](uint64_t a, uint64_t b, uint64_t count) {
      for (uint64_t i = 0; i < count; ++i) {
        ASSERT_EQ(source.at(a + i), target.at(b + i));
        mapped.push_back(source[a + i]);
      }
    };
    const uint64_t split = random() % source.size();
    BoxMapping(from, to).for_each_run(0, split, visit);
    BoxMapping(from, to).for_each_run(split, source.size() - split, visit);
    const auto common = intersection(from, to);
    ASSERT_EQ(mapped, common ? numbers(*common) : std::vector<int64_t>());
  }
}

std::string report(int64_t offset, int64_t length, uint64_t digest, bool stores, int64_t step = 5) {
  const std::optional<uint64_t> entry = stores ? std::optional<uint64_t>(0) : std::nullopt;
  return encode_report({step, {100, 7}, {{"w", DType::kFloat32, {10}, {{offset}, {length}}, entry, digest}}});
}

std::string refusal(const std::vector<std::string>& reports) {
  try {
    merge_reports(reports);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(Manifest, ListsEachPieceOnceAndSurvivesEncoding) {
  const std::vector<std::string> reports = {report(0, 4, 1, false), report(4, 6, 2, true),
                                            report(0, 4, 1, true)};
  const Manifest manifest = decode_manifest(encode_manifest(merge_reports(reports)));
  EXPECT_EQ(manifest.step, 5);
  EXPECT_EQ(manifest.files.size(), 3);
  ASSERT_EQ(manifest.shared.at(0).pieces.size(), 2);
  EXPECT_EQ(manifest.shared[0].pieces[1].rank, 2);
}

TEST(Manifest, RefusesRanksThatDisagree) {
  const auto npos = std::string::npos;
  EXPECT_NE(refusal({report(0, 10, 1, true), report(0, 10, 2, false)}).find("values differ"), npos);
  EXPECT_NE(refusal({report(0, 4, 1, true), report(5, 5, 2, true)}).find("gap"), npos);
  EXPECT_NE(refusal({report(0, 10, 1, false), report(0, 10, 1, false)}).find("gap"), npos);
  EXPECT_NE(refusal({report(0, 4, 1, true), report(4, 6, 2, true, 6)}).find("same saves"), npos);
}

TEST(Index, RefusesAnUnknownFeatureByNameAndNotAsDamage) {
  WireWriter out;
  out.number(1);
  out.text("deltas");
  try {
    decode_index(out.take(), kHeaderBytes);
    FAIL();
  } catch (const CorruptionError&) {
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("\"deltas\""), std::string::npos);
  }
}

TEST(Index, RefusesCountsThatItsSizeCannotHold) {
  WireWriter out;
  out.number(0);
  out.text("");
  out.number(uint64_t{1} << 60);
  EXPECT_THROW(decode_index(out.take(), kHeaderBytes), CorruptionError);
}

}  // namespace
}  // namespace tidemill::store
