#include "rewrite/plan.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "store/wire.h"

namespace tidemill::rewrite {
namespace {

using store::Keep;

class Planner {
 public:
  explicit Planner(std::span<const Known> all) : all_(all.begin(), all.end()) {
    for (size_t i = 0; i < all_.size(); ++i) position_[all_[i].self.name] = i;
    for (size_t i = all_.size(), seen = 0; i-- > 0 && seen < 2;) {
      if (!stays(all_[i])) continue;
      if (seen++ == 0) newest_ = i;
      first_alone_ = i;
    }
    for (const Known& known : all_) {
      const bool lingers = known.keep == Keep::kNo || under_a_lingerer_.contains(known.self.name);
      if (lingers && known.form.base) under_a_lingerer_.insert(known.form.base->name);
    }
  }

  std::optional<Job> job_for(size_t i, bool differences) const {
    Known known = all_[i];
    // What cannot be rewritten keeps its base as it is, which must then not hold on to others for ever.
    if (known.keep < Keep::kYes && is_held(known)) known.keep = Keep::kYes;
    if (!stays(known)) return std::nullopt;

    Form form{known.form.base, known.form.thinned || known.keep == Keep::kWeights};
    if (form.base && (i >= first_alone_ || !goes_on_serving(*form.base, form.thinned))) form.base.reset();
    const bool optional = form == known.form;
    if (differences && !form.base && i < first_alone_ && !under_a_lingerer_.contains(known.self.name)) {
      form.base = new_base(i, known.keep, form.thinned);
    }
    if (form == known.form) return std::nullopt;
    return Job{known.self, std::move(form), optional, {}};
  }

 private:
  static bool stays(const Known& known) { return known.usable && known.keep != Keep::kNo; }

  static bool serves(const Known& base, bool thinned) {
    return base.keep != Keep::kNo && (thinned || (base.keep != Keep::kWeights && !base.form.thinned));
  }

  const Known* find(const std::string& name) const {
    const auto found = position_.find(name);
    return found == position_.end() ? nullptr : &all_[found->second];
  }

  bool is_held(const Known& known) const {
    return std::ranges::any_of(known.pinned_by, [&](const std::string& name) {
      const Known* dependent = find(name);
      return dependent != nullptr &&
             (!dependent->usable || (dependent->stuck && dependent->form.base == known.self));
    });
  }

  bool goes_on_serving(const store::Base& base, bool thinned) const {
    const Known* found = find(base.name);
    return found != nullptr && (!found->usable || found->self == base) && serves(*found, thinned);
  }

  // The nearest that is likely to stay as long, so that this one need not be rewritten again.
  std::optional<store::Base> new_base(size_t i, Keep keep, bool thinned) const {
    for (size_t next = i + 1; next < newest_; ++next) {
      const Known& base = all_[next];
      if (base.usable && serves(base, thinned) && (keep != Keep::kYes || base.keep == Keep::kYes)) {
        return base.self;
      }
    }
    return std::nullopt;
  }

  std::vector<Known> all_;
  std::unordered_map<std::string, size_t> position_;
  // The chain of one that should have gone and has not. If it grew, nothing could be pruned any more.
  std::unordered_set<std::string> under_a_lingerer_;
  size_t newest_ = 0;
  size_t first_alone_ = 0;
};

void write_name(store::WireWriter& out, const store::Base& base) {
  out.text(base.name);
  out.number(base.origin.size);
  out.word(base.origin.index_checksum);
}

store::Base read_name(store::WireReader& in) {
  return {std::string(in.text()), {in.number(), in.word()}};
}

}  // namespace

std::vector<Job> plan(std::span<const Known> all, bool differences) {
  const Planner planner(all);
  std::vector<Job> jobs;
  for (size_t i = 0; i < all.size(); ++i) {
    if (std::optional<Job> job = planner.job_for(i, differences)) jobs.push_back(std::move(*job));
  }
  return jobs;
}

std::string encode_jobs(std::span<const Job> jobs) {
  store::WireWriter out;
  for (const Job& job : jobs) {
    write_name(out, job.checkpoint);
    out.number(job.form.base ? 1 : 0);
    if (job.form.base) write_name(out, *job.form.base);
    out.number(job.form.thinned ? 1 : 0);
    out.number(job.optional ? 1 : 0);
    out.text(job.token);
    out.number(job.ranks);
  }
  return out.take();
}

std::vector<Job> decode_jobs(std::string_view bytes) {
  std::vector<Job> jobs;
  for (store::WireReader in(bytes); in.remaining() > 0;) {
    Job& job = jobs.emplace_back();
    job.checkpoint = read_name(in);
    if (in.number(1) == 1) job.form.base = read_name(in);
    job.form.thinned = in.number(1) == 1;
    job.optional = in.number(1) == 1;
    job.token = in.text();
    job.ranks = in.number();
  }
  return jobs;
}

}  // namespace tidemill::rewrite
