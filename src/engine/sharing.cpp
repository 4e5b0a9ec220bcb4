#include "engine/sharing.h"

#include <utility>

namespace tidemill::engine {

Sharing::Sharing(const std::shared_ptr<device::Device>& device, Lanes& lanes, size_t ranks,
                 const std::array<size_t, kSlots>& weight_bytes,
                 const std::array<size_t, kSlots>& gradient_bytes)
    : lanes_(lanes), ranks_(ranks) {
  for (size_t slot = 0; slot < kSlots; ++slot) {
    weights_[slot].memory = allocate(device, weight_bytes[slot]);
    gradients_[slot].memory = allocate(device, gradient_bytes[slot]);
  }
}

void Sharing::begin(Collectives& collectives) {
  collectives_ = &collectives;
  lost_ = false;
  // The caller's own collectives may still be queued, and two communicators at once can deadlock a GPU.
  lanes_.collective.stream->wait(lanes_.compute.stream->record());
}

void Sharing::end() {
  for (Slot& slot : weights_) slot.forget_events();
  for (Slot& slot : gradients_) slot.forget_events();
}

size_t Sharing::device_bytes() const {
  size_t bytes = 0;
  for (size_t slot = 0; slot < kSlots; ++slot)
    bytes += weights_[slot].memory.size + gradients_[slot].memory.size;
  return bytes;
}

Exchange Sharing::describe(size_t block, const Layout& layout, size_t bytes, Slot& share, Slot& whole) const {
  Exchange exchange{block,
                    share.memory.slice(0, bytes),
                    whole.memory.slice(0, ranks_ * bytes),
                    {},
                    lanes_.collective.stream->handle()};
  for (size_t index = 0; index < layout.parameters.size(); ++index) {
    const Piece piece{layout.offsets[index] * layout.element_bytes, layout.weight_bytes(index)};
    if (piece.offset < bytes && piece.bytes > 0) exchange.pieces.push_back(piece);
  }
  return exchange;
}

void Sharing::launch(void (Collectives::*operation)(const Exchange&), Exchange exchange) {
  // This rethrows the lane's error, so that the step does not go on computing without its weights.
  if (lost_) lanes_.collective.stream->synchronize();
  lanes_.collective.stream->launch([this, operation, exchange = std::move(exchange)] {
    if (lost_) return;
    try {
      (collectives_->*operation)(exchange);
    } catch (...) {
      lost_ = true;
      throw;
    }
  });
}

void Sharing::gather(size_t block, const Layout& layout, size_t bytes, Slot& whole) {
  Slot& share = weights(block);
  lanes_.poison(lanes_.collective, whole, ranks_ * bytes);
  lanes_.submit(lanes_.collective, "gather", block, {{&share}, {&whole}},
                [&] { launch(&Collectives::gather, describe(block, layout, bytes, share, whole)); });
}

void Sharing::reduce(size_t block, const Layout& layout, Slot& whole) {
  Slot& share = gradient(block);
  lanes_.submit(lanes_.collective, "reduce", block, {{&whole}, {&share}}, [&] {
    Exchange exchange = describe(block, layout, layout.trainable * layout.element_bytes, share, whole);
    // The padding between the pieces counts in the norm.
    lanes_.collective.stream->fill(exchange.share.bytes(), 0);
    launch(&Collectives::reduce, std::move(exchange));
  });
  lanes_.poison(lanes_.collective, whole, whole.memory.size);
}

}  // namespace tidemill::engine
