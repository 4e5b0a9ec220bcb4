#include "rewrite/run_job.h"

#include "base/stopwatch.h"
#include "rewrite/rewrite_file.h"
#include "snapshot/threads.h"

namespace tidemill::rewrite {
namespace {

using store::join;
using store::Reader;

constexpr size_t kLongestNote = 4096;

// The first byte of a failure's note. The rest is its message.
enum Fault : char { kMoot = '.', kDamaged = 'D', kBaseDamaged = 'B', kUnsupported = 'U', kOther = 'E' };

// Call it while an exception is being handled.
std::string failure_note() {
  const auto note = [](Fault fault, const std::exception& error) {
    return char(fault) + std::string(error.what());
  };
  try {
    throw;
  } catch (const Stopped& error) {
    return note(kMoot, error);
  } catch (const store::Gone& error) {
    return note(kMoot, error);
  } catch (const DamagedBase& error) {
    return note(kBaseDamaged, error);
  } catch (const store::MissingBase& error) {
    return note(kOther, error);  // Somebody may bring it back.
  } catch (const CorruptionError& error) {
    return note(kDamaged, error);
  } catch (const store::Unsupported& error) {
    return note(kUnsupported, error);
  } catch (const std::exception& error) {
    return note(kOther, error);
  }
}

// Returns false if `done` has not held after that many seconds. Time spent paused does not count.
// All ranks list one folder, so the more there are, the less often each does.
bool poll(Pace& pace, size_t ranks, double seconds, const std::function<bool()>& done) {
  for (double waited = 0; !done();) {
    if (waited > seconds) return false;
    const double nap = std::max(std::min(waited / 8, 10.0), 0.002 * double(ranks));
    pace.sleep(nap);
    pace.proceed();
    waited += nap;
  }
  return true;
}

class Run {
 public:
  Run(const Job& job, store::Folder& folder, const RewriteOptions& options, Pace& pace)
      : job_(job),
        folder_(folder),
        storage_(*folder.storage()),
        options_(options),
        pace_(pace),
        path_(join(folder.path(), job.checkpoint.name)) {}

  void follow() {
    try {
      write_share();
    } catch (const std::exception&) {
      leave_note(failure_note());
    }
  }

  void decline() { leave_note(char(kMoot) + std::string("it was left out")); }

  Outcome lead() {
    const Stopwatch watch;
    std::string note;
    try {
      write_share();
    } catch (const std::exception&) {
      note = failure_note();
    }
    try {
      // Even after a failure, so that no rank's file arrives once the others have been removed.
      const std::string theirs = hear_from_others(options_.timeout_seconds + 4 * watch.seconds());
      if (note.empty()) note = theirs;
      if (note.empty()) return commit();
    } catch (const std::exception&) {
      if (note.empty()) note = failure_note();
    }
    return give_up(note);
  }

 private:
  std::unique_ptr<Reader> open(const store::Base& wanted) const {
    auto reader = Reader::open_folder(folder_.storage(), join(folder_.path(), wanted.name));
    if (manifest_of(*reader).origin != wanted.origin)
      fail<store::Gone>("{} has been replaced", reader->path());
    return reader;
  }

  static const store::Manifest& manifest_of(const Reader& reader) {
    const std::optional<store::Manifest>& manifest = reader.manifest();
    if (!manifest) fail("{} is not a checkpoint", reader.path());
    return *manifest;
  }

  std::unique_ptr<Reader> open_base() const {
    try {
      return job_.form.base ? open(*job_.form.base) : nullptr;
    } catch (const CorruptionError& error) {
      throw DamagedBase(error.what());
    }
  }

  // Damage is recorded for good, so one bad read does not prove it.
  void write_share() {
    try {
      return write_rest_of_share();
    } catch (const CorruptionError&) {
    } catch (const DamagedBase&) {
    }
    write_rest_of_share();
  }

