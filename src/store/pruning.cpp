// The part of a Folder that knows its checkpoints' forms and metrics, and removes those that may go.
#include <array>
#include <cmath>

#include "store/folder.h"
#include "store/names.h"
#include "store/reader.h"

namespace tidemill::store {
namespace {

// A prune examines this many of the checkpoints that count towards a limit, and as many of those that it had
// to leave before. It takes the rest as they were last seen, so that its cost does not grow with the folder.
constexpr size_t kMostExamined = 64;

// `named` is oldest first. Of a step's copies the newest good one counts, and of equals the older is better.
std::vector<int64_t> rank_by_metric(const std::vector<Checkpoint>& named, Best best,
                                    const std::function<Summary(const std::string&)>& summary_of) {
  std::vector<std::pair<double, int64_t>> scores;
  std::unordered_set<int64_t> seen;
  for (auto it = named.rbegin(); it != named.rend(); ++it) {
    const Summary summary = summary_of(it->path);
    if (summary.health != Health::kGood || !seen.insert(it->step).second) continue;
    if (!summary.metric || std::isnan(*summary.metric)) continue;
    scores.emplace_back(best == Best::kLowest ? *summary.metric : -*summary.metric, it->step);
  }
  std::ranges::reverse(scores);
  std::ranges::stable_sort(scores, {}, &std::pair<double, int64_t>::first);
  std::vector<int64_t> steps;
  steps.reserve(scores.size());
  for (const auto& [score, step] : scores) steps.push_back(step);
  return steps;
}

}  // namespace

// Also reads the manifest and compares the files' sizes, but reads no chunk.
Summary Folder::examine(const std::string& path) const {
  Summary summary;
  try {
    summary.files = storage()->list(path);
    summary.health = look(path, summary.files);
    summary.has_strays = std::ranges::any_of(summary.files, is_next_manifest);
    // One without a manifest is another program's, which the strategy accepts.
    if (summary.health != Health::kGood || !has(summary.files, kManifestName)) return summary;
    Manifest manifest = read_manifest(*storage(), path);
    if (!has_files_of(manifest, summary.files)) summary.health = Health::kDamaged;
    summary.metric = manifest.metric;
    summary.origin = manifest.origin;
    summary.base = std::move(manifest.base);
    summary.thinned = manifest.thinned;
    summary.has_strays = summary.has_strays ||
                         size_t(std::ranges::count_if(summary.files, is_rank_file)) > manifest.files.size();
  } catch (const CorruptionError&) {
    summary.health = Health::kDamaged;
  } catch (const Error&) {
    summary.health = Health::kUnreadable;
  }
  return summary;
}

Summary Folder::refresh(const std::string& path) {
  Summary summary = examine(path);
  if (summary.health == Health::kGood) {
    doubtful_.erase(path);
    Summary& known = known_[path] = summary;
    std::erase_if(known.files, [](const Listed& file) { return !is_pin(file); });
  } else {
    doubtful_.insert(path);
    known_.erase(path);
  }
  return summary;
}

Summary Folder::recall(const std::string& path) {
  const auto known = known_.find(path);
  MutexLock guard(mutex_);
  const bool trusted = known != known_.end() && !damaged_.contains(path) && !unreadable_.contains(path);
  guard.unlock();
  return trusted ? known->second : refresh(path);
}

Summary Folder::summary(const std::string& path) {
  const MutexLock writing(writing_);
  return recall(path);
}

std::vector<int64_t> Folder::ranking(Best best) const {
  // A writer may prune or rewrite one between its listing and its manifest, so a bad sign is checked again.
  return rank_by_metric(list(), best, [&](const std::string& path) {
    Summary summary = examine(path);
    if (summary.health != Health::kGood) summary = examine(path);
    if (summary.health == Health::kUnreadable) read_manifest(*storage(), path);  // For its error.
    return summary;
  });
}

Replacer Folder::replacer() {
  const auto suspects = [this](const std::string& base) REQUIRES(writing_) {
    std::vector<std::string> paths;
    for (const auto& [path, summary] : known_) {
      if (summary.base && summary.base->name == name_of(base) && path != base) paths.push_back(path);
    }
    return paths;
  };
  return {*storage(), [this] { check_lock(); }, suspects};
}

bool Folder::replace(const std::string& path, const Manifest& next) {
  MutexLock writing(writing_);
  known_.erase(path);
  if (next.base) known_.erase(join(this->path(), next.base->name));
  Replacer replacing = replacer();
  const bool replaced = replacing.replace(path, next);
  writing.unlock();
  replacing.sweep();
  writing.lock();
  refresh(path);
  return replaced;
}

void Folder::settle(const std::string& path) {
  const MutexLock writing(writing_);
  known_.erase(path);
  Replacer settling = replacer();
  settling.settle(path, storage()->list(path));
  settling.sweep();
}

std::vector<Folder::Choice> Folder::choose(const Retention& retention) {
  const std::vector<Checkpoint>& named = catalog_.current().named;
  Census census;
  census.copies.reserve(named.size());
  census.kept.reserve(named.size());
  for (const Checkpoint& checkpoint : named) ++census.copies[checkpoint.step];

  std::map<Best, std::vector<int64_t>> rankings;
  std::set<std::string> unranked;  // For all that is known, one of these is the best.
  census.ranking = [&](Best best) -> const std::vector<int64_t>& {
    if (!rankings.contains(best)) {
      rankings[best] = rank_by_metric(named, best, [&](const std::string& path) REQUIRES(writing_) {
        Summary summary = recall(path);
        if (summary.health == Health::kUnreadable) unranked.insert(path);
        return summary;
      });
    }
    return rankings[best];
  };

  std::vector<Choice> choices;
  choices.reserve(named.size());
  std::array<size_t, 2> retried{};  // Of those that stay, and of those that should go.
  for (auto it = named.rbegin(); it != named.rend(); ++it) {
    const bool replaced = census.kept.contains(it->step) || census.thinned.contains(it->step);
    Keep keep = replaced ? Keep::kNo : retention(it->step, census);
    if (unranked.contains(it->path)) keep = Keep::kYes;
    Choice& choice = choices.emplace_back(Choice{{it->path, keep, it->is_link}});
    const bool only_copy = census.copies[it->step] == 1;
    // Nothing depends on the health of these.
    if ((keep == Keep::kYes && only_copy) || (keep == Keep::kNo && it->is_link)) continue;
    const bool doubtful = doubtful_.contains(it->path);
    if (doubtful && ++retried[keep == Keep::kNo ? 1 : 0] > kMostExamined) continue;
    if (keep != Keep::kNo && only_copy && !doubtful &&
        census.kept.size() + census.thinned.size() >= kMostExamined) {
      const auto known = known_.find(it->path);
      const bool thinned = keep == Keep::kWeights || (known != known_.end() && known->second.thinned);
      (thinned ? census.thinned : census.kept).insert(it->step);
      continue;
    }

    Summary summary = refresh(it->path);
    if (summary.health == Health::kNotOurs || summary.health == Health::kUnreadable) continue;
    if (keep != Keep::kNo && summary.health == Health::kGood) {
      (keep == Keep::kWeights || summary.thinned ? census.thinned : census.kept).insert(it->step);
    }
    choice.remove = !it->is_link && (keep == Keep::kNo || !is_committed(summary.health));
    if (choice.remove) choice.files = std::move(summary.files);
  }
  std::ranges::reverse(choices);
  return choices;
}

std::vector<Standing> Folder::prune(const Retention& retention) noexcept {
  const MutexLock writing(writing_);
  return remove_unwanted(retention);
}

void Folder::prune_between_saves(const Retention& retention) noexcept {
  const MutexLock writing(writing_);
  if (last_save_is_durable_) remove_unwanted(retention);
}

// Oldest first, so that a checkpoint has gone by the time that its base is looked at.
std::vector<Standing> Folder::remove_unwanted(const Retention& retention) noexcept {
  write_damage_notes();
  try {
    std::vector<Standing> left;
    size_t seen = 0;
    size_t refusals = 0;
    for (Choice& choice : choose(retention)) {
      const std::string& path = choice.standing.path;
      if (choice.remove) {
        // Its dependents are likely to be the nearest, which so need not rely on their pins.
        for (seen = std::max(seen, left.size() - std::min(left.size(), kMostExamined)); seen < left.size();
             ++seen) {
          if (!known_.contains(left[seen].path) && !doubtful_.contains(left[seen].path))
            refresh(left[seen].path);
        }
        const bool held = is_held(path);
        if (held) put_off_ = retention;
        choice.standing.is_needed = held || !replacer().dependents(path, choice.files).empty();
      }
      if (choice.remove && !choice.standing.is_needed) {
        check_lock();
        try {
          catalog_.change([&] { strategy_->remove(path, [&] { check_lock(); }); });
          catalog_.remove(path);
          doubtful_.erase(path);
          known_.erase(path);
          continue;
        } catch (const Error& error) {
          check_lock();  // This also ends the prune if the whole store is down.
          if (refusals++ == 0) warn(formatted("old checkpoints stay until the next save: {}", error.what()));
        }
      }
      left.push_back(std::move(choice.standing));
    }
    return left;
  } catch (const std::exception& error) {
    warn(formatted("old checkpoints stay until the next save: {}", error.what()));
    return {};
  }
}

}  // namespace tidemill::store
