// Every save takes every rank through the same three exchanges, whatever fails, so that they stay in step:
// rank 0 names the draft folder, each rank reports its file, and rank 0 gives the verdict. A verdict may
// announce a fourth, in which rank 0 shares out the upkeep of older checkpoints.
#include "base/fail.h"
#include "store/names.h"
#include "store/sink.h"

namespace tidemill::store {
namespace {

// The first byte of a message. The rest is a result, or the text of an error.
constexpr char kFine = '+';
constexpr char kFineWithUpkeep = '*';
constexpr char kFailed = '-';
constexpr char kDiscarded = '~';

std::string failure_message(const std::exception_ptr& cause, const std::string& origin = "") {
  try {
    std::rethrow_exception(cause);
  } catch (const Discarded& error) {
    return formatted("{}{}{}", kDiscarded, origin, error.what());
  } catch (const std::exception& error) {
    return formatted("{}{}{}", kFailed, origin, error.what());
  }
}

std::string result_of(const std::string& message) {
  if (message.starts_with(kFine) || message.starts_with(kFineWithUpkeep)) return message.substr(1);
  if (message.starts_with(kDiscarded)) throw Discarded(message.substr(1));
  throw Error(message.substr(1));
}

class Alone : public Group {
 public:
  size_t rank() const override { return 0; }
  std::vector<std::string> gather(const std::string& message) override { return {message}; }
  std::string broadcast(const std::string& message) override { return message; }
};

class CheckpointSink : public Sink {
 public:
  CheckpointSink(std::shared_ptr<Folder> folder, int64_t step, Retention retention,
                 std::shared_ptr<Group> group, CheckpointExtras extras)
      : folder_(std::move(folder)),
        step_(step),
        retention_(std::move(retention)),
        group_(std::move(group)),
        extras_(std::move(extras)),
        leads_(group_->rank() == 0),
        pause_(extras_.upkeep ? extras_.upkeep->pause() : nullptr),
        followers_pause_(extras_.follower ? extras_.follower->pause() : nullptr) {}

  std::unique_ptr<WriteFile> open() override {
    // Only the name travels, since hosts may mount the folder in different places.
    draft_ = folder_->path() + decide([&] {
               folder_->lock();
               if (extras_.follower) extras_.follower->before_save();
               return folder_->begin(step_);
             });
    return folder_->storage()->create(join(draft_, rank_file_name(group_->rank())));
  }

  std::string commit(RankReport report) override {
    report.step = step_;
    return committed_ = conclude(formatted("{}{}", kFine, encode_report(report)));
  }

  void abandon(const std::exception_ptr& cause) noexcept override {
    try {
      if (!draft_.empty()) conclude(failure_message(cause, formatted("rank {}: ", group_->rank())));
    } catch (const std::exception&) {
      // The verdict is this rank's own failure, or one that came with it.
    }
  }

  void tidy() noexcept override {
    std::string plan;
    try {
      if (leads_) {
        const std::vector<Standing> left = folder_->prune(retention_);
        if (extras_.upkeep) plan = extras_.upkeep->plan(left, retention_, shares_upkeep_ ? ranks_ : 1);
      }
    } catch (const std::exception& error) {
      folder_->warn(formatted("older checkpoints stay as they are until the next save: {}", error.what()));
    }
    try {
      if (shares_upkeep_) plan = group_->broadcast(plan);
      if (extras_.upkeep) extras_.upkeep->start(plan);
    } catch (const std::exception& error) {
      folder_->warn(formatted("older checkpoints stay as they are until the next save: {}", error.what()));
    }
    if (extras_.follower) extras_.follower->after_save(committed_, retention_);
  }

 private:
  // Rank 0 produces a path in the folder. Every rank gets its last part, or the error.
  template <typename Produce>
  std::string decide(const Produce& produce) {
    std::string message;
    try {
      const char fine = extras_.upkeep && extras_.upkeep->is_shared() ? kFineWithUpkeep : kFine;
      if (leads_) message = formatted("{}{}", fine, produce().substr(folder_->path().size()));
    } catch (const std::exception&) {
      message = failure_message(std::current_exception());
    }
    message = group_->broadcast(message);
    shares_upkeep_ = message.starts_with(kFineWithUpkeep);
    return result_of(message);
  }

  std::string conclude(const std::string& message) {
    std::vector<std::string> reports;
    try {
      reports = group_->gather(message);
      ranks_ = reports.size();
    } catch (...) {
      if (leads_) folder_->abandon(draft_);
      throw;
    }
    return folder_->path() + decide([&] {
             try {
               for (std::string& report : reports) report = result_of(report);
               return commit_reports(*folder_, draft_, reports, extras_);
             } catch (...) {
               folder_->abandon(draft_);
               throw;
             }
           });
  }

  std::shared_ptr<Folder> folder_;
  int64_t step_;
  Retention retention_;
  std::shared_ptr<Group> group_;
  CheckpointExtras extras_;
  bool leads_;
  std::shared_ptr<void> pause_;
  std::shared_ptr<void> followers_pause_;
  bool shares_upkeep_ = false;
  size_t ranks_ = 1;
  std::string draft_;
  std::string committed_;
};

class RankSink : public Sink {
 public:
  explicit RankSink(std::shared_ptr<RankPart> part) : part_(std::move(part)) {}

  std::unique_ptr<WriteFile> open() override { return part_->storage->create(path()); }

  std::string commit(RankReport report) override {
    report.step = part_->step;
    part_->report = encode_report(report);
    return path();
  }

  // Whoever began the draft removes it.
  void abandon(const std::exception_ptr& /*cause*/) noexcept override {}

 private:
  std::string path() const { return join(part_->draft, rank_file_name(part_->rank)); }

  std::shared_ptr<RankPart> part_;
};

}  // namespace

std::unique_ptr<Sink> rank_sink(std::shared_ptr<RankPart> part) {
  return std::make_unique<RankSink>(std::move(part));
}

std::string commit_reports(Folder& folder, const std::string& draft, std::span<const std::string> reports,
                           const CheckpointExtras& extras) {
  Manifest manifest = merge_reports(reports);
  manifest.metric = extras.metric;
  // Catches a folder that is not really shared, and files that were removed while they were written.
  std::set<std::string> names;
  for (const Listed& file : folder.storage()->list(draft)) names.insert(file.name);
  for (size_t rank = 0; rank < manifest.files.size(); ++rank) {
    // A network file system's listing can lag; opening the file asks the server.
    if (!names.contains(rank_file_name(rank))) folder.storage()->open(join(draft, rank_file_name(rank)));
  }
  return folder.commit(draft, manifest, extras.attachments);
}

std::unique_ptr<Sink> checkpoint_sink(std::shared_ptr<Folder> folder, int64_t step, Retention retention,
                                      std::shared_ptr<Group> group, CheckpointExtras extras) {
  if (step < 0) fail("cannot save step {}: steps start at 0", step);
  if (!group) group = std::make_shared<Alone>();
  return std::make_unique<CheckpointSink>(std::move(folder), step, std::move(retention), std::move(group),
                                          std::move(extras));
}

}  // namespace tidemill::store
