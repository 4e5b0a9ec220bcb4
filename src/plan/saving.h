// How long one checkpoint takes to write, and how long training stands still for it. Pure arithmetic.
// Throughout plan/, sizes are bytes, times are seconds and speeds are bytes a second.
#pragma once

namespace tidemill {

struct SavePath {
  double ratio = 1;
  double storage_speed = 0;  // of stored bytes
  double codec_speed = 0;    // of raw bytes
  double copy_speed = 0;     // from live tensors into staging
  double staging_bytes = 0;
};

// Encoding and writing overlap, so the slower of the two sets the pace.
double write_seconds(double raw_bytes, const SavePath& path);

// The wait at the fence, which comes `window_seconds` after a lazy save began.
double lazy_stall_seconds(double raw_bytes, double window_seconds, const SavePath& path);

}  // namespace tidemill
