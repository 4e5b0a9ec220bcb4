#include "codec/chunk.h"

#include <gtest/gtest.h>

#include <cfenv>
#include <set>
#include <tuple>

#include "codec/tiles.h"

namespace tidemill::codec::testing {
namespace {

bool decodes_back(Decoder& decoder, ConstBytes chunk, const TestTile& tile) {
  TestTile restored = tile.blank();
  decoder.decode(chunk, tile.shape, restored.bytes.data(), tile.stride);
  return restored.bytes == tile.bytes;
}

bool decodes_back(ConstBytes chunk, const TestTile& tile) {
  Decoder decoder;
  return decodes_back(decoder, chunk, tile);
}

TEST(Chunk, EveryInstructionSetWritesAndReadsTheReferencesBytes) {
  std::vector<TestTile> tiles = extreme_tiles();
  for (uint64_t seed = 0; seed < 220; ++seed)
    tiles.push_back(random_tile(seed, seed % 13 == 0 ? 50'000 : 5'000));
  // Short rows that take the single pass, and rows that leave it a few values each.
  for (const Kind kind : {Kind::kScaled, Kind::kZeroRows, Kind::kShortMantissa, Kind::kWild}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      tiles.push_back(make_tile(kind, {dtype, 40, 64}, 4));
      tiles.push_back(make_tile(kind, {dtype, 18, 260}));
    }
  }
  std::vector<Chunk> expected;
  {
    const InstructionSet scalar("scalar");
    ASSERT_EQ(&best_kernels(), &scalar_kernels());
    for (const TestTile& tile : tiles) expected.push_back(encode(tile));
  }
  for (const std::string& name : instruction_sets()) {
    const InstructionSet chosen(name);
    // Reused, so that nothing left from one tile may reach the next.
    Encoder encoder({});
    Decoder decoder;
    for (size_t i = 0; i < tiles.size(); ++i) {
      // One byte in, since a chunk needs no alignment.
      Chunk room(1 + tiles[i].shape.bytes() + kMaxChunkOverhead);
      Bytes chunk = Bytes(room).subspan(1);
      chunk = chunk.first(encoder.encode(tiles[i].shape, tiles[i].bytes.data(), tiles[i].stride, chunk));
      ASSERT_TRUE(Chunk(chunk.begin(), chunk.end()) == expected[i]) << name << ", tile " << i;
      ASSERT_TRUE(decodes_back(decoder, i % 2 == 0 ? chunk : expected[i], tiles[i]))
          << name << ", tile " << i;
    }
  }

