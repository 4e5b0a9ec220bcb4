#include "mirror/copy.h"

#include "rewrite/rewrite_file.h"
#include "snapshot/flush.h"
#include "snapshot/read_chunks.h"
#include "store/replace.h"

namespace tidemill::mirror {
namespace {

using snapshot::ChunkRead;
using store::Health;
using store::join;
using store::Manifest;
using store::Reader;

// For work that reads nothing but the local checkpoint. Only a Reader throws these.
template <typename Read>
auto from_source(const Read& read) {
  try {
    return read();
  } catch (const store::Gone& error) {
    throw BadSource(error.what(), Health::kGone);
  } catch (const store::MissingBase& error) {
    throw BadSource(error.what(), Health::kUnreadable);
  } catch (const CorruptionError& error) {
    throw BadSource(error.what(), Health::kDamaged);
  } catch (const store::Unreadable& error) {
    throw BadSource(error.what(), Health::kUnreadable);
  }
}

std::vector<ChunkRead> chunks_in_order(const store::RankFile& file) {
  std::vector<ChunkRead> chunks;
  for (const store::TensorEntry& entry : file.index.tensors) {
    for (uint64_t tile = 0; tile < entry.chunks.size(); ++tile) {
      if (entry.chunks[tile].form != store::ChunkForm::kSame) chunks.push_back({&file, &entry, tile, 0, {}});
    }
  }
  std::ranges::sort(chunks, {}, [](const ChunkRead& chunk) { return chunk.stored().offset; });
  return chunks;
}

// Every byte that it writes has just been checked, or lies between chunks.
void copy_file(const store::RankFile& from, store::WriteFile& to,
               const std::function<void(double)>& proceed) {
  store::Container container = read_container(*from.file, store::FileKind::kTensors);
  to.expect_at_most(from.file->size());
  const auto pool = std::make_shared<snapshot::StagingPool>(0);
  snapshot::Flush flush(to, *pool);
  const std::string header = store::make_header(store::FileKind::kTensors);
  flush.append(std::as_bytes(std::span(header)));

  std::vector<ChunkRead> chunks = chunks_in_order(from);
  auto next = chunks.begin();
  Buffer scratch;
  for (uint64_t start = header.size(); start < container.index_offset; start = flush.size()) {
    proceed(double(start) / double(container.index_offset));
    uint64_t end = std::min<uint64_t>(start + snapshot::kLargestRead, container.index_offset);
    const auto first = next;
    for (; next != chunks.end() && next->stored().offset < end; ++next)
      end = std::max(end, next->stored().offset + next->stored().size);
    const ConstBytes block = from.file->read(start, end - start, scratch);
    for (ChunkRead& chunk : std::span(first, next)) {
      chunk.bytes = block.subspan(chunk.stored().offset - start, chunk.stored().size);
      chunk.check_identity();
      chunk.check_stored_bytes();
    }
    flush.append(block);
  }
  const store::Trailer trailer = store::make_trailer(std::move(container.index), container.index_offset);
  flush.append(std::as_bytes(std::span(trailer.bytes)));
  flush.finish();
}

// Whether `base` has every tensor that `dependent` stores as differences.
bool serves(Reader& base, Reader& dependent) {
  for (size_t rank = 0; rank < dependent.ranks(); ++rank) {
    for (const store::TensorEntry& entry : dependent.rank_file(rank).index.tensors) {
      if (!entry.needs_base()) continue;
      if (rank >= base.ranks() || base.rank_file(rank).counterpart(entry) == nullptr) return false;
    }
  }
  return true;
}

class Copy {
 public:
  Copy(const Copying& copying, const Held& held)
      : copying_(copying), path_(join(copying.to.path(), held.name)) {
    from_source([&] {
      source_ = Reader::open_folder(copying.from.storage(), held.path);
      manifest = source_->manifest().value_or(Manifest());
      if (manifest.origin != held.summary.origin) fail<store::Gone>("{} has been replaced", held.path);
      // On a file system, open files stay readable when a rewrite takes their place.
      for (size_t rank = 0; rank < source_->ranks(); ++rank) source_->rank_file(rank);
    });
  }

