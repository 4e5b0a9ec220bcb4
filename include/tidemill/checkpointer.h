// Lazy checkpoints for a C++ training loop. One thread at a time uses a Checkpointer.
//
//   Checkpointer checkpointer("runs/a", {.keep = 3});
//   int64_t step = checkpointer.restore(state).value_or(0);
//   while (++step <= steps) {
//     ...                     // Read the state freely.
//     checkpointer.fence();   // Before writing to it.
//     ...
//     if (step % 100 == 0) checkpointer.save(step, state);
//   }
//   checkpointer.wait();
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tidemill/codec.h"
#include "tidemill/file.h"

namespace tidemill {

struct SaveStats {
  uint64_t raw_bytes = 0;
  uint64_t stored_bytes = 0;
  double stall_seconds = 0;    // In `save` and at fences.
  double durable_seconds = 0;  // From the call of `save` to the commit.
};

struct CheckpointerOptions {
  size_t keep = 0;         // The newest this many; 0 keeps all.
  int64_t keep_every = 0;  // And every step that is a multiple of this.
  CodecOptions codec = {};
  // The most memory for copies made at a fence. By default the smaller of the state and half of what is free.
  std::optional<uint64_t> staging_bytes = {};
  // Told of a damaged checkpoint that was passed over, and the like. By default, standard error is.
  std::function<void(const std::string&)> warn = {};
};

class Checkpointer {
 public:
  explicit Checkpointer(const std::filesystem::path& folder, CheckpointerOptions options = {});
  // Waits for pending saves. A failure that nobody has asked about can then only go to `warn`.
  ~Checkpointer();

  // Returns at once. The tensors stay unchanged and alive until `fence` or `wait` has returned. Tensors on a
  // GPU are read after the work queued so far on its default stream. Throws an earlier save's failure.
  void save(int64_t step, const Tensors& state);

  // Returns once the tensors of pending saves may change.
  void fence();

  // Returns once every save is durable, with the figures of the last. Throws the first failure.
  SaveStats wait();

  // Fills the tensors from the newest good checkpoint and returns its step; empty if there are no
  // checkpoints. Throws CorruptionError if there are some and all are damaged.
  std::optional<int64_t> restore(const Tensors& state);

  // In the order of their commits.
  std::vector<int64_t> steps();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tidemill