  std::set<Method> methods;
  std::set<int> flags;
  std::set<bool> few_symbols;
  for (const Chunk& chunk : expected) {
    methods.insert(method_of(chunk));
    if (method_of(chunk) != Method::kAns) continue;
    const auto header = load<AnsHeader>(&chunk[kChunkHeaderBytes]);
    flags.insert(header.flags);
    few_symbols.insert(header.symbols() <= kFewSymbols);
  }
  EXPECT_EQ(methods.size(), 4);
  EXPECT_EQ(flags, (std::set{0, 1, 2, 3, 6, 7}));
  EXPECT_EQ(few_symbols.size(), 2);
}

// Tiles reach only a few masks, whereas the fast kernels choose their path by the mask.
TEST(Kernels, EveryInstructionSetPacksAndUnpacksAnyPlanes) {
  constexpr size_t kGroups = 3;
  std::mt19937_64 random(1);
  std::vector<uint16_t> limbs(kGroups * kLanes + kOverrun);
  std::generate(limbs.begin(), limbs.end(), random);
  for (uint32_t trial = 0; trial < 300; ++trial) {
    const uint32_t mask = trial < 256 ? trial % 128 | trial / 128 << 15 : random() % 0xFFFF;
    Chunk expected(4 * kGroups * count_ones(mask));
    scalar_kernels().pack(limbs.data(), kGroups, mask, expected.data());
    for (const std::string& name : instruction_sets()) {
      const InstructionSet chosen(name);
      Chunk planes(expected.size());
      best_kernels().pack(limbs.data(), kGroups, mask, planes.data());
      ASSERT_TRUE(planes == expected) << name << ", mask " << mask;
      std::vector<uint16_t> back(limbs.size(), 0xFFFF);
      best_kernels().unpack(planes.data(), kGroups, mask, back.data());
      for (size_t i = 0; i < kGroups * kLanes; ++i)
        ASSERT_EQ(back[i], limbs[i] & mask) << name << ", mask " << mask;
    }
  }
}

TEST(Kernels, AScanFindsWhatTheSeparatePassesDo) {
  const AnsHeader header{
      .plain = 0, .base = 0, .limb = 0, .shift = 5, .bits = 10, .window = 0, .flags = 0, .reserved = 0};
  const Kernels& reference = scalar_kernels();
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (const uint32_t count : {1, 32, 77, 5003}) {
      // The largest keys, for long enough to overflow a narrow sum, and then some of every kind.
      TestTile tile = make_tile(Kind::kSparse, {dtype, 1, count});
      std::fill_n(tile.bytes.begin(), tile.bytes.size() * 2 / 3, std::byte{0xFF});
      const std::byte* values = tile.bytes.data();
      const uint32_t width = element_size(dtype);
      std::vector<uint16_t> expected_heads(count + kOverrun);
      Chunk expected_low(2 * size_t{count});
      reference.split(values, count, width, width / 2 - 1,
                      reinterpret_cast<std::byte*>(expected_heads.data()));
      if (width == 4) reference.split(values, count, width, 0, expected_low.data());
      const Digest digest = reference.digest({values, tile.bytes.size()});
      const KeySum keys = reference.sum_keys(expected_heads.data(), count, header);

      for (const std::string& name : instruction_sets()) {
        const InstructionSet chosen(name);
        std::vector<uint16_t> heads(expected_heads.size());
        Chunk low(expected_low.size());
        const Scan found =
            best_kernels().scan(values, count, 0, 0, header, heads.data(), width == 4 ? low.data() : nullptr);
        EXPECT_EQ(
            std::tuple(mix(tile.bytes.size()) + found.terms, found.used, found.keys.sum, found.keys.nonzero),
            std::tuple(digest.checksum, digest.used, keys.sum, keys.nonzero))
            << name << ", " << count;
        EXPECT_TRUE(std::equal(heads.begin(), heads.begin() + count, expected_heads.begin()) &&
                    low == expected_low)
            << name << ", " << count;
      }
    }
  }
}

TEST(Chunk, TheBytesDoNotDependOnTheRoundingMode) {
  const TestTile tile = make_tile(Kind::kScaled, {DType::kBFloat16, 100, 500});
  const Chunk expected = encode(tile);
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    std::fesetround(mode);
    EXPECT_TRUE(encode(tile) == expected);
    std::fesetround(FE_TONEAREST);
  }
}

TEST(Chunk, EachCodecKeepsToItsMethods) {
  const TestTile tile = make_tile(Kind::kRepeats, {DType::kFloat32, 16, 512}, 8);
  const std::pair<Codec, Method> cases[] = {{Codec::kAuto, Method::kZstd},
                                            {Codec::kAns, Method::kAns},
                                            {Codec::kZstd, Method::kZstd},
                                            {Codec::kNone, Method::kRaw}};
  for (const auto& [codec, method] : cases) {
    const Chunk chunk = encode(tile, {codec});
    EXPECT_EQ(method_of(chunk), method);
    EXPECT_TRUE(decodes_back(chunk, tile));
    EXPECT_EQ(content_checksum(chunk), content_checksum(tile.shape, tile.bytes.data(), tile.stride));
  }
}

TEST(Chunk, ATileThatFoolsTheSampleIsStoredRaw) {
  const TestTile tile = misleading_tile();
  const Chunk chunk = encode(tile, {Codec::kAns});
  EXPECT_EQ(method_of(chunk), Method::kRaw);
  EXPECT_TRUE(decodes_back(chunk, tile));
}

TEST(Chunk, EveryFlippedBitAndEveryCutIsCorruption) {
  const TestTile tile = make_tile(Kind::kZeroRows, {DType::kBFloat16, 12, 64});
  Chunk chunk = encode(tile);
  ASSERT_EQ(method_of(chunk), Method::kAns);
  for (size_t at = 0; at < chunk.size(); ++at) {
    EXPECT_THROW(decodes_back(ConstBytes(chunk).first(at), tile), CorruptionError);
    chunk[at] ^= std::byte{1} << at % 8;
    EXPECT_THROW(decodes_back(chunk, tile), CorruptionError);
    chunk[at] ^= std::byte{1} << at % 8;
  }
}

