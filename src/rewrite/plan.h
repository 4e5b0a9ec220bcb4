// Which of a folder's checkpoints to store in another form. It knows nothing of storage or threads.
//
// Differences point from an older checkpoint to a newer one, so the oldest can always be pruned. The two
// newest stand alone, and the newest is nobody's base, so no one file takes both of them with it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "store/manifest.h"
#include "store/retention.h"

namespace tidemill::rewrite {

struct Form {
  std::optional<store::Base> base;
  bool thinned = false;

  bool operator==(const Form&) const = default;
};

struct Known {
  store::Base self;
  store::Keep keep = store::Keep::kYes;
  Form form;
  // It is good, and no link. Others are neither rewritten nor taken as a base.
  bool usable = true;
  bool stuck = false;  // Its rewrites keep failing, so it may go on needing the base that it has.
  std::vector<std::string> pinned_by;  // Names.
};

struct Job {
  store::Base checkpoint;
  Form form;
  // It only saves space, so it may wait, and is dropped if it saves none.
  bool optional = false;
  std::string token;
  size_t ranks = 1;  // That share the work.
};

// `all` is oldest first, and so are the jobs, which must run in that order. They have no tokens yet.
std::vector<Job> plan(std::span<const Known> all, bool differences);

std::string encode_jobs(std::span<const Job> jobs);
std::vector<Job> decode_jobs(std::string_view bytes);

}  // namespace tidemill::rewrite
