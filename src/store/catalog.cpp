#include "store/catalog.h"

namespace tidemill::store {
namespace {

constexpr size_t kEntriesListedPerCall = 64;

}  // namespace

CommitStrategy::Scan& Catalog::current() {
  budget_ += kEntriesListedPerCall;
  if (budget_ < scan_.named.size() && is_valid()) return scan_;
  forget();
  const uint64_t before = stamp();
  scan_ = strategy_.scan();
  stamp_ = before;
  budget_ = 0;
  return scan_;
}

void Catalog::add(Checkpoint checkpoint) {
  remove(checkpoint.path);
  scan_.named.push_back(std::move(checkpoint));
}

void Catalog::remove(const std::string& path) {
  std::erase_if(scan_.named, [&](const Checkpoint& each) { return each.path == path; });
}

}  // namespace tidemill::store
