#include "engine/make_optimizer.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "engine/process_local.h"

namespace tidemill::engine {

std::shared_ptr<Optimizer> make_optimizer(std::vector<std::vector<Parameter>> layout,
                                          const StateOptions& state, OptimizerOptions options) {
  const std::vector<int> tiers = state.tiers.empty() ? std::vector<int>(layout.size()) : state.tiers;
  if (tiers.size() != layout.size()) {
    fail("expected a tier for each of {} blocks, found {}", layout.size(), tiers.size());
  }
  for (const int tier : tiers) {
    if (tier < 0 || tier > int(Tier::kWeights)) fail("expected a tier from 0 to 4, found {}", tier);
  }
  std::shared_ptr<offload::Disk> disk;
  if (!state.folders.empty()) disk = make_process_local<offload::Disk>(state.folders, state.most_spare_bytes);
  if (std::ranges::all_of(tiers, [](int tier) { return tier == 0; }))
    options.claim = std::exchange(disk, nullptr);

  std::vector<std::shared_ptr<Block>> blocks;
  blocks.reserve(layout.size());
  for (size_t block = 0; block < layout.size(); ++block) {
    blocks.push_back(
        make_process_local<Block>(std::move(layout[block]), state.bfloat16, disk, Tier(tiers[block])));
  }
  return make_process_local<Optimizer>(std::move(blocks), options);
}

}  // namespace tidemill::engine
