// Moves the model through the device a layer at a time: while one layer computes, the next one's weights
// upload and the previous one's gradient downloads. Only the training thread calls it. The loop itself never
// waits for the device, only for the optimizer and the disk; a run ends with the streams idle, even if it
// throws. On many ranks only a share of each layer crosses the link, and engine/sharing.h does the rest.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "base/first_error.h"
#include "device/device.h"
#include "engine/lanes.h"
#include "engine/optimizer.h"
#include "engine/sharing.h"
#include "offload/read_ahead.h"

namespace tidemill::engine {

// The computation. Each call puts its work on the caller's stream, and may use block 0's buffers and those
// named here. It covers all of the step's micro-batches.
class Layers {
 public:
  virtual ~Layers() = default;
  // Writes input(0). Returns whether a trainable parameter lies before the first layer.
  virtual bool embed() = 0;
  // From weights(layer + 1) and input(layer), writes input(layer + 1).
  virtual void forward(size_t layer) = 0;
  // Reads the last layer's output, which is the input of the layer after it.
  virtual void loss() = 0;
  // From weights(layer + 1) and input(layer), writes all of gradient(layer + 1).
  virtual void backward(size_t layer) = 0;
  // Completes gradient(0).
  virtual void embed_backward() = 0;
  // The last chance to abandon a deferred step, by throwing. Nothing is waited for after it.
  virtual void before_commit() {}
};

struct Run {
  uintptr_t compute_stream = 0;
  // Of one layer's input, over all micro-batches.
  size_t input_bytes = 0;
  // The inputs of this many of the first layers wait on the host. The last two layers' never do.
  size_t spilled = 0;
  // The device memory that this run can spare for inputs. A larger buffer from an earlier run is given back.
  size_t input_room = SIZE_MAX;
  // Needed on many ranks. All of them must have kept the same layers' weights; all else here may differ.
  Collectives* collectives = nullptr;
};

class Pipeline {
 public:
  Pipeline(std::shared_ptr<device::Device> device, std::shared_ptr<Optimizer> optimizer,
           const PipelineOptions& options = {});

  StepOutcome step(Layers& layers, const Run& run, double lr);
  // Calls embed, forward and loss only, with room for just two inputs.
  void evaluate(Layers& layers, const Run& run);

  // Gives exactly these layers device memory of their own. Their weights then cross the link once a step, and
  // the frozen ones only once. If this throws, some of the layers have it.
  void keep_weights(const std::set<size_t>& layers);

  // Only keep_weights moves a block. A layer that is not kept shares its address with every second layer.
  DeviceBytes weights(size_t block) const;
  DeviceBytes gradient(size_t block) const;
  // Only for the current run.
  DeviceBytes input(size_t layer) const;

  // For a caller that a Layers method reaches, such as a signal handler: the state is no one step's now.
  bool running() const { return running_; }
  device::Device& device() const { return *device_; }
  // All the device memory that the pipeline holds.
  size_t device_bytes() const;
  // The part of it that is for layer inputs. A run that needs more allocates it anew.
  size_t input_capacity() const { return input_memory_.size; }
  // Of weights, since the pipeline was made.
  uint64_t uploaded_bytes() const { return uploaded_bytes_; }

 private:
  struct KeptWeights {
    Slot slot;
    // The optimizer's count of overwrites when the frozen weights were uploaded.
    std::optional<uint64_t> frozen_since;
  };

  size_t layer_count() const { return optimizer_->blocks().size() - 1; }
  Block& host(size_t block) const { return *optimizer_->blocks().at(block); }
  size_t input_slot(size_t layer) const;
  Slot& weight_slot(size_t block);
  void prepare(const Run& run, size_t input_slots);
  void guarded(const std::function<void()>& schedule);

  // Returns the first layer that backward must reach.
  size_t run_forward(Layers& layers);
  void run_backward(Layers& layers, size_t first);

  // This rank's own work. On many ranks its error is held, and the schedule goes on for the others' sake.
  bool own(const std::function<void()>& work);
  // Is left out after any error.
  void compute(std::string_view name, size_t block, const Access& access, const std::function<void()>& work);
  // Is left out only after one of its kind, since the other ranks compute with what this one uploads.
  void transfer(const std::function<void()>& work);
  // Throws the error that is held, if there is one.
  bool on_any_rank(bool mine);
  size_t first_trained_layer(bool trains_embedding);
  void agree_on_frozen_weights();
  void forget_frozen_weights();

  size_t stale_bytes(size_t block) const;
  void expect_weights(size_t block);
  void upload_weights(size_t block);
  void send_gradient(size_t block);
  void download_gradient(size_t block, Slot& slot);
  Bytes spill_space(size_t layer) const;

  // In the order that lets each be destroyed before what it uses.
  std::shared_ptr<device::Device> device_;
  std::shared_ptr<Optimizer> optimizer_;
  size_t ranks_;
  std::optional<offload::ReadAhead> read_ahead_;
  std::vector<device::Memory> pinned_;
  Buffer spill_;
  device::Memory spill_pinned_;
  DeviceBytes input_memory_;
  // By block. Block 0 is always among them.
  std::map<size_t, KeptWeights> kept_;
  std::array<Slot, 2> streamed_;
  std::array<Slot, kSlots> gradients_;
  std::vector<Slot> inputs_;
  uint64_t uploaded_bytes_ = 0;
  Run run_;
  bool training_ = false;
  bool running_ = false;
  FirstError error_;
  bool transfers_failed_ = false;
  std::optional<Sharing> sharing_;
  Lanes lanes_;
};

}  // namespace tidemill::engine
