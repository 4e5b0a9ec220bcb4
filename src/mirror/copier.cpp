#include "mirror/copier.h"

#include "snapshot/threads.h"
#include "store/names.h"

namespace tidemill::mirror {
namespace {

using store::Health;

std::string key_of(const rewrite::Job& job) {
  return formatted("{} {} {}", job.checkpoint.name, job.form.base ? job.form.base->name : "",
                   job.form.thinned);
}

// A prune leaves the checkpoint that is being copied, or else a slow mirror might never get any.
class Hold {
 public:
  Hold(store::Folder& folder, const std::string& path) : folder_(folder) { folder.hold(path); }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold() { folder_.release(); }

 private:
  store::Folder& folder_;
};

}  // namespace

Copier::Copier(std::shared_ptr<store::Folder> local, std::shared_ptr<store::Folder> remote,
               rewrite::RewriteOptions options, Hooks hooks)
    : local_(std::move(local)),
      remote_(std::move(remote)),
      options_(std::move(options)),
      hooks_(std::move(hooks)),
      planner_(remote_, options_) {}

Copier::Next Copier::step(const Course& course, rewrite::Pace& pace) {
  if (std::exchange(course_, course).saves != course.saves) tried_.clear();
  try {
    return advance(pace);
  } catch (const std::exception&) {
    tried_.clear();  // An outage may be why they came to nothing.
    throw;
  }
}

Copier::Next Copier::advance(rewrite::Pace& pace) {
  if (local_->scan().named.empty()) return Next::kNothing;
  const Holdings remote = survey_mirror();
  const Holdings local = survey_local(*local_);
  if (!may_write(local, remote)) return Next::kNothing;
  // All is looked at again under the lock.
  if (!locked_) {
    remote_->lock();
    locked_ = true;
    return Next::kMore;
  }
  if (take_over(local, remote)) return Next::kMore;

  // The newest and the rest take turns, so that neither starves when the mirror is slower than the saves.
  const Relation relation(local, remote);
  const Held* newest = relation.leader();
  if (newest != nullptr && tried_.contains(newest->name)) newest = nullptr;
  if (newest == nullptr || (std::exchange(older_ones_turn_, false) && course_.reshapes)) {
    const std::vector<Held> lacked = relation.lacking(course_.retention);
    if (const Held* older = choose_older(lacked, remote, relation)) {
      copy(*older, local, remote, false);
      return Next::kMore;
    }
    const Next next = reshape(local, remote, pace);
    if (next == Next::kMore || newest == nullptr) return next;
  }
  copy(*newest, local, remote, true);
  older_ones_turn_ = true;
  return Next::kMore;
}

Holdings Copier::survey_mirror() {
  Holdings remote = survey_remote(*remote_);
  expect_newest_readable(*remote_, remote);
  hooks_.surveyed(remote);
  return remote;
}

bool Copier::may_write(const Holdings& local, const Holdings& remote) const {
  if (local.all.empty()) return false;
  if (are_unrelated(local, remote)) {
    fail<Refused>(
        "it holds another run, up to step {}, which is left as it is; to go on with that run, restore with "
        "an empty folder, and otherwise give this run a mirror of its own",
        remote.all.back().step);
  }
  local_->order_after(remote.last_sequence);
  const Relation relation(local, remote);
  if (relation.knows_the_mirror() || relation.leader() != nullptr) return true;
  // The folder is only behind, or a restore is yet to come.
  if (!relation.is_fork() || !course_.has_saved) return false;
  fail<Refused>(
      "it holds step {}, which this run has not resumed from, so it is left as it is until this run has "
      "passed that step; to resume from it, restore again",
      remote.newest_good()->step);
}

// Returns whether it has changed the folder's mark.
bool Copier::take_over(const Holdings& local, const Holdings& remote) {
  remote_->check_lock();
  Lineage lineage = local.lineage;
  if (!remote.all.empty() && (local.runs.empty() || !remote.runs.empty())) lineage.run = run_of(remote);
  if (lineage.run.empty()) lineage.run = store::random_digits();
  // A copy may have been cut off just before it was recorded.
  if (const Held* theirs = remote.newest_good(); theirs != nullptr && local.twin(*theirs) != nullptr) {
    lineage.anchor = {theirs->name, theirs->summary.origin};
    lineage.since = std::max(lineage.since, theirs->sequence);
  }
  // The folder comes first: a mirror without a mark is empty, or is known by its checkpoints.
  const bool is_new = lineage != local.lineage || local.runs.size() > 1;
  if (is_new) write_lineage(*local_, lineage, local.runs);
  if (remote.runs != std::vector{lineage.run}) write_lineage(*remote_, {lineage.run}, remote.runs);
  for (const Held& each : remote.unfinished) {
    contested_.insert(each.name);
    if (!each.is_link) remote_->abandon(each.path);
  }
  return is_new;
}

const Held* Copier::choose_older(const std::vector<Held>& lacked, const Holdings& remote,
                                 const Relation& relation) const {
  // Those that are new since the last copy wait for the leader, unless that cannot be read.
  const bool leader_is_due = relation.leader() != nullptr && !tried_.contains(relation.leader()->name);
  for (const Held& each : lacked) {
    const Held* theirs = remote.find(each.name);
    if (theirs != nullptr && (theirs->health != Health::kDamaged || theirs->is_link)) continue;
    if (!tried_.contains(each.name) && !(leader_is_due && relation.is_unsent(each))) return &each;
  }
  return nullptr;
}

Copying Copier::copying(const Holdings& remote, bool is_newest) {
  return {*local_,
          *remote_,
          remote,
          options_.codec,
          snapshot::threads_or_default(options_.threads),
          [this, is_newest](double done) { hooks_.proceed(is_newest, done); }};
}

void Copier::copy(const Held& held, const Holdings& local, const Holdings& remote, bool is_newest) {
  // After a fork the mirror may have later names than the folder. The newest then gets another name there.
  const Held* last = remote.newest_good();
  const bool is_later = last == nullptr || committed_before(*last, held);
  const uint64_t sequence = is_newest && !is_later ? remote.last_sequence + 1 : held.sequence;
  local_->order_after(sequence);
  try {
    const Hold hold(*local_, held.path);
    standing_.reset();
    copy_checkpoint(copying(remote, is_newest), held, sequence, contested_.contains(held.name));
    if (is_newest || is_later) {
      Lineage lineage = local.lineage;
      lineage.anchor = {store::checkpoint_name(sequence, held.step), held.summary.origin};
      lineage.since = std::max(lineage.since, held.sequence);
      write_lineage(*local_, lineage, local.runs);
    }
  } catch (const BadSource& trouble) {
    return note(held, trouble);
  }
  tried_.insert(held.name);
  survey_mirror();
  if (course_.has_saved) standing_ = remote_->prune(course_.retention);
}

void Copier::note(const Held& held, const BadSource& trouble) {
  // It gets a second try: it may only have been rewritten, and one bad read does not prove damage.
  if (tried_.insert(held.name + " once").second) return;
  tried_.insert(held.name);
  if (trouble.health == Health::kGone) return;
  if (trouble.health == Health::kDamaged) local_->note_damaged(held.path, trouble.what());
  local_->warn(formatted("step {} is not copied to the mirror: {}", held.step, trouble.what()));
}

// The mirror has a plan of its own, since it may hold more checkpoints than the folder, or fewer.
Copier::Next Copier::reshape(const Holdings& local, const Holdings& remote, rewrite::Pace& pace) {
  if (!course_.has_saved) return Next::kNothing;
  if (!standing_) {
    standing_ = remote_->prune(course_.retention);
    return Next::kMore;
  }
  if (!course_.reshapes || !rewrites_work_) return Next::kNothing;
  for (const rewrite::Job& job : rewrite::decode_jobs(planner_.plan(*standing_, course_.retention, 1))) {
    const Held* theirs = remote.find(job.checkpoint.name);
    if (theirs == nullptr || tried_.contains(key_of(job)) || fruitless_.contains(key_of(job))) continue;
    const Held* ours = local.twin(*theirs);
    const bool is_ready =
        ours != nullptr && rewrite::Form{ours->summary.base, ours->summary.thinned} == job.form;
    if (ours != nullptr && !is_ready) {
      if (course_.folder_is_being_rewritten) return Next::kAfterRewriting;
      // The folder has found that these differences save nothing.
      if (job.optional && !ours->summary.base && job.form.base && local.find(job.form.base->name) != nullptr)
        continue;
    }
    standing_.reset();
    run(job, is_ready ? ours : nullptr, remote, pace);
    tried_.insert(key_of(job));
    return Next::kMore;
  }
  return Next::kNothing;
}

// Copying the folder's files spares reading two checkpoints from the mirror.
void Copier::run(const rewrite::Job& job, const Held* ours, const Holdings& remote, rewrite::Pace& pace) {
  try {
    if (ours != nullptr && copy_form(copying(remote, false), *ours)) return;
  } catch (const BadSource&) {
    // The mirror has all that the job needs.
  } catch (const store::Unsupported&) {
    // The job meets the same, and says what to do about it.
  }
  const rewrite::Outcome outcome = run_job(job, *remote_, options_, pace);
  if (outcome == rewrite::Outcome::kFruitless) fruitless_.insert(key_of(job));
  if (outcome == rewrite::Outcome::kUnsupported) rewrites_work_ = false;
}

}  // namespace tidemill::mirror
