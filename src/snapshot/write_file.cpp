#include "snapshot/write_file.h"

#include "base/dtype.h"
#include "base/fail.h"
#include "base/parallel.h"
#include "codec/device_codec.h"
#include "snapshot/flush.h"
#include "store/container.h"
#include "store/index.h"

namespace tidemill::snapshot {
namespace {

class FileContents {
 public:
  FileContents(Capture& capture, Flush& flush)
      : capture_(capture), sources_(capture.request().sources), flush_(flush), digests_(sources_.size()) {
    chunks_.reserve(sources_.size());
    for (size_t source = 0; source < sources_.size(); ++source)
      chunks_.emplace_back(capture.tiling(source).count());
  }

  void encode_chunks(CodecOptions options) {
    codec::Encoder encoder(options);
    const Buffer live(codec::kMaxTileBytes);
    const Buffer out(codec::kMaxTileBytes + codec::kMaxChunkOverhead);
    while (std::optional<Captured> chunk = capture_.next(live.data())) {
      const ChunkId id = chunk->id;
      const codec::ChunkShape shape = capture_.shape(id);
      const Source& source = sources_[id.source];
      ConstBytes bytes = chunk->bytes;
      if (source.stored() && chunk->form == codec::Form::kValues) {
        bytes = out.bytes().first(encoder.encode(shape, bytes.data(), shape.row_bytes(), out.bytes()));
        chunk->block = nullptr;
      }
      if (source.shard) {
        const uint64_t checksum = source.stored() ? codec::content_checksum(bytes)
                                  : chunk->checksum
                                      ? *chunk->checksum
                                      : codec::content_checksum(shape, bytes.data(), shape.row_bytes());
        digests_[id.source] += digest_term(checksum, id.tile);
      }
      if (!source.stored()) continue;
      if (chunk->checksum && !codec::arrived_whole(bytes, chunk->form, *chunk->checksum)) {
        fail("{} was damaged on its way from the GPU; check the GPU and its driver", source.name);
      }
      // Running ahead of the disk is worth more memory only while it spares a fence some copying.
      const uint64_t offset = flush_.append(bytes, capture_.reading_host());
      chunks_[id.source][id.tile] = {offset, uint32_t(bytes.size()), codec::chunk_checksum(bytes)};
    }
  }

  store::Index make_index(store::RankReport& report) {
    store::Index index{capture_.request().metadata, {}};
    index.tensors.reserve(sources_.size());
    for (size_t i = 0; i < sources_.size(); ++i) {
      const TensorView& view = sources_[i].tensor.view;
      const std::optional<Shard>& shard = sources_[i].shard;
      store::TensorEntry entry{sources_[i].name,
                               view.dtype,
                               shard ? shard->global_shape : view.shape,
                               shard ? store::Box{shard->offset, view.shape} : store::Box::whole(view.shape),
                               shard.has_value(),
                               capture_.tiling(i),
                               std::move(chunks_[i])};
      if (shard) {
        report.shards.push_back({entry.name, entry.dtype, entry.global_shape, entry.box, {}, digests_[i]});
        if (!shard->store) continue;
        report.shards.back().entry = index.tensors.size();
      }
      index.tensors.push_back(std::move(entry));
    }
    return index;
  }

 private:
  Capture& capture_;
  const std::vector<Source>& sources_;
  Flush& flush_;
  std::vector<std::vector<store::ChunkEntry>> chunks_;
  std::vector<std::atomic<uint64_t>> digests_;
};

// As if nothing compressed, and the index were as large as the format allows.
uint64_t most_file_bytes(const Capture& capture) {
  uint64_t bytes = store::kHeaderBytes + store::kMaxIndexBytes + store::kFooterBytes;
  for (const Source& source : capture.request().sources) {
    if (source.stored()) bytes += byte_size(source.tensor.view.dtype, source.tensor.view.shape);
  }
  return bytes + capture.chunk_count() * codec::kMaxChunkOverhead;
}

}  // namespace

store::RankReport write_file(Capture& capture, store::WriteFile& file, CodecOptions options, size_t threads) {
  file.expect_at_most(most_file_bytes(capture));
  Flush flush(file, capture.pool());
  const std::string header = store::make_header(store::FileKind::kTensors);
  flush.append(std::as_bytes(std::span(header)));

  FileContents contents(capture, flush);
  threads = std::min(threads, capture.raw_bytes() / codec::kMaxTileBytes + 1);
  parallel_for(threads, threads, [&](size_t, size_t) {
    try {
      contents.encode_chunks(options);
    } catch (...) {
      capture.fail(std::current_exception());
    }
  });
  capture.end();
  capture.throw_if_failed();

  store::RankReport report;
  const store::Trailer trailer =
      store::make_trailer(store::encode_index(contents.make_index(report)), flush.size());
  flush.append(std::as_bytes(std::span(trailer.bytes)));
  flush.finish();
  report.file = trailer.identity;
  return report;
}

}  // namespace tidemill::snapshot
