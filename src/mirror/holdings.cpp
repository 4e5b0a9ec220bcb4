#include "mirror/holdings.h"

#include <cmath>

#include "store/reader.h"

namespace tidemill::mirror {
namespace {

std::string token_of(const Held& held) {
  return formatted("{:016x}", held.summary.origin.index_checksum);
}

// Of a step's copies only the newest counts. Oldest first.
std::vector<const Held*> one_a_step(const std::vector<Held>& good) {
  std::unordered_set<int64_t> seen;
  std::vector<const Held*> counted;
  for (size_t i = good.size(); i-- > 0;) {
    if (seen.insert(good[i].step).second) counted.push_back(&good[i]);
  }
  std::ranges::reverse(counted);
  return counted;
}

Holdings survey(const store::Folder& folder,
                const std::function<store::Summary(const std::string&)>& summary_of) {
  Holdings found;
  found.runs = list_runs(folder);
  const store::CommitStrategy::Scan scan = folder.scan();
  found.last_sequence = scan.last_sequence;
  for (const store::Checkpoint& each : scan.named) {
    Held held{each, std::string(store::name_of(each.path)), summary_of(each.path)};
    held.health = held.summary.health;
    if (held.health == store::Health::kNotOurs) continue;
    (is_committed(held.health) ? found.all : found.unfinished).push_back(std::move(held));
  }
  return found;
}

Holdings with_lineage(const store::Folder& folder, Holdings found) {
  if (!found.runs.empty()) found.lineage = read_lineage(folder, found.runs.front());
  return found;
}

}  // namespace

const Held* Holdings::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(
      all, store::parse_checkpoint_name(name), {},
      [](const Held& each) { return std::optional(std::pair(each.sequence, each.step)); });
  return found != all.end() && found->name == name ? &*found : nullptr;
}

const Held* Holdings::twin(const Held& other) const {
  const Held* found = find(other.name);
  return found != nullptr && found->is_good() && found->summary.origin == other.summary.origin ? found
                                                                                               : nullptr;
}

const Held* Holdings::newest_good() const {
  const auto found = std::find_if(all.rbegin(), all.rend(), [](const Held& each) { return each.is_good(); });
  return found == all.rend() ? nullptr : &*found;
}

bool Holdings::has_reached_its_anchor() const {
  return std::ranges::any_of(all, [&](const Held& each) {
    return each.is_good() && (each.sequence > lineage.since || each.summary.origin == lineage.anchor.origin);
  });
}

Holdings survey_remote(store::Folder& folder) {
  return survey(folder, [&](const std::string& path) { return folder.summary(path); });
}

Holdings survey_local(store::Folder& folder) {
  return with_lineage(folder, survey_remote(folder));
}

Holdings view_local(const store::Folder& folder) {
  return with_lineage(folder, survey(folder, [&](const std::string& path) {
                        // The writer may prune or rewrite one meanwhile, so a bad sign is checked again.
                        const store::Summary summary = folder.examine(path);
                        return summary.health == store::Health::kGood ? summary : folder.examine(path);
                      }));
}

void expect_newest_readable(const store::Folder& folder, const Holdings& found) {
  if (found.all.empty() || found.all.back().health != store::Health::kUnreadable) return;
  store::read_manifest(*folder.storage(), found.all.back().path);  // For its error, unless that has passed.
  fail("cannot read {}", found.all.back().path);
}

std::string run_of(const Holdings& remote) {
  if (!remote.runs.empty()) return remote.runs.front();
  const Held* newest = remote.newest_good();
  return token_of(newest != nullptr ? *newest : remote.all.back());
}

bool are_unrelated(const Holdings& local, const Holdings& remote) {
  if (local.all.empty() || remote.all.empty()) return false;
  // Two runs with one seed may well have a checkpoint in common, so the marks come first.
  if (!local.runs.empty() && !remote.runs.empty()) {
    return std::ranges::find_first_of(local.runs, remote.runs) == local.runs.end();
  }
  return std::ranges::none_of(remote.all, [&](const Held& theirs) {
    const Held* ours = local.find(theirs.name);
    return std::ranges::count(local.runs, token_of(theirs)) > 0 ||
           (ours != nullptr && theirs.is_good() && ours->summary.origin == theirs.summary.origin);
  });
}

std::vector<int64_t> steps(const std::vector<Held>& good) {
  std::vector<int64_t> found;
  for (const Held* each : one_a_step(good)) found.push_back(each->step);
  return found;
}

std::vector<int64_t> ranking(const std::vector<Held>& good, store::Best best) {
  std::multimap<double, int64_t> by_score;  // Of equals the older stays first.
  for (const Held* each : one_a_step(good)) {
    const double metric = each->summary.metric.value_or(NAN);
    if (!std::isnan(metric)) by_score.emplace(best == store::Best::kLowest ? metric : -metric, each->step);
  }
  std::vector<int64_t> found;
  found.reserve(by_score.size());
  for (const auto& [score, step] : by_score) found.push_back(step);
  return found;
}

std::vector<Held> kept(const std::vector<Held>& good, const store::Retention& retention) {
  store::Census census;
  for (const Held& each : good) ++census.copies[each.step];
  const std::map<store::Best, std::vector<int64_t>> rankings = {
      {store::Best::kLowest, ranking(good, store::Best::kLowest)},
      {store::Best::kHighest, ranking(good, store::Best::kHighest)}};
  census.ranking = [&](store::Best best) -> const std::vector<int64_t>& { return rankings.at(best); };

  std::vector<Held> found;
  for (std::vector<const Held*> left = one_a_step(good); !left.empty(); left.pop_back()) {
    const Held& each = *left.back();
    const store::Keep keep = retention(each.step, census);
    if (keep == store::Keep::kNo) continue;
    (keep == store::Keep::kWeights || each.summary.thinned ? census.thinned : census.kept).insert(each.step);
    found.push_back(each);
  }
  return found;
}

}  // namespace tidemill::mirror
