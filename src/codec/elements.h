// How the codec sees each dtype.
#pragma once

#include "codec/chunk.h"
#include "codec/model.h"

namespace tidemill::codec {

// Throws if the tile is empty or over the size limit.
Grid grid_of(ChunkShape shape);

FloatLayout float_layout(DType dtype);

}  // namespace tidemill::codec
