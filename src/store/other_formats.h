// Names the files that people give to tidemill by mistake.
#pragma once

#include <string_view>

#include "store/storage.h"

namespace tidemill::store {

// Throws Error, saying what the file is and what reads it, unless it may be a tidemill file, whole or
// damaged. The message leaves the path to the caller.
void refuse_other_format(const ReadFile& file);

}  // namespace tidemill::store
