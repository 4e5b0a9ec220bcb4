#include "base/content_hash.h"

#include <xxhash.h>

#include <memory>
#include <new>

#include "base/dtype.h"
#include "base/fail.h"

namespace tidemill {

std::string content_hash(const std::vector<std::pair<std::string, TensorView>>& parts) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(), XXH3_freeState);
  if (!state) throw std::bad_alloc();
  XXH3_128bits_reset(state.get());
  for (const auto& [text, tensor] : parts) {
    XXH3_128bits_update(state.get(), text.data(), text.size());
    XXH3_128bits_update(state.get(), tensor.data, byte_size(tensor.dtype, tensor.shape));
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(state.get());
  return formatted("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace tidemill
