// What checkpoints cost in a month of 30 days, and how often to take them. Pure arithmetic.
#pragma once

#include "plan/saving.h"

namespace tidemill {

struct Job {
  double checkpoint_bytes = 0;
  double gpus = 1;
  double interval_seconds = 0;
  double step_seconds = 0;  // forward and backward, during which a lazy save reads in place
  double kept = 0;
  double gpu_hour_price = 0;
  double gib_month_price = 0;
  double seconds_between_failures = 0;  // of the whole job
};

struct Cost {
  double stored_bytes = 0;  // these three for one checkpoint
  double write_seconds = 0;
  double stall_seconds = 0;
  double written_bytes = 0;  // from here on for a month
  double idle_gpu_hours = 0;
  double idle_cost = 0;
  double storage_cost = 0;
  double total_cost = 0;      // idle and storage
  double lost_work_cost = 0;  // redoing what came after the last durable checkpoint
  double advised_interval_seconds = 0;
  double advised_cost = 0;  // total and lost work at that interval
};

struct Costs {
  Cost blocking;
  Cost compressed;
  Cost lazy;  // also compressed
};

Costs monthly_costs(const Job& job, const SavePath& path);

// Daly's refinement of Young's sqrt(2 * stall * seconds_between_failures): the compute time between saves.
double daly_interval(double stall_seconds, double seconds_between_failures);

}  // namespace tidemill
