// Encodes every chunk of a capture on several threads and streams the file out: header, chunks, index.
#pragma once

#include "snapshot/capture.h"
#include "store/manifest.h"
#include "store/storage.h"

namespace tidemill::snapshot {

// The file is finished only if the capture is whole and verified. Otherwise this throws.
store::RankReport write_file(Capture& capture, store::WriteFile& file, CodecOptions options, size_t threads);

}  // namespace tidemill::snapshot
