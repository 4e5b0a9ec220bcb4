#include "engine/lanes.h"

#include "base/first_error.h"

namespace tidemill::engine {

DeviceBytes allocate(const std::shared_ptr<device::Device>& device, size_t bytes) {
  struct Owner {
    std::shared_ptr<device::Device> device;
    device::Memory memory;
  };
  const auto owner = std::make_shared<Owner>(Owner{device, device->allocate(bytes)});
  return {{owner, owner->memory.get()}, bytes};
}

Lanes::Lanes(device::Device& device, Timeline& timeline, const PipelineOptions& options)
    : up{"upload", device.make_stream()},
      compute{"compute", nullptr},
      down{"download", device.make_stream()},
      collective{"collective", options.ranks > 1 ? device.make_stream() : nullptr},
      timeline_(timeline),
      options_(options) {}

std::shared_ptr<device::Event> Lanes::submit(Lane& lane, std::string_view name, size_t block,
                                             const Access& access, const std::function<void()>& work) {
  device::Stream& stream = *lane.stream;
  const bool computes = &lane == &compute;
  const auto arrived = computes ? stream.record_timed() : nullptr;
  for (const Slot* slot : access.reads) {
    if (slot->written) stream.wait(slot->written);
  }
  for (const Slot* slot : access.writes) {
    if (slot->written) stream.wait(slot->written);
    for (const auto& read : slot->reads) stream.wait(read);
  }
  const auto start = stream.record_timed();
  // Work that throws may have queued a part of itself, and on many ranks the schedule goes on.
  FirstError error;
  error.attempt(work);
  std::shared_ptr<device::Event> end;
  error.attempt([&] { end = stream.record_timed(); });
  if (end) {
    for (Slot* slot : access.reads) slot->reads.push_back(end);
    for (Slot* slot : access.writes) *slot = {slot->memory, end, {}};
  }
  error.rethrow();

  if (computes) timeline_.add(lane.name, "transfer_wait", block, arrived, start);
  timeline_.add(lane.name, name, block, start, end);
  if (!computes && !options_.overlap) {
    const double blocked = timeline_.now();
    end->synchronize();
    timeline_.add(compute.name, "transfer_wait", block, blocked);
  }
  return end;
}

void Lanes::poison(Lane& lane, Slot& slot, size_t bytes) {
  if (!options_.poison) return;
  submit(lane, "poison", 0, {{}, {&slot}},
         [&] { lane.stream->fill(slot.memory.bytes().first(bytes), kNanByte); });
}

void Lanes::upload(std::string_view name, size_t block, Slot& slot, ConstBytes from) {
  poison(up, slot, from.size());
  submit(up, name, block, {{}, {&slot}}, [&] {
    up.stream->upload({slot.memory.data.get(), from.data(), from.size()});
  });
}

std::shared_ptr<device::Event> Lanes::download(std::string_view name, size_t block, Slot& slot, Bytes to) {
  return submit(down, name, block, {{&slot}, {}}, [&] {
    down.stream->download({to.data(), slot.memory.data.get(), to.size()});
  });
}

void Lanes::finish() {
  FirstError error;
  error.attempt([&] { compute.stream->synchronize(); });
  const double computed = timeline_.now();
  for (const Lane* lane : {&up, &collective, &down}) {
    if (lane->stream) error.attempt([&] { lane->stream->synchronize(); });
  }
  timeline_.add("compute", "transfer_wait", 0, computed);
  error.attempt([&] { timeline_.settle(*compute.stream); });
  error.rethrow();
}

}  // namespace tidemill::engine
