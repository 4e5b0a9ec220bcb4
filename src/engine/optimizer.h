// AdamW over the host state, on a thread of its own. Only the training thread calls it. A step is
//
//   begin(lr);  for each block with trainable parameters: write to gradient(block), land(block);  finish();
//
// Deferred updates start at `finish`, once the global norm is known, and run on into the next step, in block
// order. Streaming updates start at `land`, and the layers' gradients take turns in two buffers. A deferred
// gradient that is kept on disk has no buffer, and comes in through `land_on_disk`.
//
// Once an update has failed, every wait and step throws its error until the state is overwritten.
#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "device/device.h"
#include "device/work_queue.h"
#include "engine/block.h"
#include "engine/disk_update.h"
#include "engine/timeline.h"
#include "offload/write_behind.h"

namespace tidemill::engine {

struct OptimizerOptions {
  AdamWOptions adamw;
  std::optional<double> max_grad_norm;
  bool streaming = false;
  size_t threads = 1;
  // Kept for as long as the optimizer lives.
  std::shared_ptr<void> claim = nullptr;
};

struct StepOutcome {
  double grad_norm = 0;
  // False if the gradient was not finite.
  bool applied = false;
};

// Block 0 is what lies outside the layers, and block i + 1 is layer i. The first has a buffer to itself, and
// the layers alternate between two more.
inline constexpr size_t kSlots = 3;
constexpr size_t slot_of(size_t block) {
  return block == 0 ? 0 : 1 + block % 2;
}

// How much of a block's weights or gradient a ring between the disk and the device should hold.
size_t ring_demand(size_t block, size_t bytes);

class Optimizer {
 public:
  // Reserves the space on the blocks' disk.
  Optimizer(std::vector<std::shared_ptr<Block>> blocks, const OptimizerOptions& options);

  void begin(double lr);
  // Waits until the buffer is free.
  Bytes gradient(size_t block);
  // The gradient is whole once `arrival` has passed, or now without one.
  void land(size_t block, std::shared_ptr<device::Event> arrival);
  bool gradient_on_disk(size_t block) const { return gradients_[buffer_of(block)].on_disk(); }
  // Fetches the gradient in pieces, as fast as the disk takes them.
  void land_on_disk(size_t block, const offload::Fetch& fetch);
  // `before_commit` runs after the last wait, and abandons a deferred step by throwing. A streaming step is
  // already applied by then, so it never calls it. If this is one rank's share of the model, `total` comes
  // last, and turns its gradient's sum of squares into that of all ranks.
  StepOutcome finish(const std::function<void()>& before_commit = {},
                     const std::function<double(double)>& total = {});

  // Until the block, or every block, has had the updates queued so far.
  void wait_for(size_t block);
  void wait_for_all();
  // Lets any thread wait for the block's updates queued so far, whether or not they succeed.
  std::function<void()> update_waiter(size_t block);
  // Waits, and puts that on the timeline.
  void wait_for_disk(const offload::Done& done);

  // Whether the state is no one step's: some blocks were updated or overwritten and others were not.
  bool torn() const { return torn_; }
  // For one rank's share, which may be whole itself and yet at another step than the others.
  void tear() { torn_ = true; }
  // The error of the update that tore it, if one did.
  std::exception_ptr failure() const;
  uint64_t steps() const { return steps_; }
  // On return, no update or checkpoint uses the host state, and it counts as torn until end_overwrite.
  void begin_overwrite();
  void end_overwrite(uint64_t steps);
  // Frozen weights change only when this does.
  uint64_t overwrites() const { return overwrites_; }

  const std::vector<std::shared_ptr<Block>>& blocks() const { return blocks_; }
  // All the memory that gradients are downloaded to.
  std::vector<Bytes> gradient_buffers() const;
  // Weights, moments and gradients, in memory or on disk.
  uint64_t state_bytes() const;
  offload::Traffic disk_traffic() const { return disk_ ? disk_->volume.traffic() : offload::Traffic(); }
  Timeline& timeline() { return timeline_; }

 private:
  size_t buffer_of(size_t block) const { return options_.streaming ? slot_of(block) : block; }
  offload::Array& gradient_of(size_t block) { return gradients_[buffer_of(block)]; }
  void make_gradients();
  void open_disk();
  void add_to_norm(size_t block, std::function<double()> measure);
  void update(size_t index, const AdamWStep& step);
  void set_failure(std::exception_ptr failure);
  void throw_if_failed() const;
  void queue_update(size_t block, const AdamWStep& step);
  void wait(device::WorkQueue::Ticket ticket, size_t block);

  const std::vector<std::shared_ptr<Block>> blocks_;
  const OptimizerOptions options_;
  const std::shared_ptr<offload::Disk> disk_;
  std::deque<offload::Array> gradients_;
  std::vector<device::WorkQueue::Ticket> gradient_read_;
  std::vector<device::WorkQueue::Ticket> block_updated_;
  double lr_ = 0;
  uint64_t steps_ = 0;
  uint64_t overwrites_ = 0;
  // Written by the queue's thread, in the order of `land`, so thread timing cannot change its rounding.
  double sum_of_squares_ = 0;
  std::atomic<bool> torn_ = false;
  mutable Mutex failure_mutex_;
  std::exception_ptr failure_ GUARDED_BY(failure_mutex_);
  Timeline timeline_;
  DiskUpdate disk_update_;
  std::optional<offload::WriteBehind> write_behind_;
  device::WorkQueue queue_;  // Last, so that it drains while the rest is alive.
};

}  // namespace tidemill::engine
