#include "snapshot/snapshotter.h"

#include <unistd.h>

#include <chrono>
#include <deque>

#include "base/dtype.h"
#include "base/fail.h"
#include "device/work_queue.h"
#include "snapshot/capture.h"
#include "snapshot/device_lane.h"
#include "snapshot/digests.h"
#include "snapshot/threads.h"
#include "snapshot/write_file.h"

namespace tidemill::snapshot {

class RegionReader : public Region::Reader {
 public:
  RegionReader(std::shared_ptr<Capture> capture, size_t set, std::shared_ptr<Save> save)
      : capture_(std::move(capture)), set_(set), save_(std::move(save)) {}

  void ready(const std::exception_ptr& error) noexcept override { capture_->release(set_, error); }

  void fence() noexcept override {
    const Stopwatch watch;
    capture_->fence(set_);
    save_->add_stall(watch.seconds());
  }

  void delayed(double seconds) noexcept override { save_->add_stall(seconds); }

 private:
  std::shared_ptr<Capture> capture_;
  size_t set_;
  std::shared_ptr<Save> save_;
};

void Save::fence() {
  const std::shared_ptr<Capture> capture = capture_.lock();
  if (!capture) return;
  const Stopwatch watch;
  capture->fence(Capture::kLazy);
  capture->fence(Capture::kLazyOnDevice);
  capture->verify();
  add_stall(watch.seconds());
}

void Save::cancel() {
  if (const std::shared_ptr<Capture> capture = capture_.lock()) {
    capture->fail(std::make_exception_ptr(Error("the save was cancelled")));
  }
}

void Save::add_stall(double seconds) {
  const MutexLock lock(mutex_);
  stats_.stall_seconds += seconds;
}

bool Save::wait_for(double seconds) const {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  const MutexLock lock(mutex_);
  while (!done_ && ended_.wait_until(mutex_, deadline)) {
  }
  return done_;
}

void Save::wait() const {
  const MutexLock lock(mutex_);
  while (!done_) ended_.wait(mutex_);
}

std::string Save::result() const {
  wait();
  const MutexLock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  return path_;
}

SaveStats Save::stats() const {
  const MutexLock lock(mutex_);
  return stats_;
}

void Save::then(Task task) {
  MutexLock lock(mutex_);
  if (!done_) return tasks_.push_back(std::move(task));
  const bool durable = !error_;
  lock.unlock();
  run(task, durable);
}

void Save::run(const Task& task, bool durable) {
  try {
    task(durable);
  } catch (const std::exception& error) {
    const MutexLock lock(mutex_);
    warnings_.emplace_back(error.what());
  }
}

void Save::end(std::exception_ptr error) {
  MutexLock lock(mutex_);
  while (!tasks_.empty()) {
    std::vector<Task> tasks = std::exchange(tasks_, {});
    // A task may need Python's lock, to run and to be destroyed, and whoever holds that may want ours.
    lock.unlock();
    for (const Task& task : tasks) run(task, !error);
    tasks.clear();
    lock.lock();
  }
  error_ = std::move(error);
  done_ = true;
  ended_.notify_all();
}

std::vector<std::string> Save::take_warnings() {
  const MutexLock lock(mutex_);
  return std::exchange(warnings_, {});
}

uint64_t default_staging_bytes(size_t least_ranks) {
  return std::min(available_memory() / std::max(least_ranks, ranks_on_host()), address_space_left()) / 2;
}

struct Snapshotter::Job {
  std::shared_ptr<Capture> capture;
  std::shared_ptr<store::Sink> sink;
  std::shared_ptr<Save> save;
  std::vector<std::shared_ptr<RegionReader>> readers;
};

struct Snapshotter::State {
  explicit State(SnapshotOptions given)
      : options(std::move(given)),
        threads(threads_or_default(options.threads)),
        pool(std::make_shared<StagingPool>(options.staging_bytes ? *options.staging_bytes
                                                                 : default_staging_bytes())),
        lane(options.codec, options.check_on_device, options.open_device) {}

  const pid_t process = getpid();
  const SnapshotOptions options;
  const size_t threads;
  const std::shared_ptr<StagingPool> pool;
  DeviceLane lane;

