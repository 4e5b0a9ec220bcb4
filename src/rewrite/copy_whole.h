// Copies a checkpoint so that the copy needs no other.
#pragma once

#include <functional>
#include <string>

#include "store/reader.h"

namespace tidemill::rewrite {

// `folder` is new or empty. The manifest is written last, and the copy is durable on return. A thinned
// checkpoint stays thinned. `proceed` is called between chunks, on any thread, and may throw.
void copy_whole(store::Reader& checkpoint, store::Storage& storage, const std::string& folder,
                const std::function<void()>& proceed = nullptr);

}  // namespace tidemill::rewrite
