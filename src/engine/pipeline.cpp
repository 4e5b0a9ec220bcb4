#include "engine/pipeline.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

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
      ranks_(options.ranks),
      lanes_(*device_, optimizer_->timeline(), options) {
  if (optimizer_->blocks().size() < 2) fail("cannot train a model with no layers");
  std::array<size_t, kSlots> weight_bytes{};
  std::array<size_t, kSlots> gradient_bytes{};
  size_t ahead = 0;
  for (size_t block = 0; block <= layer_count(); ++block) {
    const size_t slot = slot_of(block);
    weight_bytes[slot] = std::max(weight_bytes[slot], host(block).weights.size());
    gradient_bytes[slot] = std::max(gradient_bytes[slot], host(block).gradient_bytes());
    if (host(block).weights.on_disk())
      ahead = std::max(ahead, ring_demand(block, host(block).weights.size()));
  }
  kept_[0].slot.memory = allocate(device_, ranks_ * weight_bytes[0]);
  for (size_t slot = 0; slot < 2; ++slot)
    streamed_[slot].memory = allocate(device_, ranks_ * weight_bytes[1 + slot]);
  for (size_t slot = 0; slot < kSlots; ++slot)
    gradients_[slot].memory = allocate(device_, ranks_ * gradient_bytes[slot]);
  if (ranks_ > 1) sharing_.emplace(device_, lanes_, ranks_, weight_bytes, gradient_bytes);
  // Only what crosses the link is pinned: never the moments or the lower halves.
  for (const auto& block : optimizer_->blocks()) pinned_.push_back(device_->pin(block->weights.memory()));
  for (const Bytes buffer : optimizer_->gradient_buffers()) pinned_.push_back(device_->pin(buffer));
  if (ahead == 0) return;
  read_ahead_.emplace(ahead, [this](const offload::Done& done) { optimizer_->wait_for_disk(done); });
  pinned_.push_back(device_->pin(read_ahead_->memory()));
}

void Pipeline::keep_weights(const std::set<size_t>& layers) {
  std::erase_if(kept_, [&](const auto& kept) { return kept.first > 0 && !layers.contains(kept.first - 1); });
  for (const size_t layer : layers) {
    if (kept_.contains(layer + 1)) continue;
    // The inputs of a larger run may be in the way. Each run allocates its own.
    inputs_.clear();
    input_memory_ = {};
    DeviceBytes memory = allocate(device_, ranks_ * host(layer + 1).weights.size());
    kept_[layer + 1].slot.memory = std::move(memory);
  }
}

Slot& Pipeline::weight_slot(size_t block) {
  return kept_.contains(block) ? kept_.at(block).slot : streamed_[block % 2];
}

DeviceBytes Pipeline::weights(size_t block) const {
  if (kept_.contains(block)) return kept_.at(block).slot.memory;
  return streamed_[block % 2].memory.slice(0, ranks_ * host(block).weights.size());
}

DeviceBytes Pipeline::gradient(size_t block) const {
  return gradients_[slot_of(block)].memory.slice(0, ranks_ * host(block).gradient_bytes());
}

DeviceBytes Pipeline::input(size_t layer) const {
  return inputs_.at(input_slot(layer)).memory;
}

size_t Pipeline::device_bytes() const {
  size_t bytes = input_memory_.size + (sharing_ ? sharing_->device_bytes() : 0);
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
  if (sharing_ && run.collectives == nullptr) fail("a run on {} ranks needs their collectives", ranks_);
  const size_t stride = round_up(run.input_bytes, kInputAlignment);
  inputs_.clear();
  const size_t needed = input_slots * stride;
  if (input_memory_.size < needed || input_memory_.size > std::max(needed, run.input_room)) {
    input_memory_ = {};
    input_memory_ = allocate(device_, needed);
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
  lanes_.compute.stream = device_->caller_stream(run.compute_stream);
}

void Pipeline::guarded(const std::function<void()>& schedule) {
  error_ = {};
  transfers_failed_ = false;
  {
    const Raised running(running_);
    error_.attempt([&] {
      if (sharing_) {
        sharing_->begin(*run_.collectives);
        agree_on_frozen_weights();
      }
      schedule();
    });
  }
  FirstError error = std::exchange(error_, {});
  error.attempt([&] { lanes_.finish(); });
  if (read_ahead_) read_ahead_->reset();
  for (auto& [block, kept] : kept_) kept.slot.forget_events();
  for (Slot& slot : streamed_) slot.forget_events();
  for (Slot& slot : gradients_) slot.forget_events();
  if (sharing_) sharing_->end();
  if (!error) return;
  if (sharing_) forget_frozen_weights();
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
  const auto before_commit = [&] {
    const Raised running(running_);
    layers.before_commit();
  };
  if (!sharing_) return optimizer_->finish(before_commit);
  return optimizer_->finish(before_commit, [&](double mine) {
    const Raised running(running_);
    return run.collectives->total(mine);
  });
}

void Pipeline::evaluate(Layers& layers, const Run& run) {
  training_ = false;
  prepare({run.compute_stream, run.input_bytes, 0, run.input_room, run.collectives}, 2);
  guarded([&] { run_forward(layers); });
}

}  // namespace tidemill::engine
