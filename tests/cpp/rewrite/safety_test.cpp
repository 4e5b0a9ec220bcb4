// Power cuts, failures, a second writer and damage, while older checkpoints are rewritten.
#include <gtest/gtest.h>

#include "rewrite/history.h"
#include "store/each_way.h"

namespace tidemill::testing {
namespace {

using Kind = MemoryStorage::Kind;

class Rewriting : public ::testing::TestWithParam<Kind> {
 protected:
  static std::shared_ptr<MemoryStorage> fresh() { return std::make_shared<MemoryStorage>(GetParam()); }
};
INSTANTIATE_TEST_SUITE_P(EachStorage, Rewriting, ::testing::Values(Kind::kFileSystem, Kind::kObjectStore));

bool changes_something(std::string_view operation) {
  return operation != "read" && operation != "open" && operation != "list" && operation != "exists";
}

// Whatever is kept both before a save and after it must be there at any moment in between, no thinner.
void expect_survivors(const std::vector<Stored>& before, const std::vector<Stored>& after,
                      const std::vector<Stored>& found) {
  for (const Stored& kept : after) {
    if (std::ranges::find(before, kept.version, &Stored::version) == before.end()) continue;
    const auto copy = std::ranges::find(found, kept.version, &Stored::version);
    ASSERT_NE(copy, found.end()) << kept;
    ASSERT_TRUE(kept.thinned || !copy->thinned) << kept;
  }
  if (before.empty()) return;
  ASSERT_FALSE(found.empty());
  ASSERT_TRUE(found.back() == before.back() || found.back() == after.back() ||
              found.back().version == before.back().version)
      << found.back();
}

// Step 4 outlives its base, step 3 is replaced while it is a base, and the run then rolls back.
constexpr Policy kBusy{.keep = 3, .every = 4, .weights = 2};
const std::vector<int64_t> kSteps = {1, 2, 3, 4, 3, 5, 6, 2, 7};

TEST_P(Rewriting, SurvivesAPowerCutBeforeEveryChange) {
  History run(fresh(), kBusy);
  std::mutex mutex;
  std::vector<std::shared_ptr<MemoryStorage>> cuts;
  size_t total = 0;
  std::set<std::pair<bool, bool>> forms;
  for (size_t version = 0; version < kSteps.size(); ++version) {
    const std::vector<Stored> before = run.all();
    run.storage->before = [&](std::string_view operation) {
      if (!changes_something(operation)) return;
      const std::lock_guard lock(mutex);
      cuts.push_back(run.storage->after_power_cut(0));
      if (GetParam() == Kind::kFileSystem) cuts.push_back(run.storage->after_power_cut(total + cuts.size()));
    };
    run.commit_and_rewrite(kSteps[version], int64_t(version));
    run.storage->before = nullptr;
    cuts.push_back(run.storage->after_power_cut(0));
    const std::vector<Stored> after = run.all();
    for (const store::Checkpoint& each : run.folder->list()) {
      forms.emplace(run.manifest(each.path).base.has_value(), run.manifest(each.path).thinned);
    }

    for (const std::shared_ptr<MemoryStorage>& cut : std::exchange(cuts, {})) {
      const store::Folder folder(cut, "run");
      std::vector<Stored> found;
      for (const store::Checkpoint& each : folder.list()) {
        try {
          found.push_back(read_checked(cut, each.path));
        } catch (const CorruptionError& error) {
          FAIL() << error.what();
        }
      }
      ASSERT_NO_FATAL_FAILURE(expect_survivors(before, after, found)) << "save " << version;
      if (++total % 7 != 0) continue;
      History restarted(cut, kBusy);
      restarted.commit_and_rewrite(9, 99);
      ASSERT_EQ(restarted.all().back(), (Stored{9, 99, false}));
      ASSERT_EQ(restarted.folder->take_warnings(), std::vector<std::string>());
      restarted.expect_tidy();
    }
  }
  EXPECT_EQ(run.folder->take_warnings(), std::vector<std::string>());
  EXPECT_TRUE(forms.contains({true, true}) && forms.contains({true, false}));
  EXPECT_GT(total, 300);
}

// A folder in which the next save thins one checkpoint, takes its base from another, and makes a difference.
std::shared_ptr<MemoryStorage> before_a_busy_save(std::shared_ptr<MemoryStorage> storage,
                                                  std::vector<Stored>& before, std::vector<Stored>& after) {
  History run(std::move(storage), kBusy);
  for (const int64_t step : {4, 5, 6, 7}) run.commit_and_rewrite(step, step);
  before = run.all();
  std::shared_ptr<MemoryStorage> copy = run.storage->after_power_cut(0);
  run.commit_and_rewrite(9, 9);
  after = run.all();
  return copy;
}

TEST_P(Rewriting, LosesNothingWhenAnyChangeFailsAndCatchesUp) {
  std::vector<Stored> before;
  std::vector<Stored> after;
  const auto start = before_a_busy_save(fresh(), before, after);
  std::atomic<int> seen = 0;
  for (int failing = 0; failing <= seen; ++failing) {
    History run(start->after_power_cut(0), kBusy);
    seen = 0;
    run.storage->before = [&](std::string_view operation) {
      if (changes_something(operation) && seen++ == failing) throw Error("no space left");
    };
    try {
      run.commit_and_rewrite(9, 9);
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), "no space left");
    }
    run.storage->before = nullptr;
    ASSERT_NO_FATAL_FAILURE(
        expect_survivors(before, after, History(run.storage->after_power_cut(0), kBusy).all()));
    run.commit_and_rewrite(9, 9);
    ASSERT_EQ(run.all(), after) << "change " << failing;
    run.expect_tidy();
  }
  EXPECT_GT(seen, 40);
}

