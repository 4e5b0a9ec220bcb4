// DeviceCodec on the CPU device: with the host codec, and with the CUDA kernels' own source under emulation.
#include "codec/device_codec.h"

#include <gtest/gtest.h>
#include <zstd.h>

#include <deque>

#include "codec/batch/backend.h"
#include "codec/device_blob.h"
#include "codec/emulated_cuda.h"
#include "codec/tiles.h"

// After the emulation, which defines CUDA's words.
#include "codec/cuda/decode.cuh"
#include "codec/cuda/encode.cuh"
#include "codec/cuda/move.cuh"

namespace tidemill::codec::testing {
namespace {

// Gives a block buffers of exactly the promised sizes, so that AddressSanitizer sees any access past them.
class ExactBuffers {
 public:
  explicit ExactBuffers(Job& job) {
    replace(job.copy, job.grid.bytes());
    replace(job.chunk, job.grid.bytes() + kMaxChunkOverhead);
    // When decoding, `spare` holds only an inflated frame.
    if (!job.only_checksum)
      replace(job.spare, job.copy != nullptr ? spare_bytes(job.grid) : job.grid.bytes());
  }
  ExactBuffers(const ExactBuffers&) = delete;
  ~ExactBuffers() {
    for (Buffer& buffer : buffers_) std::ranges::copy(buffer.exact, *buffer.field = buffer.home);
  }

 private:
  struct Buffer {
    std::byte** field;
    std::byte* home;
    Chunk exact;
  };

  void replace(std::byte*& field, size_t size) {
    if (field != nullptr)
      field = buffers_.emplace_back(Buffer{&field, field, {field, field + size}}).exact.data();
  }

  std::deque<Buffer> buffers_;
};

template <typename Memory, typename Body>
void run_blocks(std::span<Job> jobs, bool backwards, const Body& body) {
  std::deque<ExactBuffers> buffers;
  std::vector<std::unique_ptr<Memory>> shared;
  for (Job& job : jobs) {
    buffers.emplace_back(job);
    // Shared memory starts as rubbish.
    std::memset(static_cast<void*>(shared.emplace_back(new Memory).get()), 0xA7, sizeof(Memory));
  }
  emulation::launch(jobs.size(), cuda::kThreads, backwards,
                    [&] { body(jobs[blockIdx.x], *shared[blockIdx.x]); });
}

Backend emulated(bool backwards = false, bool self_check = false) {
  Backend backend;
  backend.trust->kernels = self_check ? Trust::kUnchecked : Trust::kSound;
  backend.resident_tiles = 100;
  backend.launch = [=](Kernel kernel, std::span<Job> jobs, device::Stream& stream) {
    stream.synchronize();
    if (kernel == Kernel::kGather || kernel == Kernel::kPack) {
      unsigned long long offset = 99;
      return emulation::launch(jobs.size(), cuda::kThreads, backwards, [&] {
        kernel == Kernel::kPack ? cuda::pack_job(jobs.data(), blockIdx.x, offset)
                                : cuda::gather_job(jobs[blockIdx.x]);
      });
    }
    if (kernel == Kernel::kEncode) return run_blocks<cuda::EncodeMemory>(jobs, backwards, cuda::encode_job);
    if (kernel == Kernel::kAdoptFrame) return run_blocks<cuda::Totals>(jobs, backwards, cuda::adopt_frame);
    run_blocks<cuda::DecodeMemory>(jobs, backwards, [&](Job& job, cuda::DecodeMemory& memory) {
      cuda::decode_job(job, kernel == Kernel::kCheck, memory);
    });
  };
  return backend;
}

// Stands in for nvCOMP with libzstd, behind the same calls. It wants a megabyte of temporary space a chunk.
struct FakeNvcomp {
  static inline int compressed = 0;
  static inline int inflated = 0;

