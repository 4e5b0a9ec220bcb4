#include "plan/cost.h"

#include <algorithm>
#include <cmath>

namespace tidemill {
namespace {

constexpr double kHour = 3600;
constexpr double kMonth = 30 * 24 * kHour;
constexpr double kGiB = 1 << 30;

// One way of saving. `stall` holds while each write ends before the next begins.
struct Method {
  double ratio;
  double write;
  double stall;
};

Cost cost_at(double interval, const Job& job, const Method& method) {
  const double gpu_second_price = job.gpus * job.gpu_hour_price / kHour;
  // A save waits for the one before it, so saves are never closer than one takes to write.
  const double period = std::max(interval, method.write);
  const double saves = kMonth / period;
  Cost cost;
  cost.stored_bytes = job.checkpoint_bytes / method.ratio;
  cost.write_seconds = method.write;
  cost.stall_seconds = std::min(period, method.stall + period - interval);
  cost.written_bytes = saves * cost.stored_bytes;
  cost.idle_gpu_hours = saves * cost.stall_seconds * job.gpus / kHour;
  cost.idle_cost = saves * cost.stall_seconds * gpu_second_price;
  cost.storage_cost = job.kept * cost.stored_bytes / kGiB * job.gib_month_price;
  cost.total_cost = cost.idle_cost + cost.storage_cost;
  // A failure loses half a period on average, and what was computed while the last save was not yet durable.
  const double lost = period / 2 + method.write - method.stall;
  cost.lost_work_cost = kMonth * std::min(1.0, lost / job.seconds_between_failures) * gpu_second_price;
  return cost;
}

Cost cost_of(const Job& job, const Method& method) {
  Cost cost = cost_at(job.interval_seconds, job, method);
  const double daly = daly_interval(method.stall, job.seconds_between_failures) + method.stall;
  cost.advised_interval_seconds = std::max({daly, method.write, job.step_seconds});
  const Cost advised = cost_at(cost.advised_interval_seconds, job, method);
  cost.advised_cost = advised.total_cost + advised.lost_work_cost;
  return cost;
}

}  // namespace

double daly_interval(double stall_seconds, double seconds_between_failures) {
  const double share = stall_seconds / (2 * seconds_between_failures);
  if (share >= 1) return seconds_between_failures;
  const double young = std::sqrt(2 * stall_seconds * seconds_between_failures);
  return young * (1 + std::sqrt(share) / 3 + share / 9) - stall_seconds;
}

Costs monthly_costs(const Job& job, const SavePath& path) {
  const double plain = job.checkpoint_bytes / path.storage_speed;
  const double packed = write_seconds(job.checkpoint_bytes, path);
  const double fence = lazy_stall_seconds(job.checkpoint_bytes, job.step_seconds, path);
  return {.blocking = cost_of(job, {1, plain, plain}),
          .compressed = cost_of(job, {path.ratio, packed, packed}),
          .lazy = cost_of(job, {path.ratio, packed, fence})};
}

}  // namespace tidemill
