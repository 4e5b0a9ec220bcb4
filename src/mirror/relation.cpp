#include "mirror/relation.h"

#include "store/names.h"

namespace tidemill::mirror {

Relation::Relation(const Holdings& local, const Holdings& remote)
    : local_(local), remote_(remote), theirs_(remote.newest_good()), since_(local.lineage.since) {
  for (const Held& ours : local.all) {
    if (ours.is_good() && remote.twin(ours) != nullptr) since_ = std::max(since_, ours.sequence);
  }
  if (theirs_ != nullptr && local.twin(*theirs_) == nullptr) {
    // Whatever another machine adds gets a later name than the anchor. So an earlier one is only damage.
    const store::Base& anchor = local.lineage.anchor;
    known_ = anchor == store::Base{theirs_->name, theirs_->summary.origin} ||
             theirs_->sequence < uint64_t(store::number_after(anchor.name, ""));
  }
  const Held* newest = local.newest_good();
  if (newest != nullptr && is_unsent(*newest)) unsent_ = newest;
}

bool Relation::is_unsent(const store::Checkpoint& ours) const {
  return ours.sequence > since_;
}

const Held* Relation::leader() const {
  return unsent_ != nullptr && (known_ || unsent_->step > theirs_->step) ? unsent_ : nullptr;
}

Relation::Place Relation::place_of(const store::Checkpoint& ours) const {
  if (is_unsent(ours)) return known_ || leader() != nullptr ? Place::kAfter : Place::kBefore;
  const Held* held = local_.find(store::name_of(ours.path));
  const bool is_shared = held != nullptr && remote_.twin(*held) != nullptr;
  return local_.lineage.has_left(ours.sequence) && !is_shared ? Place::kBefore : Place::kByName;
}

bool Relation::prefers(const store::Checkpoint& theirs, const store::Checkpoint& ours) const {
  if (is_fork() && is_unsent(ours)) return theirs.step >= ours.step;
  const Place place = place_of(ours);
  return place == Place::kByName ? committed_before(ours, theirs) : place == Place::kBefore;
}

std::vector<Held> Relation::merged() const {
  std::map<Place, std::vector<Held>> parts;
  for (const Held& ours : local_.all) {
    if (!ours.is_good()) continue;
    const bool is_shared = remote_.twin(ours) != nullptr;
    Held& added = parts[is_shared ? Place::kByName : place_of(ours)].emplace_back(ours);
    // Another machine may have replaced this step, so it must not win against what that one kept.
    if (!is_shared && (local_.lineage.has_left(ours.sequence) || (!known_ && !is_unsent(ours))))
      added.summary.metric.reset();
  }
  for (const Held& theirs : remote_.all) {
    if (theirs.is_good() && local_.twin(theirs) == nullptr) parts[Place::kByName].push_back(theirs);
  }
  std::ranges::stable_sort(parts[Place::kByName], store::committed_before);
  std::vector<Held> good;
  for (const auto& [place, part] : parts) good.insert(good.end(), part.begin(), part.end());
  return good;
}

std::vector<Held> Relation::lacking(const store::Retention& retention) const {
  std::vector<Held> found = kept(merged(), retention);
  std::erase_if(found, [&](const Held& each) {
    if (leader() != nullptr && each.path == leader()->path && local_.twin(each) != nullptr) return false;
    // Where two machines have each saved a checkpoint of one name, the mirror keeps the one that it has.
    const Held* theirs = remote_.find(each.name);
    return (theirs != nullptr && theirs->is_good()) || place_of(each) == Place::kBefore;
  });
  return found;
}

Lineage Relation::adoption() const {
  Lineage next{run_of(remote_), {theirs_->name, theirs_->summary.origin}, local_.last_sequence};
  // What the mirror lacks of the folder's, the other machine may have pruned or replaced.
  if (!known_) {
    next.left_until = local_.last_sequence;
    return next;
  }
  for (const Held& ours : local_.all) {
    if (!is_unsent(ours) && !local_.lineage.has_left(ours.sequence)) continue;
    if (next.left_until == 0) next.left_after = ours.sequence - 1;
    next.left_until = ours.sequence;
  }
  return next;
}

}  // namespace tidemill::mirror
