#include "engine/pipeline.h"

#include <algorithm>

#include "base/fail.h"
#include "base/first_error.h"

namespace tidemill::engine {
namespace {

constexpr size_t kInputAlignment = 256;

// Holds a flag true for a scope.
class Raised {
 public:
  explicit Raised(bool& flag) : flag_(flag) { flag_ = true; }
  Raised(const Raised&) = delete;
  Raised& operator=(const Raised&) = delete;
  ~Raised() { flag_ = false; }

 private:
  bool& flag_;
};

}  // namespace

Pipeline::Pipeline(std::shared_ptr<device::Device> device, std::shared_ptr<Optimizer> optimizer,
                   const PipelineOptions& options)
    : device_(std::move(device)),
      optimizer_(std::move(optimizer)),
      options_(options),
      up_{"upload", device_->make_stream()},
      compute_{"compute", nullptr},
      down_{"download", device_->make_stream()} {
  if (optimizer_->blocks().size() < 2) fail("cannot train a model with no layers");
  std::array<size_t, 2> weight_bytes{};
  std::array<size_t, kSlots> gradient_bytes{};
  size_t ahead = 0;
  for (size_t block = 0; block <= layer_count(); ++block) {
    const size_t slot = slot_of(block);
    if (block > 0) weight_bytes[block % 2] = std::max(weight_bytes[block % 2], host(block).weights.size());
    gradient_bytes[slot] = std::max(gradient_bytes[slot], host(block).gradient_bytes());
    if (host(block).weights.on_disk())
      ahead = std::max(ahead, ring_demand(block, host(block).weights.size()));
  }
  kept_[0].slot.memory = allocate(host(0).weights.size());
  for (size_t slot = 0; slot < 2; ++slot) streamed_[slot].memory = allocate(weight_bytes[slot]);
  for (size_t slot = 0; slot < kSlots; ++slot) gradients_[slot].memory = allocate(gradient_bytes[slot]);
  // Only what crosses the link is pinned: never the moments or the lower halves.
  for (const auto& block : optimizer_->blocks()) pinned_.push_back(device_->pin(block->weights.memory()));
  for (const Bytes buffer : optimizer_->gradient_buffers()) pinned_.push_back(device_->pin(buffer));
  if (ahead == 0) return;
  read_ahead_.emplace(ahead, [this](const offload::Done& done) { optimizer_->wait_for_disk(done); });
  pinned_.push_back(device_->pin(read_ahead_->memory()));
}

DeviceBytes Pipeline::allocate(size_t bytes) {
  struct Owner {
    std::shared_ptr<device::Device> device;
    device::Memory memory;
  };
  const auto owner = std::make_shared<Owner>(Owner{device_, device_->allocate(bytes)});
  return {{owner, owner->memory.get()}, bytes};
}

void Pipeline::keep_weights(const std::set<size_t>& layers) {
  std::erase_if(kept_, [&](const auto& kept) { return kept.first > 0 && !layers.contains(kept.first - 1); });
  for (const size_t layer : layers) {
    if (kept_.contains(layer + 1)) continue;
    // The inputs of a larger run may be in the way. Each run allocates its own.
    inputs_.clear();
    input_memory_ = {};
    DeviceBytes memory = allocate(host(layer + 1).weights.size());
    kept_[layer + 1].slot.memory = std::move(memory);
  }
}

Pipeline::Slot& Pipeline::weight_slot(size_t block) {
  return kept_.contains(block) ? kept_.at(block).slot : streamed_[block % 2];
}

DeviceBytes Pipeline::weights(size_t block) const {
  if (kept_.contains(block)) return kept_.at(block).slot.memory;
  return streamed_[block % 2].memory.slice(0, host(block).weights.size());
}

DeviceBytes Pipeline::gradient(size_t block) const {
  return gradients_[slot_of(block)].memory.slice(0, host(block).gradient_bytes());
}

DeviceBytes Pipeline::input(size_t layer) const {
  return inputs_.at(input_slot(layer)).memory;
}

size_t Pipeline::device_bytes() const {
  size_t bytes = input_memory_.size;
  for (const auto& [block, kept] : kept_) bytes += kept.slot.memory.size;
  for (const Slot& slot : streamed_) bytes += slot.memory.size;
  for (const Slot& slot : gradients_) bytes += slot.memory.size;
  return bytes;
}

// Spilled inputs pass through two slots, in which the two that follow them then stay.
size_t Pipeline::input_slot(size_t layer) const {
  return !training_ || layer < run_.spilled + 2 ? layer % 2 : layer - run_.spilled;
}

Bytes Pipeline::spill_space(size_t layer) const {
  return spill_.bytes().subspan(layer * round_up(run_.input_bytes, kInputAlignment), run_.input_bytes);
}

void Pipeline::prepare(const Run& run, size_t input_slots) {
  const size_t stride = round_up(run.input_bytes, kInputAlignment);
  inputs_.clear();
  const size_t needed = input_slots * stride;
  if (input_memory_.size < needed || input_memory_.size > std::max(needed, run.input_room)) {
    input_memory_ = {};
    input_memory_ = allocate(needed);
  }
  if (run.spilled * stride > spill_.size()) {
    spill_pinned_.reset();
    spill_ = {};
    Buffer larger = offload::unshared_buffer(run.spilled * stride);
    spill_pinned_ = device_->pin(larger.bytes());
    spill_ = std::move(larger);
  }
  for (size_t slot = 0; slot < input_slots; ++slot) {
    inputs_.push_back({input_memory_.slice(slot * stride, run.input_bytes), nullptr, {}});
  }
  run_ = run;
  compute_.stream = device_->caller_stream(run.compute_stream);
}

void Pipeline::guarded(const std::function<void()>& schedule) {
  FirstError error;
  {
    const Raised running(running_);
    error.attempt(schedule);
  }
  error.attempt([&] { compute_.stream->synchronize(); });
  const double computed = optimizer_->timeline().now();
  error.attempt([&] { up_.stream->synchronize(); });
  error.attempt([&] { down_.stream->synchronize(); });
  optimizer_->timeline().add("compute", "transfer_wait", 0, computed);
  error.attempt([&] { optimizer_->timeline().settle(*compute_.stream); });
  if (read_ahead_) read_ahead_->reset();
  const auto forget_events = [](Slot& slot) { slot = {slot.memory, nullptr, {}}; };
  for (auto& [block, kept] : kept_) forget_events(kept.slot);
  std::ranges::for_each(streamed_, forget_events);
  std::ranges::for_each(gradients_, forget_events);
  if (!error) return;
  // Whether the state is torn is known only once the streaming updates already queued have run.
  error.attempt([&] { optimizer_->wait_for_all(); });
  error.rethrow();
}

StepOutcome Pipeline::step(Layers& layers, const Run& run, double lr) {
  if (run.spilled > 0 && run.spilled + 2 > layer_count()) {
    fail("cannot spill the inputs of {} of {} layers", run.spilled, layer_count());
  }
  optimizer_->begin(lr);
  training_ = true;
  prepare(run, layer_count() + 1 - run.spilled);
  guarded([&] { run_backward(layers, run_forward(layers)); });
  return optimizer_->finish([&] {
    const Raised running(running_);
    layers.before_commit();
  });
}

void Pipeline::evaluate(Layers& layers, const Run& run) {
  training_ = false;
  prepare({run.compute_stream, run.input_bytes, 0, run.input_room}, 2);
  guarded([&] { run_forward(layers); });
}

size_t Pipeline::run_forward(Layers& layers) {
  const size_t count = layer_count();
  Slot* outer = &weight_slot(0);
  for (size_t block = 0; block <= count; ++block) expect_weights(block);
  upload_weights(0);
  upload_weights(1);
  bool trains_embedding = false;
  submit(compute_, "embed", 0, {{outer}, {&inputs_[input_slot(0)]}},
         [&] { trains_embedding = layers.embed(); });
  if (count > 1) upload_weights(2);

  size_t first = 0;
  while (!trains_embedding && first < count && host(first + 1).gradient_bytes() == 0) ++first;
  for (size_t layer = count; training_ && layer-- > first + 2;) {
    if (!kept_.contains(layer - 1)) expect_weights(layer - 1);
  }
  for (size_t layer = 0; layer < count; ++layer) {
    const size_t block = layer + 1;
    Slot& input = inputs_[input_slot(layer)];
    if (layer >= first && layer < run_.spilled) download("input", block, input, spill_space(layer));
    submit(compute_, "forward", block, {{&weight_slot(block), &input}, {&inputs_[input_slot(layer + 1)]}},
           [&] { layers.forward(layer); });
    if (layer + 2 < count) upload_weights(block + 2);
  }
  submit(compute_, "loss", 0, {{outer, &inputs_[input_slot(count)]}, {&gradients_[0]}},
         [&] { layers.loss(); });
  return first;
}

// The last two layers are still in their slots, and so are their inputs.
void Pipeline::run_backward(Layers& layers, size_t first) {
  for (size_t layer = layer_count(); layer-- > first;) {
    const size_t block = layer + 1;
    submit(compute_, "backward", block,
           {{&weight_slot(block), &inputs_[input_slot(layer)]}, {&gradients_[slot_of(block)]}},
           [&] { layers.backward(layer); });
    if (layer >= first + 2) {
      if (!kept_.contains(block - 2)) upload_weights(block - 2);
      if (layer - 2 < run_.spilled) upload("input", block - 2, inputs_[layer % 2], spill_space(layer - 2));
    }
    download_gradient(block);
  }
  if (host(0).gradient_bytes() == 0) return;
  submit(compute_, "backward", 0, {{&weight_slot(0)}, {&gradients_[0]}}, [&] { layers.embed_backward(); });
  download_gradient(0);
}

// Every use of a slot goes through here: a read follows the last write, and a write follows every use.
std::shared_ptr<device::Event> Pipeline::submit(Lane& lane, std::string_view name, size_t block,
                                                const Access& access, const std::function<void()>& work) {
  device::Stream& stream = *lane.stream;
  const bool computes = &lane == &compute_;
  const auto arrived = computes ? stream.record_timed() : nullptr;
  for (const Slot* slot : access.reads) {
    if (slot->written) stream.wait(slot->written);
  }
  for (const Slot* slot : access.writes) {
    if (slot->written) stream.wait(slot->written);
    for (const auto& read : slot->reads) stream.wait(read);
  }
  const auto start = stream.record_timed();
  work();
  auto end = stream.record_timed();
  for (Slot* slot : access.reads) slot->reads.push_back(end);
  for (Slot* slot : access.writes) *slot = {slot->memory, end, {}};

  Timeline& timeline = optimizer_->timeline();
  if (computes) timeline.add(lane.name, "transfer_wait", block, arrived, start);
  timeline.add(lane.name, name, block, start, end);
  if (!computes && !options_.overlap) {
    const double blocked = timeline.now();
    end->synchronize();
    timeline.add(compute_.name, "transfer_wait", block, blocked);
  }
  return end;
}

void Pipeline::poison(Lane& lane, Slot& slot, size_t bytes) {
  if (!options_.poison) return;
  submit(lane, "poison", 0, {{}, {&slot}},
         [&] { lane.stream->fill(slot.memory.bytes().first(bytes), 0xFF); });
}

void Pipeline::upload(std::string_view name, size_t block, Slot& slot, ConstBytes from) {
  poison(up_, slot, from.size());
  submit(up_, name, block, {{}, {&slot}}, [&] {
    up_.stream->upload({slot.memory.data.get(), from.data(), from.size()});
  });
}

std::shared_ptr<device::Event> Pipeline::download(std::string_view name, size_t block, Slot& slot, Bytes to) {
  return submit(down_, name, block, {{&slot}, {}}, [&] {
    down_.stream->download({to.data(), slot.memory.data.get(), to.size()});
  });
}

// The trainable weights come first, and are as large as their gradient.
size_t Pipeline::stale_bytes(size_t block) const {
  const auto kept = kept_.find(block);
  const bool has_frozen = kept != kept_.end() && kept->second.frozen_since == optimizer_->overwrites();
  return has_frozen ? host(block).gradient_bytes() : host(block).weights.size();
}

void Pipeline::expect_weights(size_t block) {
  offload::Array& weights = host(block).weights;
  if (weights.on_disk()) read_ahead_->expect(weights, stale_bytes(block), optimizer_->update_waiter(block));
}

// The host's copy is safe until the upload ends, because its next update follows the layer's backward.
void Pipeline::upload_weights(size_t block) {
  optimizer_->wait_for(block);
  const offload::Array& weights = host(block).weights;
  const size_t bytes = stale_bytes(block);
  Slot& slot = weight_slot(block);
  if (bytes > 0 && weights.on_disk()) {
    poison(up_, slot, bytes);
    submit(up_, "weights", block, {{}, {&slot}},
           [&] { read_ahead_->upload(weights, slot.memory.bytes().first(bytes), *up_.stream); });
  } else if (bytes > 0) {
    upload("weights", block, slot, weights.memory().first(bytes));
  }
  const auto kept = kept_.find(block);
  if (kept != kept_.end()) kept->second.frozen_since = optimizer_->overwrites();
}

void Pipeline::download_gradient(size_t block) {
  if (host(block).gradient_bytes() == 0) return;
  Slot& slot = gradients_[slot_of(block)];
  if (optimizer_->gradient_on_disk(block)) {
    submit(down_, "gradient", block, {{&slot}, {}}, [&] {
      optimizer_->land_on_disk(block, [&](uint64_t offset, Bytes to) {
        down_.stream->download({to.data(), slot.memory.data.get() + offset, to.size()});
        return down_.stream->record();
      });
    });
  } else {
    optimizer_->land(block, download("gradient", block, slot, optimizer_->gradient(block)));
  }
  poison(down_, slot, slot.memory.size);
}

}  // namespace tidemill::engine