TEST_P(Rewriting, LosesNothingWhenAnotherWriterTakesOverBeforeAnyChange) {
  std::vector<Stored> before;
  std::vector<Stored> after;
  const auto start = before_a_busy_save(fresh(), before, after);
  std::atomic<int> seen = 1;
  for (int at = 0; at < seen; ++at) {
    History old(start->after_power_cut(0), kBusy);
    const std::shared_ptr<void> pause = old.rewriter->pause();
    old.commit(9, 9);
    // Unlike the old one, it keeps step 4 alone, so it removes the bases that the old one is counting on.
    History newer(old.storage, {.keep = 2, .every = 4});
    seen = 0;
    std::atomic<bool> inside = false;
    old.storage->before = [&](std::string_view operation) {
      if (inside || !changes_something(operation) || seen++ != at) return;
      inside = true;
      newer.commit_and_rewrite(10, 10);
      inside = false;
    };
    old.settle();
    old.storage->before = nullptr;
    if (at >= seen) break;
    ASSERT_EQ(read_checked(old.storage, "run/000001-step-4"), (Stored{4, 4, false})) << "change " << at;
    newer.commit_and_rewrite(11, 11);
    ASSERT_EQ(newer.all(), (std::vector<Stored>{{4, 4}, {10, 10}, {11, 11}})) << "change " << at;
    seen = std::max<int>(seen, at + 2);
  }
  EXPECT_GT(seen, 25);
}

TEST_P(Rewriting, NoOneDamagedFileCostsBothOfTheNewestOrGivesWrongValues) {
  History run(fresh(), {});
  for (int64_t step = 0; step < 6; ++step) run.commit_and_rewrite(step, step);
  const std::vector<store::Checkpoint> listed = run.folder->list();
  for (size_t victim = 0; victim < listed.size(); ++victim) {
    for (const std::string& file :
         {run.file_of(listed[victim].path), listed[victim].path + "/manifest.tide"}) {
      std::string& bytes = run.storage->contents(file);
      const std::string good = bytes;
      std::fill(bytes.begin() + 16, bytes.end() - 24, 'x');
      for (size_t i = 0; i < listed.size(); ++i) {
        // All of the older ones lead to the second newest for the tensor that never changes.
        if (i == victim || (i < victim && victim + 1 < listed.size())) {
          EXPECT_THROW(read_checked(run.storage, listed[i].path), CorruptionError) << file;
        } else {
          EXPECT_EQ(read_checked(run.storage, listed[i].path).version, i);
        }
      }
      bytes = good;
    }
  }
}

TEST_P(Rewriting, NeverMakesADifferenceFromADamagedBase) {
  History run(fresh(), {});
  const std::string first = run.commit_and_rewrite(1, 1);
  const std::string second = run.commit_and_rewrite(2, 2);
  run.storage->contents(second + "/rank-0.tide")[2000] ^= 1;
  run.commit_and_rewrite(3, 3);
  EXPECT_FALSE(run.manifest(first).base);
  EXPECT_NE(run.folder->take_warnings().at(0).find(second), std::string::npos);
  run.commit_and_rewrite(4, 4);
  EXPECT_EQ(run.folder->steps(), (std::vector<int64_t>{1, 3, 4}));
  EXPECT_EQ(run.manifest(first).base.value_or(store::Base()).name, "000003-step-3");
  EXPECT_EQ(read_checked(run.storage, first).version, 1);
}

