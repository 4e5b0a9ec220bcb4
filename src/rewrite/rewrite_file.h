// Writes one rank's file of a checkpoint again: against a base, thinned, or whole. It holds the indexes and a
// few megabytes for each thread. The readers are the caller's, and nobody else uses them meanwhile.
#pragma once

#include <functional>
#include <string>
#include <unordered_set>
#include <vector>

#include "store/reader.h"

namespace tidemill::rewrite {

// The damage is in the new base, and not in the checkpoint that is rewritten.
class DamagedBase : public Error {
 public:
  using Error::Error;
};

struct FileRewrite {
  store::Reader* source = nullptr;
  size_t rank = 0;
  store::Reader* base = nullptr;  // Null to make it whole.
  // The same rank's files of the checkpoints whose base the source is.
  std::vector<const store::RankFile*> dependents;
  std::unordered_set<std::string> drop;
  // Whether newer checkpoints will become differences while this one stays, which lengthens its chains.
  bool chains_grow = true;
  CodecOptions codec;
  size_t threads = 1;
  // Called between chunks, on any thread. It may wait, or throw.
  std::function<void()> proceed;
};

// The file is durable on return. Each new difference has been decoded and compared.
store::FileIdentity rewrite_file(const FileRewrite& rewrite, store::WriteFile& file);

}  // namespace tidemill::rewrite