  bool has_its_base_there() const {
    if (!manifest.base) return true;
    const Held* base = copying_.there.find(manifest.base->name);
    if (base == nullptr || !base->is_good() || base->summary.origin != manifest.base->origin ||
        (base->summary.thinned && !manifest.thinned)) {
      return false;
    }
    try {
      return serves(*Reader::open_folder(copying_.to.storage(), base->path), *source_);
    } catch (const CorruptionError& error) {
      copying_.to.note_damaged(base->path, error.what());
      return false;
    }
  }

  bool serves_its_dependents_there() const {
    return std::ranges::all_of(copying_.there.all, [&](const Held& each) {
      const std::optional<store::Base>& base = each.summary.base;
      if (!each.is_good() || !base || base->origin != manifest.origin) return true;
      try {
        return serves(*source_, *Reader::open_folder(copying_.to.storage(), each.path));
      } catch (const CorruptionError&) {
        return false;
      }
    });
  }

  void write_files(const std::string& folder, bool make_whole) {
    const auto ranks = double(source_->ranks());
    for (size_t rank = 0; rank < source_->ranks(); ++rank) {
      const auto proceed = [&](double done) { copying_.proceed((double(rank) + done) / ranks); };
      const auto file =
          copying_.to.storage()->create(join(folder, store::rank_file_name(rank, manifest.token)));
      from_source([&] {
        if (!make_whole) return copy_file(source_->rank_file(rank), *file, proceed);
        rewrite::FileRewrite rewrite;
        rewrite.source = source_.get();
        rewrite.rank = rank;
        rewrite.codec = copying_.codec;
        rewrite.threads = copying_.threads;
        rewrite.proceed = [&] { proceed(0); };
        manifest.files[rank] = rewrite_file(rewrite, *file);
      });
    }
  }

  const std::string& path() const { return path_; }

  Manifest manifest;  // Of the copy.

 private:
  const Copying& copying_;
  const std::string path_;
  std::unique_ptr<Reader> source_;
};

// A copy that takes the place of a damaged one is the base of whatever that was.
store::Attachments pins_for(const Holdings& there, const Held& held) {
  store::Attachments pins;
  for (const Held& each : there.all) {
    if (!each.summary.base || each.summary.base->name != held.name) continue;
    pins.push_back(std::make_shared<store::Attachment>(
        store::Attachment{std::string(store::kPinPrefix) + each.name, ""}));
  }
  return pins;
}

}  // namespace

void copy_checkpoint(const Copying& copying, const Held& held, uint64_t sequence, bool new_names) {
  Copy copy(copying, held);
  const bool make_whole = !copy.has_its_base_there();
  if (make_whole) copy.manifest.base.reset();
  if (make_whole || new_names) copy.manifest.token = store::random_digits();
  const std::string draft = copying.to.begin_copy(sequence, held.step, copy.manifest.base);
  try {
    copy.write_files(draft, make_whole);
    copying.to.commit(draft, copy.manifest, pins_for(copying.there, held));
  } catch (const std::exception&) {
    copying.to.abandon(draft);
    throw;
  }
}

bool copy_form(const Copying& copying, const Held& held) {
  Copy copy(copying, held);
  if (copy.manifest.base != held.summary.base || copy.manifest.thinned != held.summary.thinned)
    throw BadSource(held.path + " has been rewritten again", Health::kGone);
  if (!copy.has_its_base_there() || !copy.serves_its_dependents_there()) return false;
  copy.manifest.token = store::random_digits();
  try {
    copy.write_files(copy.path(), false);
  } catch (const std::exception&) {
    copying.to.settle(copy.path());
    throw;
  }
  return copying.to.replace(copy.path(), copy.manifest);
}

}  // namespace tidemill::mirror