  // Held while a save is submitted, so that the lane and the writer see the saves in one order.
  Mutex submit_mutex;
  std::deque<std::shared_ptr<Save>> recent GUARDED_BY(submit_mutex);
  device::WorkQueue writer;
};

Snapshotter::Snapshotter(SnapshotOptions options) {
  const codec::Encoder checks_the_options(options.codec);
  state_ = std::make_unique<State>(std::move(options));
}

Snapshotter::~Snapshotter() {
  wait();  // Tasks reach the state through this pointer, so it stays set until they are done.
  if (getpid() != state_->process) {
    [[maybe_unused]] const State* abandoned = state_.release();
  }
}

void Snapshotter::wait() {
  if (getpid() != state_->process) return;
  const MutexLock lock(state_->submit_mutex);
  for (const std::shared_ptr<Save>& save : state_->recent) save->wait();
}

std::shared_ptr<Save> Snapshotter::save(Request request, std::unique_ptr<store::Sink> sink, bool eager) {
  auto save = std::make_shared<Save>();
  for (const Source& source : request.sources) {
    const TensorView& view = source.tensor.view;
    const auto& shard = source.shard;
    if (shard && !(store::Box{shard->offset, view.shape}.within(shard->global_shape))) {
      fail("cannot save {}: its shard does not lie within {}", source.name,
           describe(view.dtype, shard->global_shape));
    }
  }
  if (eager) request.make_eager();
  const auto capture = std::make_shared<Capture>(std::move(request), state_->pool, state_->threads);
  return submit(capture, std::move(sink), std::move(save), eager);
}

std::shared_ptr<Save> Snapshotter::save_failure(const std::string& cause, std::unique_ptr<store::Sink> sink) {
  const auto capture = std::make_shared<Capture>(Request{}, state_->pool, 1);
  capture->fail(std::make_exception_ptr(Error(cause)));
  return submit(capture, std::move(sink), std::make_shared<Save>(), false);
}

std::shared_ptr<Save> Snapshotter::submit(const std::shared_ptr<Capture>& capture,
                                          std::unique_ptr<store::Sink> sink, std::shared_ptr<Save> save,
                                          bool eager) {
  State& state = *state_;
  if (getpid() != state.process) fail("cannot save from a forked process; make a new Checkpointer in it");
  save->capture_ = capture;
  {
    const MutexLock lock(save->mutex_);
    save->stats_.raw_bytes = capture->raw_bytes();
  }
  {
    const MutexLock lock(state.submit_mutex);
    for (; state.recent.size() >= kMostPending; state.recent.pop_front()) state.recent.front()->wait();
    state.pool->make_room_for(capture->raw_bytes());
    state.lane.start(capture);

    auto job = std::make_shared<Job>(Job{capture, std::move(sink), save, {}});
    for (const std::shared_ptr<Region>& region : capture->regions()) {
      const size_t set = Capture::kFirstRegion + job->readers.size();
      region->attach(job->readers.emplace_back(std::make_shared<RegionReader>(capture, set, save)));
    }
    state.writer.push([this, job = std::move(job)] { run(std::move(*job)); });
    state.recent.push_back(save);
  }
  capture->fence(Capture::kEager);
  capture->fence(Capture::kEagerOnDevice);
  for (size_t i = 0; eager && i < capture->regions().size(); ++i) capture->fence(Capture::kFirstRegion + i);
  save->add_stall(save->watch_.seconds());
  return save;
}

void Snapshotter::run(Job job) {
  std::exception_ptr error;
  std::string path;
  uint64_t stored_bytes = 0;
  double durable_seconds = 0;
  try {
    store::RankReport report;
    try {
      const std::unique_ptr<store::WriteFile> file = job.sink->open();
      report = write_file(*job.capture, *file, state_->options.codec, state_->threads);
    } catch (...) {
      job.capture->fail(std::current_exception());
      job.capture->end();
      job.sink->abandon(std::current_exception());
      throw;
    }
    stored_bytes = report.file.size;
    path = job.sink->commit(std::move(report));
    durable_seconds = job.save->watch_.seconds();
    job.sink->tidy();
  } catch (...) {
    error = std::current_exception();
  }

  // The process may exit once the save has ended, and must not while the driver is pinning.
  state_->pool->await_all_pinning();
  // Whoever sees the save end may tear down what the sink refers to, or take the folder's lock.
  const std::shared_ptr<Save> save = std::move(job.save);
  job = {};
  {
    const MutexLock lock(save->mutex_);
    save->path_ = std::move(path);
    save->stats_.stored_bytes = stored_bytes;
    save->stats_.durable_seconds = durable_seconds;
  }
  save->end(std::move(error));
}

std::vector<uint64_t> Snapshotter::digests(const Request& request) {
  std::vector<uint64_t> digests = host_digests(request.sources, state_->threads);
  const MutexLock lock(state_->submit_mutex);
  for (DeviceReader* reader : state_->lane.readers(request)) reader->digest(request, digests);
  return digests;
}

uint64_t Snapshotter::staging_allocated() const {
  return state_->pool->allocated_bytes();
}

std::vector<std::string> Snapshotter::take_warnings() {
  return state_->lane.take_warnings();
}

}  // namespace tidemill::snapshot
