// The order of a run's work. pipeline.cpp has the memory that it uses.
#include "engine/pipeline.h"

#include <algorithm>

namespace tidemill::engine {

size_t Pipeline::run_forward(Layers& layers) {
  const size_t count = layer_count();
  Slot* outer = &weight_slot(0);
  for (size_t block = 0; block <= count; ++block) expect_weights(block);
  upload_weights(0);
  upload_weights(1);
  bool trains_embedding = false;
  compute("embed", 0, {{outer}, {&inputs_[input_slot(0)]}}, [&] { trains_embedding = layers.embed(); });
  if (count > 1) upload_weights(2);

  const size_t first = first_trained_layer(trains_embedding);
  for (size_t layer = count; training_ && layer-- > first + 2;) {
    if (!kept_.contains(layer - 1)) expect_weights(layer - 1);
  }
  for (size_t layer = 0; layer < count; ++layer) {
    const size_t block = layer + 1;
    Slot& input = inputs_[input_slot(layer)];
    if (layer >= first && layer < run_.spilled) {
      transfer([&] { lanes_.download("input", block, input, spill_space(layer)); });
    }
    compute("forward", block, {{&weight_slot(block), &input}, {&inputs_[input_slot(layer + 1)]}},
            [&] { layers.forward(layer); });
    if (layer + 2 < count) upload_weights(block + 2);
  }
  compute("loss", 0, {{outer, &inputs_[input_slot(count)]}, {&gradients_[0]}}, [&] { layers.loss(); });
  return first;
}

size_t Pipeline::first_trained_layer(bool trains_embedding) {
  size_t first = 0;
  while (first < layer_count() && host(first + 1).gradient_bytes() == 0) ++first;
  if (first == 0 || !training_ || host(0).gradient_bytes() == 0) return first;
  // A rank without micro-batches cannot tell.
  return on_any_rank(trains_embedding) ? 0 : first;
}

// The last two layers are still in their slots, and so are their inputs.
void Pipeline::run_backward(Layers& layers, size_t first) {
  for (size_t layer = layer_count(); layer-- > first;) {
    const size_t block = layer + 1;
    compute("backward", block,
            {{&weight_slot(block), &inputs_[input_slot(layer)]}, {&gradients_[slot_of(block)]}},
            [&] { layers.backward(layer); });
    if (layer >= first + 2) {
      if (!kept_.contains(block - 2)) upload_weights(block - 2);
      if (layer - 2 < run_.spilled) {
        transfer([&] { lanes_.upload("input", block - 2, inputs_[layer % 2], spill_space(layer - 2)); });
      }
    }
    send_gradient(block);
  }
  if (host(0).gradient_bytes() == 0) return;
  compute("backward", 0, {{&weight_slot(0)}, {&gradients_[0]}}, [&] { layers.embed_backward(); });
  send_gradient(0);
}

bool Pipeline::own(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (...) {
    if (!sharing_) throw;
    error_.attempt([] { throw; });
    return false;
  }
}

void Pipeline::compute(std::string_view name, size_t block, const Access& access,
                       const std::function<void()>& work) {
  if (!error_) own([&] { lanes_.submit(lanes_.compute, name, block, access, work); });
}

void Pipeline::transfer(const std::function<void()>& work) {
  transfers_failed_ = transfers_failed_ || !own(work);
}

bool Pipeline::on_any_rank(bool mine) {
  error_.rethrow();
  return sharing_ ? run_.collectives->any(mine) : mine;
}

// How much of a kept block is gathered must not differ between the ranks.
void Pipeline::agree_on_frozen_weights() {
  const auto is_stale = [&](const auto& kept) {
    return kept.second.frozen_since != optimizer_->overwrites();
  };
  if (on_any_rank(std::ranges::any_of(kept_, is_stale))) forget_frozen_weights();
}

void Pipeline::forget_frozen_weights() {
  for (auto& [block, kept] : kept_) kept.frozen_since.reset();
}

// The trainable weights come first, and are as large as their gradient.
size_t Pipeline::stale_bytes(size_t block) const {
  const auto kept = kept_.find(block);
  const bool has_frozen = kept != kept_.end() && kept->second.frozen_since == optimizer_->overwrites();
  return has_frozen ? host(block).gradient_bytes() : host(block).weights.size();
}

void Pipeline::expect_weights(size_t block) {
  offload::Array& weights = host(block).weights;
  if (!weights.on_disk()) return;
  transfer([&] { read_ahead_->expect(weights, stale_bytes(block), optimizer_->update_waiter(block)); });
}

// The host's copy is safe until the upload ends, because its next update follows the layer's backward.
void Pipeline::upload_weights(size_t block) {
  const size_t bytes = stale_bytes(block);
  Slot& slot = sharing_ ? sharing_->weights(block) : weight_slot(block);
  transfer([&] {
    optimizer_->wait_for(block);
    const offload::Array& weights = host(block).weights;
    if (bytes > 0 && weights.on_disk()) {
      lanes_.poison(lanes_.up, slot, bytes);
      lanes_.submit(lanes_.up, "weights", block, {{}, {&slot}}, [&] {
        read_ahead_->upload(weights, slot.memory.bytes().first(bytes), *lanes_.up.stream);
      });
    } else if (bytes > 0) {
      lanes_.upload("weights", block, slot, weights.memory().first(bytes));
    }
    uploaded_bytes_ += bytes;
  });
  if (sharing_ && bytes > 0) sharing_->gather(block, host(block).layout, bytes, weight_slot(block));
  const auto kept = kept_.find(block);
  if (kept != kept_.end()) kept->second.frozen_since = optimizer_->overwrites();
}

void Pipeline::send_gradient(size_t block) {
  if (host(block).gradient_bytes() == 0) return;
  Slot& whole = gradients_[slot_of(block)];
  if (!sharing_) return download_gradient(block, whole);
  if (error_) {
    // No rank's streaming update takes a sum that has these in it.
    lanes_.submit(lanes_.compute, "backward", block, {{}, {&whole}},
                  [&] { lanes_.compute.stream->fill(whole.memory.bytes(), kNanByte); });
  }
  sharing_->reduce(block, host(block).layout, whole);
  if (!error_) transfer([&] { download_gradient(block, sharing_->gradient(block)); });
}

void Pipeline::download_gradient(size_t block, Slot& slot) {
  Lane& down = lanes_.down;
  if (optimizer_->gradient_on_disk(block)) {
    lanes_.submit(down, "gradient", block, {{&slot}, {}}, [&] {
      optimizer_->land_on_disk(block, [&](uint64_t offset, Bytes to) {
        down.stream->download({to.data(), slot.memory.data.get() + offset, to.size()});
        return down.stream->record();
      });
    });
  } else {
    optimizer_->land(block, lanes_.download("gradient", block, slot, optimizer_->gradient(block)));
  }
  lanes_.poison(down, slot, slot.memory.size);
}

}  // namespace tidemill::engine