  static int temp(size_t chunks, size_t, NvcompApi::Options, size_t* bytes, size_t, void*) {
    *bytes = chunks << 20;
    return 0;
  }
  static int bound(size_t bytes, NvcompApi::Options, size_t* bound) {
    *bound = ZSTD_compressBound(bytes);
    return 0;
  }
  static int compress(const void* const* from, const size_t* from_bytes, size_t, size_t chunks, void* temp,
                      size_t temp_bytes, void* const* to, size_t* written, NvcompApi::Options, int* statuses,
                      void*) {
    std::memset(temp, 0xDD, temp_bytes);
    for (size_t i = 0; i < chunks; ++i, ++compressed) {
      written[i] = ZSTD_compress(to[i], ZSTD_compressBound(from_bytes[i]), from[i], from_bytes[i], 1);
      statuses[i] = static_cast<int>(ZSTD_isError(written[i]));
    }
    return 0;
  }
  static int decompress(const void* const* from, const size_t* from_bytes, const size_t* to_bytes,
                        size_t* written, size_t chunks, void* temp, size_t temp_bytes, void* const* to,
                        NvcompApi::Options, int* statuses, void*) {
    std::memset(temp, 0xDD, temp_bytes);
    for (size_t i = 0; i < chunks; ++i, ++inflated) {
      EXPECT_EQ((reinterpret_cast<uintptr_t>(from[i]) | reinterpret_cast<uintptr_t>(to[i])) % 8, 0);
      written[i] = ZSTD_decompress(to[i], to_bytes[i], from[i], from_bytes[i]);
      statuses[i] = static_cast<int>(ZSTD_isError(written[i]));
    }
    return 0;
  }
};
constexpr NvcompApi kFakeNvcomp{FakeNvcomp::bound, FakeNvcomp::temp, FakeNvcomp::temp, FakeNvcomp::compress,
                                FakeNvcomp::decompress};

// On the CPU device any memory will do for tiles.
class OnDevice : public ::testing::Test {
 protected:
  void open(Backend backend, Codec codec = Codec::kAuto, bool verify = true) {
    options_ = {codec};
    codec_.reset();
    stream_.reset();
    device_ = device::open_cpu();
    stream_ = device_->make_stream();
    codec_.emplace(*device_, *stream_, std::move(backend),
                   DeviceCodecOptions{options_, kMinDeviceScratch, {}, verify});
  }

  static std::vector<TileView> views(std::vector<TestTile>& tiles) {
    std::vector<TileView> result(tiles.size());
    std::transform(tiles.begin(), tiles.end(), result.begin(), std::mem_fn(&TestTile::view));
    return result;
  }

  // The CPU device's outputs can be read where they are.
  void expect_the_hosts_chunks(std::vector<TestTile> tiles) {
    std::vector<EncodeTask> tasks;
    for (const TileView& tile : views(tiles)) tasks.push_back({tile});
    for (size_t done = 0; done < tasks.size() && codec_->trusted(); ++batches_) {
      const size_t slot = batches_ % DeviceCodec::kSlots;
      codec_->start(slot, std::span(tasks).subspan(done));
      for (const Output& output : codec_->finish(slot)) {
        const ChunkShape shape = tasks[done].tile.shape;
        Chunk chunk(output.bytes.begin(), output.bytes.end());
        if (output.form == Form::kValues) {
          ++left_to_host_;
          chunk.resize(shape.bytes() + kMaxChunkOverhead);
          chunk.resize(Encoder(options_).encode(shape, output.bytes.data(), shape.row_bytes(), chunk));
        }
        EXPECT_TRUE(arrived_whole(chunk, output.form, output.checksum)) << "tile " << done;
        const InstructionSet scalar("scalar");
        EXPECT_TRUE(chunk == encode(tiles[done], options_)) << "tile " << done;
        ++done;
      }
    }
  }

  void expect_decoded(const std::vector<TestTile>& tiles, const std::vector<Chunk>& chunks) {
    std::vector<TestTile> restored(tiles.size());
    std::transform(tiles.begin(), tiles.end(), restored.begin(), std::mem_fn(&TestTile::blank));
    codec_->decode(std::vector<ConstBytes>(chunks.begin(), chunks.end()), views(restored));
    for (size_t i = 0; i < tiles.size(); ++i)
      EXPECT_TRUE(restored[i].bytes == tiles[i].bytes) << "tile " << i;
  }

  // Both directions agree with the host, whatever goes wrong on the way. Returns the warnings.
  std::string round_trip(const std::vector<TestTile>& tiles) {
    expect_the_hosts_chunks(tiles);
    std::vector<Chunk> chunks(tiles.size());
    for (size_t i = 0; i < tiles.size(); ++i) chunks[i] = encode(tiles[i], options_);
    expect_decoded(tiles, chunks);
    std::string warnings;
    for (const std::string& warning : device_->take_warnings()) warnings += warning;
    return warnings;
  }

  static std::vector<TestTile> random_tiles(uint64_t first, uint64_t end, uint32_t values = 3'000) {
    std::vector<TestTile> tiles;
    for (uint64_t seed = first; seed < end; ++seed) tiles.push_back(random_tile(seed, values));
    return tiles;
  }

  // The host codec as a device's kernels, with a fault after each launch of one of them.
  static Backend faulty(Kernel broken, const std::function<void(Job&)>& fault) {
    Backend backend = cpu_backend({Codec::kAns});
    backend.launch = [=, sound = backend.launch](Kernel kernel, std::span<Job> jobs, device::Stream& stream) {
      sound(kernel, jobs, stream);
      if (kernel == broken) fault(jobs.back());
    };
    return backend;
  }

