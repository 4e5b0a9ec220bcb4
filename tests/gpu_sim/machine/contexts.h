// Each device's primary context, and each thread's stack of them, whose top is also the runtime's current
// device. Guarded by the machine's lock.
#pragma once

#include <cuda.h>

#include <optional>
#include <set>

#include "machine/counters.h"
#include "machine/settings.h"

namespace gpu_sim {

class Contexts {
 public:
  Contexts(const Settings& settings, Counters& counters) : settings_(settings), counters_(counters) {}

  void check_device(int device) const;
  CUcontext retain(int device);
  bool is_active(int device) const { return active_.contains(device); }

  void push(CUcontext context);
  CUcontext pop();
  // Replaces the top of the stack, or with null, removes it.
  void set_current(CUcontext context);
  CUcontext current() const;
  std::optional<int> current_device() const;

 private:
  int device_of(CUcontext context) const;

  const Settings& settings_;
  Counters& counters_;
  std::set<int> active_;
};

}  // namespace gpu_sim
