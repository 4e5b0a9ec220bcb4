// Streams and events, as lazy as CUDA allows: work runs only once something waits for it, on the thread that
// waits. So a missing wait shows as stale data every time. Guarded by the machine's lock.
#pragma once

#include <cuda.h>

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "machine/settings.h"

namespace gpu_sim {

struct Stream : std::enable_shared_from_this<Stream> {
  enum class Kind { kLegacy, kBlocking, kNonBlocking };

  int device = 0;
  Kind kind = Kind::kLegacy;
  bool destroyed = false;
  bool polled = false;
  uint64_t finished = 0;
  std::deque<std::function<void()>> pending;

  uint64_t queued() const { return finished + pending.size(); }
  void run_until(uint64_t position);
  void finish() { run_until(queued()); }

  // Whether the work up to `position` is done. The first poll says no, and the second does the work, so that
  // a loop of polls ends.
  bool poll(uint64_t position);
};

struct Event {
  using Time = std::optional<std::chrono::steady_clock::time_point>;

  int device = 0;
  bool timed = false;
  // The latest record, if any.
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
  std::shared_ptr<Time> time;

  void finish() const {
    if (stream) stream->run_until(position);
  }
};

float milliseconds_between(const Event& start, const Event& end);

class Streams {
 public:
  explicit Streams(const Settings& settings);

  CUstream create_stream(int device, unsigned flags);
  void destroy_stream(CUstream handle);
  // The null handle is the legacy default stream of `current_device`.
  Stream& stream(CUstream handle, int current_device);

  CUevent create_event(int device, unsigned flags);
  void destroy_event(CUevent handle);
  Event& event(CUevent handle);

  void enqueue(Stream& stream, std::function<void()> work);
  void record(Event& event, Stream& stream);
  void wait(Stream& stream, const Event& event);
  void finish_device(int device);
  void finish_all();

 private:
  const Settings& settings_;
  // As real pointers are. PyTorch takes an odd handle for the number of a stream of its own.
  static constexpr uintptr_t kHandleAlignment = 16;
  // Handles are never used twice, so a use after destruction is always refused.
  uintptr_t next_handle_ = 0x1000;
  std::map<int, std::shared_ptr<Stream>> legacy_;
  std::map<CUstream, std::shared_ptr<Stream>> streams_;
  std::map<CUevent, Event> events_;
};

}  // namespace gpu_sim