TEST(Chunk, AFaultyEncoderCannotCertifyWrongValues) {
  std::mt19937_64 random(1);
  for (const std::string& name : instruction_sets()) {
    const InstructionSet chosen(name);
    int refused = 0;
    for (uint64_t seed = 0; seed < 40; ++seed) {
      const TestTile tile = random_tile(seed, 2'000);
      const Chunk chunk = encode(tile);
      for (int trial = 0; trial < 10; ++trial) {
        try {
          EXPECT_TRUE(decodes_back(mangle(chunk, random), tile));  // The edit hit padding.
        } catch (const Error&) {
          ++refused;
        }
      }
    }
    EXPECT_GT(refused, 380);
  }
}

TEST(Chunk, AnUnknownMethodIsNotDamage) {
  const TestTile tile = make_tile(Kind::kPlain, {DType::kFloat32, 1, 4});
  Chunk chunk = encode(tile);
  chunk[8] = std::byte{9};
  reseal(chunk);
  try {
    decodes_back(chunk, tile);
    FAIL();
  } catch (const Error& error) {
    EXPECT_EQ(dynamic_cast<const CorruptionError*>(&error), nullptr);
    EXPECT_NE(std::string(error.what()).find("method 9"), std::string::npos);
  }
}

// Zeros give a weak sum no entropy to hide behind.
TEST(Checksum, TellsApartEveryPlacingOfTwoBitsAndEveryLength) {
  std::vector<uint64_t> sums;
  Chunk bytes(64);
  const auto flip = [&](size_t bit) { bytes[bit / 8] ^= std::byte{1} << bit % 8; };
  for (size_t first = 0; first < 8 * bytes.size(); ++first) {
    flip(first);
    sums.push_back(checksum(bytes));
    for (size_t second = 0; second < first; ++second) {
      flip(second);
      sums.push_back(checksum(bytes));
      flip(second);
    }
    flip(first);
  }
  for (size_t size = 0; size <= bytes.size(); ++size) sums.push_back(checksum(ConstBytes(bytes).first(size)));
  std::sort(sums.begin(), sums.end());
  EXPECT_EQ(std::adjacent_find(sums.begin(), sums.end()), sums.end());
}

TEST(Tiling, CoversATensorExactlyWithTilesThatSuitPrediction) {
  const Shape shapes[] = {
      {},          {0, 5},         {7},          {3'000'001},     {1 << 22},        {8192, 28672},
      {64, 28672}, {2, 9'000'000}, {50257, 768}, {8, 1408, 2048}, {512, 512, 3, 3}, {9'000'000, 2}};
  for (const Shape& shape : shapes) {
    for (const DType dtype : {DType::kUInt8, DType::kBFloat16, DType::kFloat32, DType::kComplex128}) {
      const Tiling tiling = Tiling::choose(dtype, shape);
      ASSERT_TRUE(tiling.fits(dtype, shape));
      uint64_t covered = 0;
      for (uint64_t i = 0; i < tiling.count(); ++i)
        covered += uint64_t{tiling.tile(i).rows} * tiling.tile(i).cols;
      EXPECT_EQ(covered, tiling.rows * tiling.cols);
      if (tiling.rows >= 64) {
        EXPECT_GE(tiling.tile_rows, 64);
      }
    }
  }
  EXPECT_EQ(1408 % Tiling::choose(DType::kFloat32, Shape{8, 1408, 2048}).tile_rows, 0);
}

TEST(Tiling, RefusesNumbersThatDoNotFit) {
  const Shape shape{1024, 1024};
  for (const Tiling tiling :
       {Tiling{1024, 1024, 0, 1}, Tiling{1024, 1024, 1024, 1024}, Tiling{1023, 1024, 1, 1},
        Tiling{0, 0, 0, 0}, Tiling{(uint64_t{1} << 54) + 1024, 1024, 1, 1}}) {
    EXPECT_FALSE(tiling.fits(DType::kFloat32, shape));
  }
}

}  // namespace
}  // namespace tidemill::codec::testing
