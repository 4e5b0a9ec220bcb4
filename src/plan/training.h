// The memory and time that the Engine needs for a model, from its sizes alone. Pure arithmetic.
// Everything is a double, so that no count that a user types can overflow.
#pragma once

#include <optional>
#include <vector>

#include "plan/saving.h"

namespace tidemill {

struct PlannedBlock {
  double parameters = 0;
  double trainable = 0;
};

struct PlannedModel {
  PlannedBlock outer;  // embeddings, final norm and head, which stay on the device
  std::vector<PlannedBlock> layers;
  double largest_tensor = 0;  // elements
  double hidden_size = 0;
  double vocab_size = 0;
  double active_share = 1;  // of the layers' parameters that one token uses; below 1 with experts
};

struct Workload {
  double element_bytes = 4;  // of the compute dtype
  bool streaming = false;
  double tokens = 0;                    // in a step, padding included
  double working_bytes = 0;             // PyTorch's tensors while one layer or the loss runs
  double runtime_bytes = 0;             // the interpreter, the libraries and the checkpoint writers
  std::optional<double> staging_bytes;  // by default, half of the host memory that is to spare
};

struct Hardware {
  bool device_is_host = false;
  double host_bytes = 0;
  std::optional<double> device_bytes;
  double flops = 0;
  double link_speed = 0;    // each way
  double update_speed = 0;  // parameters a second through the host's AdamW
};

struct TrainingPlan {
  double parameters = 0;
  double trainable = 0;

  double state_bytes = 0;  // masters and moments, which is also a checkpoint before compression
  double gradient_bytes = 0;
  double spilled_bytes = 0;
  double runtime_bytes = 0;
  double host_bytes = 0;     // all of the above, and the device's if that is the host
  double staging_bytes = 0;  // on top, and only while storage is behind

  double slot_bytes = 0;
  double input_bytes = 0;
  double working_bytes = 0;
  double device_bytes = 0;

  bool fits_host = false;
  bool fits_device = false;

  double tokens_to_hide_transfers = 0;
  double step_seconds = 0;
  double stored_bytes = 0;
  double write_seconds = 0;
  double stall_seconds = 0;
};

// `path.staging_bytes` is replaced by the plan's own.
TrainingPlan plan_training(const PlannedModel& model, const Workload& work, const Hardware& hardware,
                           SavePath path);

}  // namespace tidemill
