#include "rewrite/rewrite_file.h"

#include <cstring>

#include "base/dtype.h"
#include "base/fail.h"
#include "snapshot/flush.h"
#include "snapshot/read_chunks.h"

namespace tidemill::rewrite {
namespace {

using snapshot::ChunkRead;
using store::ChunkEntry;
using store::ChunkForm;
using store::Layer;
using store::TensorEntry;

// What following a chunk to its base adds to a restore, and the most that one tile's chain may add: 2
// differences, or 32 tiles that did not change. Even a small difference takes about as long to decode as a
// plain chunk, and with a third one a restore would take over three times as long.
constexpr unsigned kDifferenceCost = 48;
constexpr unsigned kSameCost = 3;
constexpr unsigned kMostLoad = 96;

unsigned cost_of(std::span<const Layer> layers, uint64_t tile) {
  unsigned cost = 0;
  for (const Layer& layer : layers) {
    const ChunkForm form = layer.entry->chunks[tile].form;
    if (form == ChunkForm::kOwn) break;
    cost += form == ChunkForm::kSame ? kSameCost : kDifferenceCost;
  }
  return cost;
}

template <typename Read>
auto from_base(const Read& read) {
  try {
    return read();
  } catch (const CorruptionError& error) {
    throw DamagedBase(error.what());
  }
}

// One chunk of the source, and what it may become.
struct Task {
  ChunkEntry* result = nullptr;
  std::span<const Layer> base;  // Empty if the chunk is to stand alone.
  bool verbatim = false;        // It keeps the base that it has.
  unsigned load = 0;            // Of the chains that end in this chunk.
  uint64_t turn = 0;            // Where chains begin: how many differences this one counts as having had.
};

class Worker {
 public:
  explicit Worker(CodecOptions options) : encoder_(options) {}

  // Sets the result's form and load, and returns the bytes to store, which last until the next call.
  ConstBytes rewrite(const ChunkRead& chunk, const Task& task) {
    chunk.check_stored_bytes();  // A copy outlives the original, even if only this read of it went wrong.
    if (task.verbatim) return chunk.bytes;
    chunk_ = &chunk;
    shape_ = chunk.entry->shape_of(chunk.tile());
    decoded_ = false;
    own_ = chunk.is_difference() ? ConstBytes() : chunk.bytes;
    *task.result = {};
    const std::optional<ConstBytes> linked = task.base.empty() ? std::nullopt : link(task);
    return linked ? *linked : own();
  }

 private:
  std::optional<ConstBytes> link(const Task& task) {
    const unsigned used = task.load + cost_of(task.base, chunk_->tile_index);
    if (used + kSameCost > kMostLoad) return std::nullopt;
    const unsigned added = kDifferenceCost * (1 + task.turn % (kMostLoad / kDifferenceCost + 1));
    const bool may_differ = used + added <= kMostLoad;
    const ChunkRead theirs = ChunkRead::in(task.base, chunk_->tile_index);
    if (!may_differ && !theirs.is_difference() && !chunk_->is_difference() &&
        theirs.stored().checksum != chunk_->stored().checksum) {
      return std::nullopt;
    }

    const size_t stride = shape_.row_bytes();
    const std::byte* ours = values();
    from_base([&] { reader_.read(theirs, base_.data(), stride); });
    if (std::memcmp(ours, base_.data(), shape_.bytes()) == 0) {
      *task.result = {0, 0, codec::content_checksum(chunk_->bytes), ChunkForm::kSame,
                      uint8_t(task.load + kSameCost)};
      return ConstBytes();
    }
    if (!may_differ) return std::nullopt;

    // A smaller gain is not worth a second chunk to read.
    const size_t limit = own().size() - own().size() / 32;
    const auto size =
        differ_.encode(shape_, {ours, stride}, {base_.data(), stride}, limit, difference_.bytes());
    if (!size) return std::nullopt;
    const ConstBytes bytes = difference_.bytes().first(*size);
    check(bytes);
    *task.result = {0, 0, 0, ChunkForm::kDifference, uint8_t(task.load + added)};
    return bytes;
  }

  // The chunk that it replaces is about to be deleted.
  void check(ConstBytes difference) {
    const size_t stride = shape_.row_bytes();
    try {
      checker_.decode(difference, shape_, {base_.data(), stride}, base_.data(), stride);
      if (std::memcmp(values(), base_.data(), shape_.bytes()) == 0) return;
    } catch (const CorruptionError&) {
      // Nothing that is stored is damaged.
    }
    fail("a difference of {} did not give its values back; check this machine's memory", chunk_->entry->name);
  }

  const std::byte* values() {
    if (!std::exchange(decoded_, true)) reader_.decode(*chunk_, values_.data(), shape_.row_bytes());
    return values_.data();
  }

  ConstBytes own() {
    if (own_.empty())
      own_ = plain_.bytes().first(encoder_.encode(shape_, values(), shape_.row_bytes(), plain_.bytes()));
    return own_;
  }

  snapshot::TileReader reader_;
  codec::Encoder encoder_;
  codec::DifferenceEncoder differ_;
  codec::DifferenceDecoder checker_;
  Buffer values_{codec::kMaxTileBytes};
  Buffer base_{codec::kMaxTileBytes};
  Buffer plain_{codec::kMaxTileBytes + codec::kMaxChunkOverhead};
  Buffer difference_{codec::kMaxTileBytes + codec::kMaxChunkOverhead};

