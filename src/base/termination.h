// Keeps SIGTERM from ending a process too early. Thread-safe.
#pragma once

#include <memory>

namespace tidemill {

// While the result lives, a SIGTERM that would have ended the process waits. It takes effect once all the
// delays that began before it have ended. A process that handles or ignores SIGTERM is left as it is.
std::shared_ptr<void> delay_termination();

// For a worker whose parent handles SIGTERM and still needs it. A scheduler signals every process of a job,
// and the worker ignores that. The parent's own SIGTERM ends it with status 0, as PyTorch's workers do.
void heed_termination_from_parent_only();

}  // namespace tidemill
