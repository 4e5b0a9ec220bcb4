// Builds the host state and its optimizer from a description. A forked child never destroys them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/optimizer.h"

namespace tidemill::engine {

struct StateOptions {
  bool bfloat16 = false;
  // The run has these to itself for as long as the optimizer lives, even if nothing is kept in them.
  std::vector<std::string> folders = {};
  // The number of a Tier for each block. Empty keeps everything in memory.
  std::vector<int> tiers = {};
  // The most that the files may grow while a checkpoint is being saved.
  uint64_t most_spare_bytes = UINT64_MAX;
};

std::shared_ptr<Optimizer> make_optimizer(std::vector<std::vector<Parameter>> layout,
                                          const StateOptions& state, OptimizerOptions options);

}  // namespace tidemill::engine