  void write_rest_of_share() {
    pace_.proceed();
    const std::unique_ptr<Reader> source = open(job_.checkpoint);
    next_ = manifest_of(*source);
    const std::unique_ptr<Reader> base = open_base();
    for (; next_rank_ < source->ranks(); next_rank_ += job_.ranks) {
      const size_t rank = next_rank_;
      std::vector<std::unique_ptr<Reader>> dependents;
      FileRewrite rewrite{source.get(),
                          rank,
                          base.get(),
                          open_dependents(rank, dependents),
                          {},
                          options_.chains_grow,
                          options_.codec,
                          snapshot::threads_or_default(options_.threads),
                          [this] { pace_.proceed(); }};
      if (job_.form.thinned && !next_.thinned) {
        if (!options_.droppable) fail("rank {} has no keep_weights; give it on every rank", options_.rank);
        for (std::string& name : options_.droppable(source->rank_file(rank).index.metadata))
          rewrite.drop.insert(std::move(name));
        if (rank == 0 && rewrite.drop.empty()) {
          folder_.warn(
              "keep_weights finds no optimizer state and no gradients to drop, so older checkpoints keep all "
              "their tensors");
        }
      }
      publish(store::rank_file_name(rank, job_.token),
              [&](store::WriteFile& file) { rewrite_file(rewrite, file); });
      source->close();
      if (base) base->close();
    }
  }

  std::vector<const store::RankFile*> open_dependents(size_t rank,
                                                      std::vector<std::unique_ptr<Reader>>& readers) const {
    std::vector<const store::RankFile*> files;
    for (const std::string& path : store::pinned_by(path_, storage_.list(path_))) {
      try {
        Reader& reader = *readers.emplace_back(Reader::open_folder(folder_.storage(), path));
        const std::optional<store::Base>& base = manifest_of(reader).base;
        if (base && base->origin == job_.checkpoint.origin && rank < reader.ranks()) {
          files.push_back(&reader.rank_file(rank));
        }
      } catch (const store::Gone&) {
        // Neither one that has been pruned,
      } catch (const CorruptionError&) {
        // nor a file whose index is lost, needs anything of this one.
      }
    }
    return files;
  }

  // A file has its name only once it is durable, since that is all that rank 0 sees of it.
  void publish(const std::string& name, const std::function<void(store::WriteFile&)>& write) {
    const std::string path = join(path_, name);
    if (!storage_.renames()) return write(*storage_.create(path));
    const std::string draft = path + std::string(store::kDraftSuffix);
    try {
      write(*storage_.create(draft));
      storage_.rename(draft, path);
    } catch (const std::exception&) {
      if (!storage_.exists(join(path_, store::kManifestName))) fail<store::Gone>("{} has been pruned", path_);
      storage_.remove_file(draft);
      throw;
    }
  }

  void leave_note(const std::string& note) {
    try {
      if (!storage_.exists(join(path_, store::kManifestName))) return;
      write_whole(storage_, join(path_, store::failure_note_name(options_.rank, job_.token)), note);
    } catch (const std::exception&) {
      // Rank 0 gives up in time.
    }
  }

  // The note of a rank that failed, or nothing.
  std::string hear_from_others(double seconds) {
    if (job_.ranks == 1) return "";
    if (next_.files.empty()) next_ = manifest_of(*open(job_.checkpoint));
    std::optional<size_t> failed;
    size_t missing = 0;
    const bool all_ended = poll(pace_, job_.ranks, seconds, [&] {
      std::set<std::string> names;
      for (store::Listed& file : storage_.list(path_)) {
        if (file.size > 0) names.insert(std::move(file.name));
      }
      if (!names.contains(std::string(store::kManifestName))) fail<store::Gone>("{} has been pruned", path_);
      for (size_t rank = 0; rank < next_.files.size(); ++rank) {
        missing = rank % job_.ranks;
        if (missing == 0 || names.contains(store::rank_file_name(rank, job_.token))) continue;
        if (!names.contains(store::failure_note_name(missing, job_.token))) return false;
        failed = missing;
      }
      return true;
    });
    unanswered_ = !all_ended;
    if (unanswered_) fail("rank {} has not done its part within {:.0f} s", missing, seconds);
    if (!failed) return "";
    const auto file = storage_.open(join(path_, store::failure_note_name(*failed, job_.token)));
    Buffer scratch;
    const ConstBytes note = file->read(0, std::min<uint64_t>(file->size(), kLongestNote), scratch);
    return {reinterpret_cast<const char*>(note.data()), note.size()};
  }

