// Where one save goes, and how it becomes final. One thread calls `open`, and then exactly one of `commit`
// and `abandon`, whether or not `open` succeeded.
#pragma once

#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "store/folder.h"
#include "store/manifest.h"
#include "store/storage.h"

namespace tidemill::store {

// A tensor was written to while a lazy save read it. The save is dropped, but the store is healthy.
class Discarded : public Error {
 public:
  using Error::Error;
};

class Sink {
 public:
  virtual ~Sink() = default;
  virtual std::unique_ptr<WriteFile> open() = 0;
  // The file is finished. Returns the final path, once durable; cleans up after itself if it throws.
  virtual std::string commit(RankReport report) = 0;
  virtual void abandon(const std::exception_ptr& cause) noexcept = 0;
  // Housekeeping after a commit.
  virtual void tidy() noexcept {}
};

// The ranks that save together, on a channel that nothing else uses meanwhile. A call throws if a rank has
// died or does not arrive in time.
class Group {
 public:
  virtual ~Group() = default;
  virtual size_t rank() const = 0;
  // Rank 0 gets every rank's message, in order; the others get nothing.
  virtual std::vector<std::string> gather(const std::string& message) = 0;
  // Every rank gets rank 0's message.
  virtual std::string broadcast(const std::string& message) = 0;
};

// Work on a folder's older checkpoints that goes on between saves. Each rank has one, and any thread may
// call.
class Upkeep {
 public:
  virtual ~Upkeep() = default;
  // Whether the other ranks take part. Rank 0's answer counts.
  virtual bool is_shared() const = 0;
  // It leaves the disk and the cores to others while this is held.
  virtual std::shared_ptr<void> pause() = 0;
  // On rank 0, after a prune. Each of the `ranks` that take part then starts the result.
  virtual std::string plan(const std::vector<Standing>& left, const Retention& retention, size_t ranks) = 0;
  virtual void start(const std::string& plan) = 0;
};

// Hears of a folder's saves on rank 0, and must never hold one up. Any thread may call.
class Follower {
 public:
  virtual ~Follower() = default;
  // As Upkeep's.
  virtual std::shared_ptr<void> pause() = 0;
  // The folder is locked, and the save has no name yet.
  virtual void before_save() noexcept = 0;
  // It is committed, the folder is pruned, and its upkeep has started.
  virtual void after_save(const std::string& path, const Retention& retention) noexcept = 0;
};

struct CheckpointExtras {
  Attachments attachments = {};
  std::optional<double> metric = {};
  std::shared_ptr<Upkeep> upkeep = nullptr;      // On every rank, or on none.
  std::shared_ptr<Follower> follower = nullptr;  // On rank 0 only.
};

// One file, which replaces any old one atomically. Where a mount cannot do that, only a new name is accepted.
std::unique_ptr<Sink> file_sink(std::shared_ptr<Storage> storage, std::string path);

// One checkpoint in a folder, which is then pruned. With a group, it commits only if every rank's file is
// durable, and rank 0's retention and extras count.
std::unique_ptr<Sink> checkpoint_sink(std::shared_ptr<Folder> folder, int64_t step, Retention retention,
                                      std::shared_ptr<Group> group = nullptr, CheckpointExtras extras = {});

// For callers that carry the ranks' messages themselves: one rank's file in a draft from Folder::begin.
struct RankPart {
  std::shared_ptr<Storage> storage;
  std::string draft;
  int64_t step = 0;
  size_t rank = 0;
  std::string report;  // Set once the file is durable.
};

std::unique_ptr<Sink> rank_sink(std::shared_ptr<RankPart> part);

// Commits a draft, given every rank's report in order, and returns its final path.
std::string commit_reports(Folder& folder, const std::string& draft, std::span<const std::string> reports,
                           const CheckpointExtras& extras = {});

}  // namespace tidemill::store
