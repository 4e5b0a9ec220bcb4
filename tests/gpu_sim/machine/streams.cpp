#include "machine/streams.h"

#include <utility>

#include "kernel/address_spaces.h"
#include "machine/refusal.h"

namespace gpu_sim {
namespace {

std::shared_ptr<Stream> make_stream(int device, Stream::Kind kind) {
  auto stream = std::make_shared<Stream>();
  stream->device = device;
  stream->kind = kind;
  return stream;
}

void order_after(Stream& stream, Stream& earlier) {
  if (earlier.pending.empty()) return;
  stream.pending.emplace_back(
      [earlier = earlier.shared_from_this(), position = earlier.queued()] { earlier->run_until(position); });
}

}  // namespace

void Stream::run_until(uint64_t position) {
  while (finished < position) {
    pending.front()();
    pending.pop_front();
    ++finished;
    polled = false;
  }
}

bool Stream::poll(uint64_t position) {
  if (finished < position && std::exchange(polled, true)) run_until(position);
  return finished >= position;
}

float milliseconds_between(const Event& start, const Event& end) {
  require(start.timed && end.timed, CUDA_ERROR_INVALID_HANDLE, "an event was made without timing");
  require(start.time && end.time, CUDA_ERROR_INVALID_HANDLE, "an event was never recorded");
  if (!*start.time || !*end.time) throw Refusal{CUDA_ERROR_NOT_READY};
  return std::chrono::duration<float, std::milli>(**end.time - **start.time).count();
}

Streams::Streams(const Settings& settings) : settings_(settings) {
  for (int device = 0; device < kMostDevices; ++device)
    legacy_[device] = make_stream(device, Stream::Kind::kLegacy);
}

CUstream Streams::create_stream(int device, unsigned flags) {
  require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags");
  auto* handle = reinterpret_cast<CUstream>(next_handle_ += kHandleAlignment);
  streams_[handle] = make_stream(device, flags != 0 ? Stream::Kind::kNonBlocking : Stream::Kind::kBlocking);
  return handle;
}

void Streams::destroy_stream(CUstream handle) {
  require(streams_.contains(handle), CUDA_ERROR_INVALID_HANDLE, "no such stream");
  // Its pending work still has to run.
  stream(handle, 0).destroyed = true;
  std::erase_if(streams_,
                [](const auto& entry) { return entry.second->destroyed && entry.second->pending.empty(); });
}

Stream& Streams::stream(CUstream handle, int current_device) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return *legacy_.at(current_device);
  const auto found = streams_.find(handle);
  require(found != streams_.end() && !found->second->destroyed, CUDA_ERROR_INVALID_HANDLE, "no such stream");
  return *found->second;
}

CUevent Streams::create_event(int device, unsigned flags) {
  require(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_VALUE,
          "unknown flags");
  auto* handle = reinterpret_cast<CUevent>(next_handle_ += kHandleAlignment);
  events_[handle].device = device;
  events_[handle].timed = (flags & CU_EVENT_DISABLE_TIMING) == 0;
  return handle;
}

void Streams::destroy_event(CUevent handle) {
  require(events_.erase(handle) != 0, CUDA_ERROR_INVALID_HANDLE, "no such event");
}

Event& Streams::event(CUevent handle) {
  require(events_.contains(handle), CUDA_ERROR_INVALID_HANDLE, "no such event");
  return events_.at(handle);
}

void Streams::enqueue(Stream& stream, std::function<void()> work) {
  // The legacy default stream and the blocking streams of its device take turns.
  if (stream.kind == Stream::Kind::kBlocking) order_after(stream, *legacy_.at(stream.device));
  if (stream.kind == Stream::Kind::kLegacy) {
    for (const auto& [handle, other] : streams_) {
      if (other->kind == Stream::Kind::kBlocking && other->device == stream.device)
        order_after(stream, *other);
    }
  }
  stream.pending.push_back(std::move(work));
  if (settings_.eager) stream.finish();
}

void Streams::record(Event& event, Stream& stream) {
  require(event.device == stream.device, CUDA_ERROR_INVALID_HANDLE,
          "the event and the stream belong to different devices");
  event.time = std::make_shared<Event::Time>();
  enqueue(stream, [time = event.time] { *time = std::chrono::steady_clock::now(); });
  event.stream = stream.shared_from_this();
  event.position = stream.queued();
}

void Streams::wait(Stream& stream, const Event& event) {
  // The copy keeps the present record, whatever becomes of the event.
  enqueue(stream, [event] { event.finish(); });
}

void Streams::finish_device(int device) {
  legacy_.at(device)->finish();
  for (const auto& [handle, stream] : streams_) {
    if (stream->device == device) stream->finish();
  }
}

void Streams::finish_all() {
  for (const auto& [device, stream] : legacy_) finish_device(device);
}

}  // namespace gpu_sim
