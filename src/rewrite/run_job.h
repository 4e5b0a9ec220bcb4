// One rank's part in rewriting one checkpoint.
//
// Each rank writes its share of the new files, and rank 0 replaces the manifest once they are all there. They
// meet only in the checkpoint's folder, so a rank may close or die at any time.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rewrite/pace.h"
#include "rewrite/plan.h"
#include "store/folder.h"
#include "tidemill/codec.h"

namespace tidemill::rewrite {

struct RewriteOptions {
  bool differences = false;
  bool chains_grow = true;  // See FileRewrite.
  // The names of the tensors that thinning drops, given a file's metadata. Null if nothing is thinned.
  std::function<std::vector<std::string>(const std::string& metadata)> droppable = nullptr;
  CodecOptions codec = {};
  size_t threads = 0;
  size_t rank = 0;
  double timeout_seconds = 600;  // How much longer than itself a rank gives another.
};

enum class Outcome {
  kEnded,  // Done, or no longer wanted. The next plan sees what came of it.
  kFailed,
  kUnanswered,   // Another rank did not take part in time.
  kFruitless,    // It saved no space, and would not again.
  kUnsupported,  // The storage cannot replace a file.
};

// Trouble leaves the checkpoint as it was. Only rank 0's outcome means anything.
Outcome run_job(const Job& job, store::Folder& folder, const RewriteOptions& options, Pace& pace);

// For another rank: tells rank 0 not to wait for its part.
void decline_job(const Job& job, store::Folder& folder, const RewriteOptions& options, Pace& pace);

// For another rank, before its next job: waits until rank 0 has taken this job's files, or removed them.
// Returns false if rank 0 has not been heard from in time.
bool await_verdict(const Job& job, store::Folder& folder, const RewriteOptions& options, Pace& pace);

}  // namespace tidemill::rewrite
