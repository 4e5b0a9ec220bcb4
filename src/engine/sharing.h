// Joins the ranks' shares of a block on the device, and divides its gradient among them, on a lane of its
// own. It owns the share-sized slots that uploads and downloads use. Only the training thread calls it.
#pragma once

#include <array>
#include <atomic>
#include <vector>

#include "engine/lanes.h"
#include "engine/optimizer.h"

namespace tidemill::engine {

// One parameter's bytes in a share. In the whole block, rank r's are at `ranks * offset + r * bytes`.
struct Piece {
  size_t offset = 0;
  size_t bytes = 0;
};

struct Exchange {
  size_t block = 0;
  DeviceBytes share;
  DeviceBytes whole;
  std::vector<Piece> pieces;
  uintptr_t stream = 0;
};

// The other ranks. Every rank's pipeline makes the same calls in the same order.
//
// A rank whose own work fails still makes every gather and reduce up to the next `any` or `total`, so that no
// other is left waiting. It throws in place of that call, and its caller then tells the others, whose call
// must throw too.
class Collectives {
 public:
  virtual ~Collectives() = default;
  // These two are launched on a stream (see Stream::launch), and throw only if contact is lost.
  // Writes every rank's share into the whole.
  virtual void gather(const Exchange& exchange) = 0;
  // Writes into the share the sum, in float32, of this rank's part of every rank's whole.
  virtual void reduce(const Exchange& exchange) = 0;

  // These two are called by the training thread, and wait for the other ranks.
  virtual bool any(bool mine) = 0;
  // The same bits on every rank. A step is committed if this returns.
  virtual double total(double sum_of_squares) = 0;
};

class Sharing {
 public:
  // The sizes are those of the largest share that each slot must hold.
  Sharing(const std::shared_ptr<device::Device>& device, Lanes& lanes, size_t ranks,
          const std::array<size_t, kSlots>& weight_bytes, const std::array<size_t, kSlots>& gradient_bytes);

  void begin(Collectives& collectives);
  // For when the lanes are idle.
  void end();

  Slot& weights(size_t block) { return weights_[slot_of(block)]; }
  Slot& gradient(size_t block) { return gradients_[slot_of(block)]; }
  // Of the parameters in the first `bytes` of the share.
  void gather(size_t block, const Layout& layout, size_t bytes, Slot& whole);
  void reduce(size_t block, const Layout& layout, Slot& whole);
  size_t device_bytes() const;

 private:
  Exchange describe(size_t block, const Layout& layout, size_t bytes, Slot& share, Slot& whole) const;
  void launch(void (Collectives::*operation)(const Exchange&), Exchange exchange);

  Lanes& lanes_;
  size_t ranks_;
  std::array<Slot, kSlots> weights_;
  std::array<Slot, kSlots> gradients_;
  Collectives* collectives_ = nullptr;
  std::atomic<bool> lost_ = false;
};

}  // namespace tidemill::engine
