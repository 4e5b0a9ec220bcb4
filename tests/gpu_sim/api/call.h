// What every entry point does around its own work. Any thread may call it.
#pragma once

#include <cuda.h>

#include <functional>
#include <string_view>

namespace gpu_sim {

// Takes the machine's lock, counts the call, and turns what `body` throws into an error code.
CUresult call(std::string_view function, const std::function<void()>& body);

// Null for a code that the simulator never returns.
const char* describe(CUresult code);

// The thread's stream capture mode, which the driver and the runtime share.
int exchange_capture_mode(int mode);

}  // namespace gpu_sim