  store::FileIdentity checked_identity(const std::string& file) const {
    try {
      return read_container(*storage_.open(file), store::FileKind::kTensors).identity;
    } catch (const CorruptionError& error) {
      fail("{} did not arrive whole: {}", file, error.what());
    }
  }

  Outcome commit() {
    pace_.proceed();
    uint64_t before = 0;
    uint64_t after = 0;
    for (size_t rank = 0; rank < next_.files.size(); ++rank) {
      before += next_.files[rank].size;
      next_.files[rank] = checked_identity(join(path_, store::rank_file_name(rank, job_.token)));
      after += next_.files[rank].size;
    }
    // Less than 1% is not worth depending on another checkpoint.
    if (job_.optional && after > before - before / 100) {
      folder_.settle(path_);
      return Outcome::kFruitless;
    }
    next_.token = job_.token;
    next_.base = job_.form.base;
    next_.thinned = next_.thinned || job_.form.thinned;
    return folder_.replace(path_, next_) ? Outcome::kEnded : Outcome::kFailed;
  }

  Outcome give_up(const std::string& note) {
    auto fault = static_cast<Fault>(note[0]);
    const std::string cause = note.substr(1);
    try {
      if (!is_committed(folder_.health(path_))) fault = kMoot;
      folder_.settle(path_);
    } catch (const std::exception&) {
      // The next plan clears what is left.
    }
    if (fault == kDamaged) folder_.note_damaged(path_, cause);
    if (fault == kBaseDamaged && job_.form.base)
      folder_.note_damaged(join(folder_.path(), job_.form.base->name), cause);
    if (fault == kDamaged || fault == kBaseDamaged) {
      folder_.warn(formatted("an older checkpoint is damaged: {}", cause));
    } else if (fault == kUnsupported) {
      folder_.warn(formatted(
          "the checkpoints in {} stay whole, since `differences` and `keep_weights` need a file system that "
          "renames files; give the bucket's URL instead ({})",
          folder_.path(), cause));
    } else if (fault != kMoot) {
      folder_.warn(formatted("{} stays as it is until the next save: {}", path_, cause));
    }
    if (unanswered_) return Outcome::kUnanswered;
    if (fault == kUnsupported) return Outcome::kUnsupported;
    return fault == kMoot ? Outcome::kEnded : Outcome::kFailed;
  }

  const Job& job_;
  store::Folder& folder_;
  store::Storage& storage_;
  const RewriteOptions& options_;
  Pace& pace_;
  const std::string path_;
  store::Manifest next_;
  size_t next_rank_ = options_.rank;
  bool unanswered_ = false;
};

}  // namespace

Outcome run_job(const Job& job, store::Folder& folder, const RewriteOptions& options, Pace& pace) {
  Run run(job, folder, options, pace);
  if (options.rank == 0) return run.lead();
  run.follow();
  return Outcome::kEnded;
}

void decline_job(const Job& job, store::Folder& folder, const RewriteOptions& options, Pace& pace) {
  Run(job, folder, options, pace).decline();
}

bool await_verdict(const Job& job, store::Folder& folder, const RewriteOptions& options, Pace& pace) {
  store::Storage& storage = *folder.storage();
  const std::string path = join(folder.path(), job.checkpoint.name);
  try {
    return poll(pace, job.ranks, options.timeout_seconds, [&] {
      const std::vector<store::Listed> files = storage.list(path);
      if (has(files, store::failure_note_name(options.rank, job.token))) return false;
      return !has(files, store::rank_file_name(options.rank, job.token)) ||
             store::read_manifest(storage, path).token == job.token;
    });
  } catch (const std::exception&) {
    return true;  // The next job meets the same trouble, and reports it.
  }
}

}  // namespace tidemill::rewrite
