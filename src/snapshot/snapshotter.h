// Saves in the background, one after another and in order. Thread-safe. In a forked child, which has none of
// its threads, a Snapshotter may only be destroyed.
#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "snapshot/request.h"
#include "store/sink.h"
#include "tidemill/checkpointer.h"

namespace tidemill::snapshot {

class Capture;

// One save's progress. Thread-safe, and small, so that it may be kept for ever.
class Save {
 public:
  // Returns once the lazy tensors may change. A failure is kept for `result`.
  void fence();
  // Makes the save fail soon, unless all of it has been read. Its tensors stay in use until it has ended.
  void cancel();

  void wait() const;
  // Whether the save has ended, within that many seconds.
  bool wait_for(double seconds) const;
  // Waits, and returns the path or throws the failure.
  std::string result() const;
  SaveStats stats() const;

  // Runs `task` once it is known whether the save is durable: before the save counts as ended and the next is
  // written, or here and now if it has ended. What the task throws becomes a warning.
  using Task = std::function<void(bool durable)>;
  void then(Task task);
  std::vector<std::string> take_warnings();

 private:
  friend class Snapshotter;
  friend class RegionReader;

  void add_stall(double seconds);
  void run(const Task& task, bool durable);
  void end(std::exception_ptr error);

  Stopwatch watch_;
  std::weak_ptr<Capture> capture_;

  mutable Mutex mutex_;
  mutable Condition ended_;
  bool done_ GUARDED_BY(mutex_) = false;
  std::exception_ptr error_ GUARDED_BY(mutex_);
  std::string path_ GUARDED_BY(mutex_);
  SaveStats stats_ GUARDED_BY(mutex_);
  std::vector<Task> tasks_ GUARDED_BY(mutex_);
  std::vector<std::string> warnings_ GUARDED_BY(mutex_);
};

// For a save that its caller waits for. No fence copies anything, so this only keeps the disk busy.
inline constexpr uint64_t kBlockingStagingBytes = uint64_t{20} << 20;

// Half of this process's share of the memory that is available now, where the host has at least that many
// ranks, or of the address space that it has left.
uint64_t default_staging_bytes(size_t least_ranks = 1);

struct SnapshotOptions {
  CodecOptions codec = {};
  // The most to stage. By default the smaller of the state and default_staging_bytes().
  std::optional<uint64_t> staging_bytes = {};
  // 0 for the cores available, up to 8.
  size_t threads = 0;
  // Whether each chunk encoded on a device is decoded and checked there.
  bool check_on_device = true;
  OpenDevice open_device = device::open_cuda;
};

class Snapshotter {
 public:
  // One being written, and one waiting in the staging pool.
  static constexpr size_t kMostPending = 2;

  explicit Snapshotter(SnapshotOptions options);
  // Waits for the pending saves.
  ~Snapshotter();

  // Returns once all but the lazy tensors are captured; with `eager`, all of them. Each tensor's memory stays
  // valid until its fence has returned or the save has ended. If this throws, nothing was started.
  std::shared_ptr<Save> save(Request request, std::unique_ptr<store::Sink> sink, bool eager = false);

  // A save that fails in its turn, so that the other ranks of a group hear of it instead of waiting.
  std::shared_ptr<Save> save_failure(const std::string& cause, std::unique_ptr<store::Sink> sink);

  // A hash of each whole lazy tensor, for a caller that has yet to learn whether lazy saves are safe. It
  // waits for the caller's streams. On a device that cannot run the kernels, only samples are hashed.
  std::vector<uint64_t> digests(const Request& request);

  // Until every save so far has ended.
  void wait();

  uint64_t staging_allocated() const;
  std::vector<std::string> take_warnings();

 private:
  struct Job;
  struct State;

  std::shared_ptr<Save> submit(const std::shared_ptr<Capture>& capture, std::unique_ptr<store::Sink> sink,
                               std::shared_ptr<Save> save, bool eager);
  void run(Job job);

  std::unique_ptr<State> state_;
};

}  // namespace tidemill::snapshot
