// The host state of one layer, or of what lies outside the layers: float32 masters and Adam's moments, in
// flat arrays that start as zeros, each in memory or on disk. Whoever writes does so under `region`.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/buffer.h"
#include "base/parallel.h"
#include "engine/adamw.h"
#include "engine/layout.h"
#include "engine/narrow.h"
#include "offload/disk.h"
#include "snapshot/host_tensor.h"

namespace tidemill::engine {

enum class Plane : uint8_t { kMaster, kExpAvg, kExpAvgSq, kBytes };

// How much of a block is on disk. Each includes those before it.
enum class Tier : uint8_t { kInMemory, kMoments, kLowerHalves, kGradients, kWeights };

// The gradient's norm is summed in runs of this many elements, wherever the gradient lies.
inline constexpr size_t kItemElements = 1 << 18;

class Block : public std::enable_shared_from_this<Block> {
 public:
  // With `bfloat16`, masters are held as two halves, and weights and gradients are bfloat16. All of an
  // optimizer's blocks have the same disk, or none. With one, a save copies nothing to memory in any tier.
  Block(std::vector<Parameter> parameters, bool bfloat16, std::shared_ptr<offload::Disk> on = nullptr,
        Tier level = Tier::kInMemory);

  // Where a parameter starts, in elements, in the weights and in the gradient.
  size_t offset(size_t parameter) const { return layout.offsets.at(parameter); }
  snapshot::HostTensor tensor(size_t parameter, Plane plane);
  // Whether what is stored of a parameter is all of its value, with nothing rounded away.
  bool is_exact(size_t parameter) const;

  size_t gradient_bytes() const { return layout.trainable * layout.element_bytes; }

  // Each thread touches its share of the trainable parameters, which puts those pages on its socket. These
  // come before any other use of that memory, from the thread that will call `update`. The moments are apart
  // so that they take no room until they are needed, and the first `update` places them if nothing else has.
  void place_weights_and_gradient(ConstBytes gradient, size_t threads) const;
  void place_moments(size_t threads);

  // Neither result depends on `threads`. `update` is for a block that is all in memory.
  double sum_of_squares(ConstBytes gradient, size_t threads) const;
  void update(const AdamWStep& step, ConstBytes gradient, size_t threads);

  // Before an update: frees the trainable memory from the snapshots that hold it.
  void make_writable();
  // Updates the elements from `first` on, wherever `slice` has them.
  void update_slice(const AdamWStep& step, size_t first, const AdamWSlice& slice) const;

  const Layout layout;
  const std::shared_ptr<offload::Disk> disk;
  const Tier tier;
  const std::shared_ptr<snapshot::Region> region = std::make_shared<snapshot::Region>();
  // What the device computes with.
  offload::Array weights;
  offload::Array lower;
  offload::Array exp_avg;
  offload::Array exp_avg_sq;

 private:
  offload::Array make_array(size_t bytes, offload::Ranges used, Tier on_disk_from) const;
  std::shared_ptr<snapshot::Backing> bytes_of(offload::Array& array, size_t start, size_t bytes) const;
  snapshot::HostTensor handle(DType dtype, Shape shape, std::shared_ptr<snapshot::Backing> backing);
  snapshot::HostTensor float32_tensor(offload::Array& array, size_t parameter);
  snapshot::HostTensor stored_tensor(size_t parameter, Plane plane);
  Shares shares(size_t threads) const;
  void place(ConstBytes plane, size_t bytes_each, size_t threads) const;

  std::map<size_t, Residual> residuals_;
  bool moments_placed_ = false;
};

}  // namespace tidemill::engine