  std::shared_ptr<device::Device> device_;
  std::unique_ptr<device::Stream> stream_;
  CodecOptions options_;
  std::optional<DeviceCodec> codec_;
  int batches_ = 0;
  int left_to_host_ = 0;
};

TEST_F(OnDevice, KernelsGiveTheReferencesBytesInEitherThreadOrder) {
  for (const bool backwards : {false, true}) {
    open(emulated(backwards), backwards ? Codec::kAns : Codec::kAuto, false);
    EXPECT_EQ(round_trip(random_tiles(backwards ? 55 : 0, backwards ? 110 : 55)), "");
    // With auto, the kernels leave the host those tiles that zstd may suit.
    EXPECT_EQ(std::exchange(left_to_host_, 0) == 0, backwards);
  }
}

TEST_F(OnDevice, KernelsTakeExtremeShapes) {
  open(emulated(true), Codec::kAns, false);
  std::vector<TestTile> tiles = extreme_tiles();
  tiles.push_back(misleading_tile());
  EXPECT_EQ(round_trip(tiles), "");
}

TEST_F(OnDevice, KernelsPassTheSelfCheckAndTheirOwnVerification) {
  open(emulated(false, true));
  EXPECT_EQ(round_trip(random_tiles(0, 10)), "");
  open(emulated(), Codec::kNone);
  EXPECT_EQ(round_trip(random_tiles(8, 10)), "");
}

TEST_F(OnDevice, KernelsRefuseWhatTheHostRefuses) {
  open(emulated(), Codec::kAns);
  std::mt19937_64 random(2);
  int refused = 0;
  for (const TestTile& tile : random_tiles(0, 60, 2'000)) {
    try {
      expect_decoded({tile}, {mangle(encode(tile, options_), random)});
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 55);
  EXPECT_TRUE(device_->take_warnings().empty());
}

TEST_F(OnDevice, ZstdGoesThroughNvcompWhereItIsAndOnlyAfterTheChecksum) {
  open(emulated(), Codec::kZstd);
  const std::vector<TestTile> tiles = random_tiles(3, 10);
  EXPECT_EQ(round_trip(tiles), "");

  Backend backend = emulated();
  backend.nvcomp = &kFakeNvcomp;
  EXPECT_EQ(std::exchange(left_to_host_, 0), tiles.size());
  open(backend, Codec::kZstd);
  FakeNvcomp::compressed = FakeNvcomp::inflated = 0;
  EXPECT_EQ(round_trip(tiles), "");
  EXPECT_EQ(FakeNvcomp::compressed, tiles.size());
  EXPECT_EQ(left_to_host_, 0);
  const auto is_framed = [&](const TestTile& tile) {
    return method_of(encode(tile, options_)) == Method::kZstd;
  };
  EXPECT_EQ(std::exchange(FakeNvcomp::inflated, 0), 2 * std::count_if(tiles.begin(), tiles.end(), is_framed));

  ASSERT_TRUE(is_framed(tiles[4]));
  Chunk damaged = encode(tiles[4], options_);
  damaged.back() ^= std::byte{1};
  EXPECT_THROW(expect_decoded({tiles[4]}, {damaged}), CorruptionError);
  EXPECT_EQ(FakeNvcomp::inflated, 0);
}

TEST_F(OnDevice, AnNvcompThatDoesNotWorkIsDroppedAndTheKernelsStay) {
  NvcompApi broken = kFakeNvcomp;
  broken.frame_bound = [](size_t, NvcompApi::Options, size_t*) { return 1000; };
  Backend backend = emulated();
  backend.nvcomp = &broken;
  open(backend, Codec::kZstd);
  EXPECT_NE(round_trip(random_tiles(3, 5)).find("nvCOMP does not work"), std::string::npos);
  EXPECT_TRUE(codec_->trusted());
}

TEST_F(OnDevice, KernelsGatherAStridedTileAndGiveAChecksumAlone) {
  for (const Backend& backend : {emulated(), cpu_backend({Codec::kAns})}) {
    open(backend, Codec::kAns);
    // The right half of a transposed 40 x 30 matrix, of elements that are two values each.
    std::vector<uint64_t> matrix(40 * 30);
    std::vector<uint64_t> half(30 * 20);
    for (size_t i = 0; i < matrix.size(); ++i) matrix[i] = checksum_term(0, i) & 0x3F8000FF3F8000FF;
    for (size_t i = 0; i < half.size(); ++i) half[i] = matrix[(20 + i % 20) * 30 + i / 20];
    const TileView tile{{DType::kComplex64, 30, 20}, reinterpret_cast<std::byte*>(half.data()), 20 * 8};
    const Gather gather{reinterpret_cast<std::byte*>(matrix.data()), 20, 40, 20, 8, 2, {30, 40}, {1, 30}};
    const std::vector<EncodeTask> tasks{
        {tile, {}, true}, {{tile.shape}, gather}, {{tile.shape}, gather, true}};

    ASSERT_EQ(codec_->start(1, tasks), 3);
    const std::vector<Output> outputs = codec_->finish(1);
    for (const Output& output : outputs)
      EXPECT_EQ(output.checksum, content_checksum(tile.shape, tile.data, tile.stride));
    EXPECT_EQ(outputs[0].bytes.size() + outputs[2].bytes.size(), 0);
    Chunk expected(tile.shape.bytes() + kMaxChunkOverhead);
    expected.resize(Encoder(options_).encode(tile.shape, tile.data, tile.stride, expected));
    EXPECT_TRUE(std::ranges::equal(outputs[1].bytes, expected));
  }
}

TEST_F(OnDevice, DamageAfterTheDevicesOwnCheckIsAnError) {
  open(faulty(Kernel::kPack, [](Job& job) { job.spare[100] ^= std::byte{1}; }), Codec::kAns);
  TestTile values = make_tile(Kind::kScaled, {DType::kFloat32, 16, 256});
  const TensorView tensor{values.bytes.data(), DType::kFloat32, {16, 256}};
  Chunk blob(compress_bound(tensor));
  EXPECT_THROW(compress(*codec_, tensor, blob, 1), Error);
}

TEST_F(OnDevice, AFaultyDeviceGetsAWarningAndTheHostCodec) {
  const auto flip = [](Job& job) { job.chunk[job.chunk_bytes - 1] ^= std::byte{1}; };
  const std::vector<TestTile> tiles = random_tiles(0, 4);
  open(faulty(Kernel::kEncode, flip), Codec::kAns);
  EXPECT_NE(round_trip(tiles).find("does not decode"), std::string::npos);
  EXPECT_EQ(round_trip(tiles), "");

  Backend unchecked = faulty(Kernel::kEncode, flip);
  unchecked.trust->kernels = Trust::kUnchecked;
  open(unchecked, Codec::kAns, false);
  EXPECT_NE(round_trip(tiles).find("self-check"), std::string::npos);

  open(faulty(Kernel::kDecode, [](Job& job) { job.tile[0] ^= std::byte{1}, job.intact = false; }),
       Codec::kAns);
  EXPECT_NE(round_trip(tiles).find("intact chunk"), std::string::npos);

  open(Backend(), Codec::kAns);
  EXPECT_NE(round_trip(tiles).find("cannot run"), std::string::npos);
}

TEST_F(OnDevice, ScratchIsBoundedAndBatchesFitIt) {
  open(cpu_backend({}));
  EXPECT_EQ(round_trip(std::vector(6, make_tile(Kind::kScaled, {DType::kFloat32, 100, 1024}))), "");
  EXPECT_EQ(std::exchange(batches_, 0), 2);

  Backend narrow = cpu_backend({});
  narrow.resident_tiles = 2;
  open(narrow);
  EXPECT_EQ(round_trip(std::vector(6, make_tile(Kind::kScaled, {DType::kFloat32, 100, 1024}))), "");
  EXPECT_EQ(batches_, 3);

  const auto small = device::open_cpu({.memory_limit = kMinDeviceScratch - 1});
  EXPECT_THROW(DeviceCodec(*small, *small->make_stream(), narrow, {}), device::OutOfMemory);
}

TEST_F(OnDevice, BlobsAreTheHostsBlobs) {
  open(cpu_backend({}));
  TestTile values = make_tile(Kind::kScaled, {DType::kFloat32, 128, 2048});
  values.bytes.insert(values.bytes.end(), values.bytes.size(), std::byte{0});
  const TensorView tensor{values.bytes.data(), DType::kFloat32, {256, 2048}};
  Chunk expected(compress_bound(tensor));
  Chunk blob = expected;
  expected.resize(tidemill::compress(tensor, expected, {}, 2));
  blob.resize(compress(*codec_, tensor, blob, 2));
  EXPECT_TRUE(blob == expected);

  Chunk restored(values.bytes.size());
  decompress(*codec_, blob, {restored.data(), tensor.dtype, tensor.shape});
  EXPECT_TRUE(restored == values.bytes);
}

}  // namespace
}  // namespace tidemill::codec::testing
