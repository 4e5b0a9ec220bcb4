// The host state of one layer, or of what lies outside the layers: float32 masters and Adam's moments, in
// flat arrays that start as zeros. Tensors that decay come first, then the other trainable ones, then the
// frozen, so moments and gradients cover a prefix. Whoever writes does so under `region`.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/buffer.h"
#include "base/parallel.h"
#include "engine/adamw.h"
#include "engine/narrow.h"
#include "snapshot/host_tensor.h"

namespace tidemill::engine {

struct Parameter {
  Shape shape;
  bool trainable = true;
  // For a frozen one that is held as it was published, with no master: kBFloat16, kFloat16 or kUInt8.
  std::optional<DType> stored = {};
};

enum class Plane : uint8_t { kMaster, kExpAvg, kExpAvgSq, kBytes };

class Block : public std::enable_shared_from_this<Block> {
 public:
  // With `bfloat16`, masters are held as two halves, and weights and gradients are bfloat16.
  Block(std::vector<Parameter> parameters, bool bfloat16);

  // Where a parameter starts, in elements, in the weights and in the gradient.
  size_t offset(size_t parameter) const { return offsets_.at(parameter); }
  snapshot::HostTensor tensor(size_t parameter, Plane plane);
  // Whether what is stored of a parameter is all of its value, with nothing rounded away.
  bool is_exact(size_t parameter) const;

  // What the device computes with.
  Bytes weights() const { return weights_.bytes(); }
  size_t gradient_bytes() const { return trainable_ * element_bytes(); }

  // Each thread touches its share of the trainable parameters, which puts those pages on its socket. These
  // come before any other use of that memory, from the thread that will call `update`. The moments are apart
  // so that they take no room until they are needed, and the first `update` places them if nothing else has.
  void place_weights_and_gradient(ConstBytes gradient, size_t threads) const;
  void place_moments(size_t threads);

  // Neither result depends on `threads`.
  double sum_of_squares(ConstBytes gradient, size_t threads) const;
  void update(const AdamWStep& step, ConstBytes gradient, size_t threads);

  const std::shared_ptr<snapshot::Region> region = std::make_shared<snapshot::Region>();

 private:
  size_t element_bytes() const { return bfloat16_ ? 2 : 4; }
  snapshot::HostTensor stored_tensor(size_t parameter, Plane plane);
  Shares shares(size_t threads) const;
  void place(ConstBytes plane, size_t bytes_each, size_t threads) const;
  AdamWSlice slice(ConstBytes gradient, size_t begin, size_t end) const;

  std::vector<Parameter> parameters_;
  bool bfloat16_;
  std::vector<size_t> offsets_;
  std::map<size_t, Residual> residuals_;
  size_t decayed_ = 0;
  size_t trainable_ = 0;
  bool moments_placed_ = false;
  Buffer weights_;
  Buffer lower_;
  Buffer exp_avg_;
  Buffer exp_avg_sq_;
};

// Memory that stays out of forked children, so a DataLoader's workers do not make training copy it.
Buffer unshared_buffer(size_t bytes);

}  // namespace tidemill::engine