  const ChunkRead* chunk_ = nullptr;
  codec::ChunkShape shape_;
  bool decoded_ = false;
  ConstBytes own_;
};

class Contents {
 public:
  explicit Contents(const FileRewrite& rewrite)
      : rewrite_(rewrite), file_(rewrite.source->rank_file(rewrite.rank)), index(file_.index) {
    const std::optional<store::Manifest>& source = rewrite.source->manifest();
    if (rewrite.base != nullptr) {
      const std::optional<store::Manifest>& base = rewrite.base->manifest();
      keeps_base_ = source && source->base && base && source->base->origin == base->origin;
    }
    for (size_t i = 0; i < index.tensors.size(); ++i) add(file_.index.tensors[i], index.tensors[i]);
  }

 private:
  void add(const TensorEntry& entry, TensorEntry& result) {
    std::vector<const TensorEntry*> above;
    for (const store::RankFile* dependent : rewrite_.dependents) {
      const TensorEntry* theirs = dependent->counterpart(entry);
      if (theirs != nullptr && theirs->needs_base()) above.push_back(theirs);
    }
    if (entry.dropped || (above.empty() && rewrite_.drop.contains(entry.name))) {
      result.dropped = true;
      result.chunks.clear();
      return;
    }
    most_bytes += byte_size(entry.dtype, entry.box.shape) + entry.chunks.size() * codec::kMaxChunkOverhead;
    if (keeps_base_) return add_verbatim(entry, result);

    const std::span<const Layer> layers = rewrite_.source->layers(rewrite_.rank, entry);
    const std::span<const Layer> base = base_layers(entry);
    for (uint64_t tile = 0; tile < entry.chunks.size(); ++tile) {
      Task task{&result.chunks[tile], base};
      for (const TensorEntry* theirs : above)
        task.load = std::max<unsigned>(task.load, theirs->chunks[tile].load);
      // Chains begin out of step. So each later checkpoint holds some tiles whole, and none has to follow the
      // longest chain for all of them.
      if (rewrite_.dependents.empty() && rewrite_.chains_grow)
        task.turn = bytes_before_ / codec::kMaxTileBytes;
      bytes_before_ += entry.shape_of(entry.tiling.tile(tile)).bytes();
      reads.push_back(ChunkRead::in(layers, tile, tasks.size()));
      tasks.push_back(task);
    }
  }

  void add_verbatim(const TensorEntry& entry, TensorEntry& result) {
    for (uint64_t tile = 0; tile < entry.chunks.size(); ++tile) {
      if (entry.chunks[tile].form == ChunkForm::kSame) continue;
      reads.push_back({&file_, &entry, tile, tasks.size(), {}});
      tasks.push_back({&result.chunks[tile], {}, true});
    }
  }

  std::span<const Layer> base_layers(const TensorEntry& entry) const {
    if (rewrite_.base == nullptr || rewrite_.rank >= rewrite_.base->ranks()) return {};
    return from_base([&] {
      const TensorEntry* theirs = rewrite_.base->rank_file(rewrite_.rank).counterpart(entry);
      return theirs != nullptr ? rewrite_.base->layers(rewrite_.rank, *theirs) : std::span<const Layer>();
    });
  }

  const FileRewrite& rewrite_;
  const store::RankFile& file_;
  bool keeps_base_ = false;
  uint64_t bytes_before_ = 0;

 public:
  store::Index index;
  std::vector<Task> tasks;
  std::vector<ChunkRead> reads;  // Tagged with their tasks.
  uint64_t most_bytes = store::kHeaderBytes + store::kMaxIndexBytes + store::kFooterBytes;
};

}  // namespace

store::FileIdentity rewrite_file(const FileRewrite& rewrite, store::WriteFile& file) {
  Contents contents(rewrite);
  file.expect_at_most(contents.most_bytes);
  const auto pool = std::make_shared<snapshot::StagingPool>(0);
  snapshot::Flush flush(file, *pool);
  const std::string header = store::make_header(store::FileKind::kTensors);
  flush.append(std::as_bytes(std::span(header)));

  std::vector<std::optional<Worker>> workers(rewrite.threads);
  const auto visit = [&](std::span<const ChunkRead> chunks, size_t number) {
    std::optional<Worker>& slot = workers[number];
    Worker& worker = slot ? *slot : slot.emplace(rewrite.codec);
    for (const ChunkRead& chunk : chunks) {
      if (rewrite.proceed) rewrite.proceed();
      const Task& task = contents.tasks[chunk.tag];
      const ConstBytes bytes = worker.rewrite(chunk, task);
      if (bytes.empty()) continue;
      task.result->offset = flush.append(bytes);
      task.result->size = bytes.size();
      task.result->checksum = codec::chunk_checksum(bytes);
    }
  };
  snapshot::read_chunks(std::move(contents.reads), workers.size(), visit);

  const store::Trailer trailer = store::make_trailer(store::encode_index(contents.index), flush.size());
  flush.append(std::as_bytes(std::span(trailer.bytes)));
  flush.finish();
  return trailer.identity;
}

}  // namespace tidemill::rewrite
