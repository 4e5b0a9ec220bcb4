// Copies chunks from a device into pinned blocks of the staging pool, and stages them once they have landed.
// Copies go in groups, so that the link stays busy while the host looks away. For one thread and one save.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "snapshot/capture.h"

namespace tidemill::snapshot {

class Downloads {
 public:
  Downloads(std::shared_ptr<device::Device> device, device::Stream& stream, Capture& capture);
  // Waits for the copies, whose blocks somebody else may be given next.
  ~Downloads();

  // Queues a copy of the rows, as the bytes of `chunk`. With `joins`, they lie in the same allocation as the
  // last ones, and so may share a copy with them. These three wait if the pool is full.
  void fetch(Captured chunk, const codec::TileView& rows, bool joins);
  void fetch(Captured chunk, ConstBytes bytes, bool joins);
  // Gives `chunk` that many bytes, which the caller writes at once.
  std::byte* place(Captured chunk, size_t size);

  // Ends a group, and returns the event that its copies come before.
  std::shared_ptr<device::Event> close_group();
  size_t closed_groups() const { return staged_groups_ + groups_.size(); }
  // Stages the groups up to that count, which the caller knows to have landed.
  void stage_groups(size_t count);
  // The same, but waits for them.
  void await_groups(size_t count);
  // Waits for every copy, stages it, and lets go of the pool.
  void release();

 private:
  struct Group {
    std::vector<Captured> chunks;
    std::shared_ptr<device::Event> landed;
  };

  void fetch_rows(Captured chunk, device::Copy copy, bool joins);
  void take_block();
  void send_run();

  const std::shared_ptr<device::Device> device_;
  device::Stream& stream_;
  Capture& capture_;
  Block block_;
  size_t used_ = 0;
  // A copy that the next chunk may still lengthen.
  device::Copy run_;
  std::vector<Captured> open_;
  std::deque<Group> groups_;
  size_t staged_groups_ = 0;
};

}  // namespace tidemill::snapshot