TEST_P(Rewriting, ADamagedMilestoneDoesNotStopThePruning) {
  History run(fresh(), {.keep = 3, .every = 100});
  const std::string milestone = run.commit_and_rewrite(0, 0);
  for (int64_t step = 1; step < 3; ++step) run.commit_and_rewrite(step, step);
  ASSERT_TRUE(run.manifest(milestone).base);
  run.storage->contents(run.file_of(milestone))[100] ^= 1;
  for (int64_t step = 3; step < 10; ++step) run.commit_and_rewrite(step, step);
  EXPECT_EQ(run.folder->steps(), (std::vector<int64_t>{1, 7, 8, 9}));
  EXPECT_EQ(read_checked(run.storage, "run/000002-step-1").version, 1);
}

TEST_P(Rewriting, ACheckpointThatCannotBeChangedDoesNotStopThePruning) {
  for (const Policy policy : {Policy{3}, Policy{3, 100}, Policy{3, 100, 0, 2}}) {
    History run(fresh(), policy);
    const std::string held = run.commit_and_rewrite(100, 100);
    for (int64_t step = 101; step < 103; ++step) run.commit_and_rewrite(step, step);
    run.storage->read_only = held;
    for (int64_t step = 103; step < 116; ++step) run.commit_and_rewrite(step, step);
    EXPECT_LE(run.all().size(), 7 + policy.weights);
    EXPECT_EQ(run.all()[0], (Stored{100, 100}));
    EXPECT_NE(run.folder->take_warnings().at(0).find("read-only"), std::string::npos);
  }
}

TEST_P(Rewriting, KeepsABaseWhosePinsWereDeleted) {
  History run(fresh(), {});
  for (int64_t step = 0; step < 3; ++step) run.commit_and_rewrite(step, step);
  ASSERT_TRUE(run.storage->exists("run/000002-step-1/base-of-000001-step-0"));
  run.storage->remove_file("run/000002-step-1/base-of-000001-step-0");
  History restarted(run.storage, {.keep = 1, .every = 100, .differences = false});
  restarted.commit_and_rewrite(3, 3);
  EXPECT_EQ(restarted.all(), (std::vector<Stored>{{0, 0}, {3, 3}}));
}

TEST(RenamedFolders, KeepTheirBaseAndAreNotTakenForDamage) {
  History run(std::make_shared<MemoryStorage>(), {.keep = 3, .every = 100});
  for (int64_t step = 0; step < 3; ++step) run.commit_and_rewrite(step, step);
  run.storage->rename("run/000002-step-1", "away");
  run.commit_and_rewrite(3, 3);
  run.storage->rename("away", "run/000002-step-1");
  EXPECT_EQ(run.folder->steps(), (std::vector<int64_t>{0, 1, 2, 3}));

  run.storage->rename("run/000001-step-0", "run/release");
  for (int64_t step = 4; step < 12; ++step) run.commit_and_rewrite(step, step);
  EXPECT_EQ(read_checked(run.storage, "run/release").version, 0);
  EXPECT_EQ(run.folder->steps(), (std::vector<int64_t>{1, 9, 10, 11}));
}

TEST_P(Rewriting, AReaderGetsRightValuesOrIsToldToTryAgain) {
  std::vector<Stored> before;
  std::vector<Stored> after;
  const auto start = before_a_busy_save(fresh(), before, after);
  for (int at = 0;; ++at) {
    History run(start->after_power_cut(0), kBusy);
    const Interruption save(*run.storage, at, [&] { run.commit_and_rewrite(9, 9); });
    try {
      EXPECT_EQ(read_checked(run.storage, "run/000001-step-4").version, 4);
    } catch (const store::Gone&) {
      EXPECT_EQ(read_checked(run.storage, "run/000001-step-4").version, 4);
    }
    if (!save.happened()) break;
  }
}

TEST(RewritingOnABareMount, WarnsOnceAndKeepsCheckpointsWhole) {
  History run(std::make_shared<MemoryStorage>(Kind::kBareMount), {.keep = 2, .weights = 2});
  for (int64_t step = 1; step < 6; ++step) run.commit_and_rewrite(step, step);
  EXPECT_EQ(run.all(), (std::vector<Stored>{{2, 2}, {3, 3}, {4, 4}, {5, 5}}));
  const std::vector<std::string> warnings = run.folder->take_warnings();
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_NE(warnings[0].find("stay whole"), std::string::npos);
  run.expect_tidy();
}

}  // namespace
}  // namespace tidemill::testing
