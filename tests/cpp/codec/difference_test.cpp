#include <gtest/gtest.h>

#include <cfenv>
#include <set>

#include "codec/difference_kernels.h"
#include "codec/differences.h"
#include "codec/plain_floor.h"

namespace tidemill::codec::testing {
namespace {

bool decodes_back(DifferenceDecoder& decoder, ConstBytes chunk, const TilePair& pair) {
  TestTile restored = pair.tile.blank();
  return decoder.try_decode(chunk, restored.shape, pair.base_bytes(), restored.bytes.data(),
                            restored.stride) &&
         restored.bytes == pair.tile.bytes;
}

bool decodes_in_place(DifferenceDecoder& decoder, ConstBytes chunk, const TilePair& pair) {
  TestTile tile = pair.tile;
  copy_rows({pair.base.bytes.data(), tile.shape.row_bytes(), tile.shape.rows, pair.base.stride},
            tile.bytes.data(), tile.stride);
  decoder.decode(chunk, tile.shape, {tile.bytes.data(), tile.stride}, tile.bytes.data(), tile.stride);
  return tile.bytes == pair.tile.bytes;
}

enum class Form : uint8_t { kDeclined, kUnchanged, kStoredList, kCodedList, kWhole };

Form form_of(const Chunk& chunk) {
  if (chunk.empty()) return Form::kDeclined;
  const auto changes = load<uint32_t>(&chunk[kChunkHeaderBytes]);
  if (changes == 0 || changes == kEveryWord) return changes == 0 ? Form::kUnchanged : Form::kWhole;
  return changes <= kMaxStoredWords ? Form::kStoredList : Form::kCodedList;
}

TilePair drifting(DType dtype) {
  return make_pair(make_tile(Kind::kScaled, {dtype, 30, 300}), Change::kDriftAndJumps);
}

TEST(Difference, EveryInstructionSetWritesAndReadsTheReferencesBytes) {
  std::vector<TilePair> pairs;
  pairs.reserve(156);
  for (uint64_t seed = 0; seed < 154; ++seed)
    pairs.push_back(random_pair(seed, seed % 13 == 0 ? 40'000 : seed % 5 == 0 ? 100 : 3'000));
  pairs.push_back(make_pair(make_tile(Kind::kPlain, {DType::kFloat8E8M0FNU, 900, 1}, 1), Change::kDrift));
  pairs.push_back(make_pair(make_tile(Kind::kPlain, {DType::kFloat32, 64, 1024}, 64), Change::kScattered));
  // Rows of whole groups, whose checksum the kernels sum, and rows that only add up to whole groups.
  for (const DType dtype : {DType::kUInt8, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    pairs.push_back(make_pair(make_tile(Kind::kScaled, {dtype, 5, 640}, 8), Change::kDriftAndJumps));
    pairs.push_back(make_pair(make_tile(Kind::kScaled, {dtype, 64, 33}), Change::kDriftAndJumps));
  }
  std::vector<Chunk> expected;
  std::set<Form> forms;
  {
    const InstructionSet scalar("scalar");
    for (const TilePair& pair : pairs) forms.insert(form_of(expected.emplace_back(encode_difference(pair))));
  }
  EXPECT_EQ(forms.size(), 5);

  for (const std::string& name : instruction_sets()) {
    const InstructionSet chosen(name);
    ASSERT_EQ(&best_difference_kernels(2) == &scalar_difference_kernels(2), name == "scalar");
    // Reused, so that nothing left from one tile may reach the next.
    DifferenceEncoder encoder;
    DifferenceDecoder decoder;
    for (size_t i = 0; i < pairs.size(); ++i) {
      ASSERT_TRUE(encode_difference(encoder, pairs[i]) == expected[i]) << name << ", pair " << i;
      if (expected[i].empty()) continue;
      const TestTile& tile = pairs[i].tile;
      ASSERT_EQ(content_checksum(expected[i]), content_checksum(tile.shape, tile.bytes.data(), tile.stride));
      ASSERT_TRUE(decodes_back(decoder, expected[i], pairs[i])) << name << ", pair " << i;
      ASSERT_TRUE(decodes_in_place(decoder, expected[i], pairs[i])) << name << ", pair " << i;
    }
  }
}

TEST(Difference, DifferencesAtEveryPowerOfTwoSurviveEveryRoundingMode) {
  TilePair pair = make_pair(make_tile(Kind::kWild, {DType::kFloat32, 1, 4096}), Change::kNone);
  for (uint32_t i = 0; i < 4096; ++i) {
    const uint32_t step = ((2 + i / 32 % 2) << i % 32 >> 1) + i / 64 % 3 - 1;
    store(&pair.tile.bytes[4 * i],
          load<uint32_t>(&pair.base.bytes[4 * i]) + (i / 192 % 2 == 0 ? step : -step));
  }
  const Chunk expected = [&] {
    const InstructionSet scalar("scalar");
    return encode_difference(pair);
  }();
  ASSERT_EQ(form_of(expected), Form::kWhole);
  DifferenceDecoder decoder;
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST}) {
    std::fesetround(mode);
    EXPECT_TRUE(encode_difference(pair) == expected);
    EXPECT_TRUE(decodes_back(decoder, expected, pair));
  }
}

TEST(Difference, AnUnchangedTileTakesTwentyBytes) {
  const TilePair pair = make_pair(make_tile(Kind::kNoise, {DType::kFloat32, 64, 100}, 8), Change::kNone);
  const Chunk chunk = encode_difference(pair);
  EXPECT_EQ(chunk.size(), 20);
  EXPECT_TRUE(is_difference(chunk));
  EXPECT_FALSE(is_difference(encode(pair.tile)));
  EXPECT_EQ(content_checksum(chunk), content_checksum(encode(pair.tile)));
}

TEST(Difference, AChunkIsAlwaysUnderTheLimit) {
  for (uint64_t seed = 0; seed < 2 * uint64_t{kChanges}; ++seed) {
    const TilePair pair = random_pair(seed, 3'000);
    const size_t size = encode_difference(pair).size();
    for (const size_t limit : {size_t{0}, size_t{16}, size / 2, size})
      EXPECT_TRUE(encode_difference(pair, limit).empty()) << seed;
    EXPECT_EQ(encode_difference(pair, size + size / 16 + 1).size(), size) << seed;
  }
}

TEST(Difference, ABaseThatIsWrongInOneBitIsNotTakenForDamage) {
  DifferenceDecoder decoder;
  for (const Change change : {Change::kNone, Change::kScattered, Change::kDrift}) {
    for (const int bit : {0, 9, 15}) {
      TilePair pair = make_pair(make_tile(Kind::kScaled, {DType::kBFloat16, 30, 1000}), change);
      const Chunk chunk = encode_difference(pair);
      pair.base.bytes[1000 + bit / 8] ^= std::byte{1} << bit % 8;
      TestTile out = pair.tile;
      EXPECT_FALSE(decoder.try_decode(chunk, out.shape, pair.base_bytes(), out.bytes.data(), out.stride));
      EXPECT_THROW(decodes_in_place(decoder, chunk, pair), CorruptionError);
    }
  }
}

TEST(Difference, DamageIsReportedAsDamage) {
  const TilePair pair = drifting(DType::kFloat32);
  const Chunk chunk = encode_difference(pair);
  DifferenceDecoder decoder;
  for (size_t at = 0; at < chunk.size(); at += 1 + at / 8) {
    Chunk damaged = chunk;
    damaged[at] ^= std::byte{4};
    EXPECT_THROW(decodes_back(decoder, damaged, pair), CorruptionError) << at;
    EXPECT_THROW(decodes_back(decoder, ConstBytes(chunk).first(at), pair), CorruptionError) << at;
  }
}

TEST(Difference, AMalformedChunkWithAGoodChecksumNeverGivesWrongValues) {
  std::mt19937_64 random(1);
  size_t refused = 0;
  for (const std::string& name : instruction_sets()) {
    const InstructionSet chosen(name);
    DifferenceDecoder decoder;
    for (uint64_t seed = 0; seed < 28; ++seed) {
      const TilePair pair = random_pair(seed, 2'000);
      const Chunk chunk = encode_difference(pair);
      for (int round = 0; round < 12 && !chunk.empty(); ++round) {
        try {
          EXPECT_TRUE(decodes_in_place(decoder, mangle(chunk, random), pair));
        } catch (const Error&) {
          ++refused;
        }
      }
    }
  }
  EXPECT_GT(refused, 200);
}

TEST(Difference, ABlobUpdatesItsBaseInPlace) {
  TilePair pair = drifting(DType::kFloat32);
  const TensorView tensor{pair.tile.bytes.data(), DType::kFloat32, {30, 300}};
  const TensorView base{pair.base.bytes.data(), tensor.dtype, tensor.shape};
  Chunk blob(compress_bound(tensor));
  blob.resize(compress_with_base(tensor, base, blob));
  ASSERT_TRUE(BlobReader(blob).needs_base);
  EXPECT_THROW(decompress_with_base(blob, base, {&pair.base.bytes[4], tensor.dtype, tensor.shape}), Error);
  decompress_with_base(blob, base, base);
  EXPECT_TRUE(pair.base.bytes == pair.tile.bytes);
}

TEST(Difference, NoPlainChunkIsUnderItsFloor) {
  size_t certain = 0;
  size_t estimated = 0;
  for (const Codec codec : {Codec::kAuto, Codec::kAns, Codec::kNone}) {
    PlainFloor floors(codec);
    for (uint64_t seed = 0; seed < 110; ++seed) {
      const TestTile tile = random_tile(seed, 9'000);
      const TileBytes values{tile.bytes.data(), tile.stride};
      const size_t low = floors.find(tile.shape, values, 0);
      const size_t high = floors.find(tile.shape, values, low);
      EXPECT_LE(std::max(low, high), encode(tile, {codec}).size()) << seed;
      certain += codec == Codec::kAuto && low > 0 ? 1 : 0;
      estimated += high > low ? 1 : 0;
    }
  }
  EXPECT_GT(certain, 20);
  EXPECT_GT(estimated, 10);
}

TEST(Difference, ThePlainDecoderSaysThatItNeedsABase) {
  TilePair pair = drifting(DType::kBFloat16);
  try {
    Decoder().decode(encode_difference(pair), pair.tile.shape, pair.tile.bytes.data(), pair.tile.stride);
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("difference from a base"), std::string::npos);
  }
}

}  // namespace
}  // namespace tidemill::codec::testing
