#include "plan/saving.h"

#include <algorithm>

namespace tidemill {
namespace {

double drain_speed(const SavePath& path) {
  return std::min(path.codec_speed, path.storage_speed * path.ratio);
}

}  // namespace

double write_seconds(double raw_bytes, const SavePath& path) {
  return raw_bytes / drain_speed(path);
}

double lazy_stall_seconds(double raw_bytes, double window_seconds, const SavePath& path) {
  const double drain = drain_speed(path);
  const double unread = std::max(0.0, raw_bytes - drain * window_seconds);
  // The writer goes on while the fence copies. What staging cannot hold leaves only at the writer's pace.
  return std::max(unread / (path.copy_speed + drain), (unread - path.staging_bytes) / drain);
}

}  // namespace tidemill
