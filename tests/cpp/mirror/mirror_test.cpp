// A mirror under power cuts, failures, slowness and damage.
#include "mirror/mirror.h"

#include <gtest/gtest.h>

#include "mirror/sources.h"
#include "rewrite/history.h"

namespace tidemill::testing {
namespace {

using Kind = MemoryStorage::Kind;
using Progress = mirror::Mirror::Progress;
using Storage = std::shared_ptr<MemoryStorage>;
using Texts = std::vector<std::string>;

struct Machine : History {
  Machine(Storage near, Storage given, Policy policy, double timeout = 100)
      : History(std::move(near), policy),
        far(std::move(given)),
        mirror(std::make_shared<mirror::Mirror>(
            folder, rewriter, far, "far",
            mirror::MirrorOptions{retention, rewriter->options(), timeout, 0.001})) {}

  void save_version(int64_t step, int64_t version) {
    Drifting state(version, rows);
    snapshotter
        .save(snapshot::lazy_request(state.tensors()),
              store::checkpoint_sink(folder, step, retention, nullptr, {{}, metric, upkeep, mirror}))
        ->result();
  }

  void follow_the_last_save() const {
    mirror->before_save();
    mirror->after_save(folder->list().back().path, retention);
  }

  Progress drain() const {
    settle();
    const auto hurry = mirror->hurry(false);
    return mirror->wait_for(100);
  }

  void save_and_copy(int64_t step, int64_t version) {
    save_version(step, version);
    EXPECT_EQ(drain(), Progress::kDone) << mirror->shortfall();
  }

  // The version that a restore gives, or -1.
  int64_t resume() const {
    mirror::Sources sources(*mirror, std::nullopt);
    const std::optional<store::Checkpoint> found = sources.next();
    const int64_t version =
        found ? read_checked(sources.is_mirrored() ? far : storage, found->path).version : -1;
    sources.accept(true);
    return version;
  }

  Storage far;
  std::shared_ptr<mirror::Mirror> mirror;
};

std::vector<Stored> all_in(const Storage& far, int64_t rows = 16) {
  std::vector<Stored> found;
  for (const store::Checkpoint& each : store::Folder(far, "far").list())
    found.push_back(read_checked(far, each.path, rows));
  return found;
}

Storage disk() {
  return std::make_shared<MemoryStorage>();
}

bool only_reads(std::string_view operation) {
  return operation == "read" || operation == "open" || operation == "list" || operation == "exists";
}

// Holds a storage's operations of one kind, and lets them through one at a time.
class Turnstile {
 public:
  Turnstile(MemoryStorage& storage, std::string_view held) {
    storage.before = [state = state_, held](std::string_view operation) {
      if (operation != held) return;
      const int number = state->arrived++;
      while (state->allowed <= number) std::this_thread::sleep_for(std::chrono::microseconds(200));
    };
  }
  Turnstile(const Turnstile&) = delete;
  Turnstile& operator=(const Turnstile&) = delete;
  ~Turnstile() { open(); }

  // Lets that many through, and waits until the next is held.
  void pass(int count) {
    state_->allowed += count;
    while (state_->arrived <= state_->allowed) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  void open() { state_->allowed = INT32_MAX; }

 private:
  struct State {
    std::atomic<int> arrived = 0;
    std::atomic<int> allowed = 0;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

class Mirroring : public ::testing::TestWithParam<Kind> {
 protected:
  static Storage fresh() { return std::make_shared<MemoryStorage>(GetParam()); }
};
INSTANTIATE_TEST_SUITE_P(EachStorage, Mirroring, ::testing::Values(Kind::kFileSystem, Kind::kObjectStore));

constexpr Policy kEverything{.keep = 3, .every = 4, .weights = 2};

TEST_P(Mirroring, SurvivesAPowerCutBeforeEveryChange) {
  Machine run(disk(), fresh(), kEverything);
  std::mutex mutex;
  std::vector<Storage> cuts;
  size_t total = 0;
  int64_t version = 0;
  for (const int64_t step : {3, 4, 5, 6, 5, 7, 2}) {
    const std::vector<Stored> before = all_in(run.far);
    run.far->before = [&](std::string_view operation) {
      const std::lock_guard lock(mutex);
      if (!only_reads(operation)) cuts.push_back(run.far->after_power_cut(cuts.size() % 2 * cuts.size()));
    };
    run.save_and_copy(step, ++version);
    run.far->before = nullptr;
    const std::vector<Stored> after = run.all();
    ASSERT_EQ(all_in(run.far->after_power_cut(0)), after);

    for (const Storage& cut : std::exchange(cuts, {})) {
      const std::vector<Stored> found = all_in(cut);
      for (const Stored& kept : after) {
        if (kept.version != version) {
          ASSERT_EQ(std::ranges::count(found, kept.version, &Stored::version), 1) << kept;
        }
      }
      ASSERT_GE(found.empty() ? 0 : found.back().version, before.empty() ? 0 : before.back().version);
      if (++total % 11 != 0) continue;
      Machine restarted(run.storage->after_power_cut(0), cut, kEverything);
      restarted.follow_the_last_save();
      ASSERT_EQ(restarted.drain(), Progress::kDone);
      ASSERT_EQ(restarted.mirror->take_warnings(), Texts());
      ASSERT_EQ(all_in(cut), after);
    }
  }
  EXPECT_EQ(run.mirror->take_warnings(), Texts());
  EXPECT_GT(total, 150);
}

TEST_P(Mirroring, CatchesUpAfterAnOutageThatBeginsAtAnyChange) {
  Machine first(disk(), fresh(), kEverything);
  for (const int64_t step : {4, 5, 6, 7}) first.save_and_copy(step, step);
  first.commit_and_rewrite(9, 9);
  const std::vector<Stored> expected = first.all();
  int failing = 0;
  for (bool has_failed = true; has_failed; ++failing) {
    std::atomic<bool> is_down = false;
    std::atomic<int> seen = 0;
    Machine run(first.storage->after_power_cut(0), first.far->after_power_cut(0), kEverything);
    run.far->before = [&](std::string_view operation) {
      if (!only_reads(operation) && seen++ == failing) is_down = true;
      if (is_down) throw Error("connection refused");
    };
    run.follow_the_last_save();
    run.drain();
    seen = failing + 1;
    has_failed = is_down.exchange(false);
    ASSERT_EQ(run.drain(), Progress::kDone) << failing;
    ASSERT_EQ(all_in(run.far), expected) << failing;
    ASSERT_EQ(run.mirror->shortfall(), "");
  }
  EXPECT_GT(failing, 25);
}

TEST_P(Mirroring, ANewMachineThinsAndRebasesWhatOnlyTheMirrorHas) {
  History alone(disk(), kEverything);
  const Storage far = fresh();
  int64_t step = 0;
  for (const int saves : {5, 1, 2, 3}) {
    Machine run(disk(), far, kEverything);
    ASSERT_EQ(run.resume(), step > 0 ? step : -1);
    for (int i = 0; i < saves; ++i) {
      ++step;
      run.save_and_copy(step, step);
      alone.commit_and_rewrite(step, step);
      ASSERT_EQ(all_in(far), alone.all());
    }
    EXPECT_EQ(run.mirror->take_warnings(), Texts());
  }
  EXPECT_TRUE(store::read_manifest(*far, "far/000004-step-4").base);
}

TEST(Mirror, CopiesDifferencesFromTheFolderInsteadOfReadingTheMirror) {
  Machine run(disk(), disk(), {});
  run.rows = 2048;
  for (const int64_t step : {1, 2, 3}) run.save_and_copy(step, step);
  const store::Manifest copy = store::read_manifest(*run.far, "far/000001-step-1");
  EXPECT_TRUE(copy.base);
  EXPECT_EQ(copy.files, run.manifest("run/000001-step-1").files);
  EXPECT_LT(run.far->bytes_read, copy.files[0].size / 4);
}

TEST(Mirror, ALateMirrorGetsDifferencesAsTheyAreWithTheirPins) {
  History earlier(disk(), {});
  for (const int64_t step : {1, 2, 3, 4}) earlier.commit_and_rewrite(step, step);
  Machine run(earlier.storage->after_power_cut(0), disk(), {});
  run.mirror->catch_up();
  ASSERT_EQ(run.drain(), Progress::kDone);
  EXPECT_EQ(all_in(run.far), run.all());
  EXPECT_EQ(run.far->contents("far/000001-step-1/manifest.tide"),
            run.storage->contents("run/000001-step-1/manifest.tide"));
  EXPECT_TRUE(run.far->exists("far/000002-step-2/base-of-000001-step-1"));
}

TEST(Mirror, MakesACheckpointWholeIfItsBaseCannotBeCopied) {
  History earlier(disk(), {});
  for (const int64_t step : {1, 2, 3}) earlier.commit_and_rewrite(step, step);
  Machine run(earlier.storage->after_power_cut(0), disk(), {.differences = false});
  write_whole(*run.storage, "run/000002-step-2/damaged.txt", "in a tensor that nobody else needs");
  run.mirror->catch_up();
  ASSERT_EQ(run.drain(), Progress::kDone);
  EXPECT_EQ(all_in(run.far), (std::vector<Stored>{{1, 1}, {3, 3}}));
  EXPECT_FALSE(store::read_manifest(*run.far, "far/000001-step-1").base);
  EXPECT_EQ(run.mirror->shortfall(), "");
}

TEST(Mirror, LocalDamageNeverReplacesAGoodCopy) {
  Machine run(disk(), disk(), {.keep = 1});
  run.save_and_copy(1, 1);
  Turnstile listings(*run.far, "list");
  run.save_version(2, 2);
  listings.pass(0);
  run.storage->contents("run/000002-step-2/rank-0.tide")[200] ^= 1;
  listings.open();
  ASSERT_EQ(run.drain(), Progress::kDone);
  EXPECT_EQ(all_in(run.far), (std::vector<Stored>{{1, 1}}));
  EXPECT_TRUE(run.mirror->shortfall().starts_with("step 2 did not reach"));
  EXPECT_TRUE(run.folder->take_warnings().at(0).starts_with("step 2 is not copied"));
}

TEST(Mirror, ACopyThatIsSlowerThanTheSavesStillEndsAndSaysWhatItSkips) {
  Machine run(disk(), disk(), {.keep = 1});
  run.save_and_copy(1, 1);
  Turnstile files(*run.far, "create");
  run.save_version(2, 2);
  files.pass(0);
  for (const int64_t step : {3, 4}) run.save_version(step, step);
  EXPECT_EQ(run.folder->steps(), (std::vector<int64_t>{2, 4}));
  files.pass(2);
  EXPECT_EQ(all_in(run.far), (std::vector<Stored>{{2, 2}}));
  EXPECT_EQ(run.folder->steps(), std::vector<int64_t>{4});
  files.open();
  ASSERT_EQ(run.drain(), Progress::kDone);
  EXPECT_EQ(all_in(run.far), (std::vector<Stored>{{4, 4}}));
  const Texts warnings = run.mirror->take_warnings();
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(warnings[0].ends_with("such as step 3")) << warnings[0];
}

TEST(Mirror, TheLastCheckpointGoesFirstWhenTheRunStops) {
  Machine run(disk(), disk(), {.differences = false});
  run.save_and_copy(1, 1);
  Turnstile files(*run.far, "create");
  run.save_version(2, 2);
  files.pass(0);
  run.save_version(3, 3);
  const auto hurry = run.mirror->hurry(true);
  files.pass(3);
  EXPECT_EQ(all_in(run.far), (std::vector<Stored>{{1, 1}, {3, 3}}));
  files.open();
  ASSERT_EQ(run.mirror->wait_for(100), Progress::kDone);
  EXPECT_EQ(all_in(run.far), run.all());
}

TEST(Mirror, OneThatHangsHoldsNobodyAndWritesNothingOnceStopped) {
  Machine run(disk(), disk(), {.keep = 1}, 0.02);
  Turnstile listings(*run.far, "list");
  for (const int64_t step : {1, 2}) run.save_version(step, step);
  listings.pass(0);
  EXPECT_EQ(run.drain(), Progress::kFailing);
  EXPECT_TRUE(
      run.mirror->shortfall().starts_with("step 2 did not reach the mirror far: it has not answered"));
  EXPECT_FALSE(run.mirror->take_warnings().empty());
  EXPECT_EQ(run.resume(), 2);
  EXPECT_THROW(run.mirror->ask(nullptr), Error);
  EXPECT_FALSE(run.mirror->stop(0.01));
  listings.open();
  EXPECT_TRUE(run.mirror->stop(100));
  EXPECT_FALSE(run.far->exists("far"));
}

TEST_P(Mirroring, AWriterThatHasBeenTakenOverChangesNothing) {
  Machine old(disk(), fresh(), {.keep = 1});
  old.save_and_copy(1, 1);
  Machine next(disk(), old.far, {.keep = 1});
  ASSERT_EQ(next.resume(), 1);
  next.save_and_copy(2, 2);
  old.save_version(2, 20);
  old.save_version(3, 30);
  EXPECT_EQ(old.drain(), Progress::kFailing);
  EXPECT_NE(old.mirror->shortfall().find("another writer"), std::string::npos);
  EXPECT_EQ(all_in(old.far), (std::vector<Stored>{{2, 2}}));
}

TEST(Mirror, ARunIsKnownAgainWhenTheTwoFoldersShareNoCheckpoint) {
  History plain(disk(), {});
  plain.commit(1, 1);
  const Storage far = plain.storage->after_power_cut(0);
  far->rename("run", "far");
  Storage near;
  {
    Machine run(disk(), far, {.keep = 1});
    ASSERT_EQ(run.resume(), 1);
    far->before = [](std::string_view) { throw Error("connection refused"); };
    run.save_version(2, 2);
    near = run.storage->after_power_cut(0);
  }
  far->before = nullptr;
  Machine run(near, far, {.keep = 1});
  EXPECT_EQ(run.resume(), 2);
  run.save_and_copy(3, 3);
  EXPECT_EQ(all_in(far), (std::vector<Stored>{{3, 3}}));
}

TEST(Mirror, ASaveThatWasNamedBeforeTheMirrorCameBackStillBecomesItsNewest) {
  Machine run(disk(), disk(), {.keep = 2});
  run.save_and_copy(1, 1);
  {
    Machine other(disk(), run.far, {.keep = 2});
    ASSERT_EQ(other.resume(), 1);
    for (const int64_t step : {2, 3, 4, 5}) other.save_and_copy(step, step);
  }
  Machine back(run.storage->after_power_cut(0), run.far, {.keep = 2});
  back.commit_and_rewrite(10, 10);
  back.commit_and_rewrite(11, 11);
  const std::string draft = back.folder->begin(12);
  back.follow_the_last_save();
  ASSERT_EQ(back.drain(), Progress::kDone);
  ASSERT_EQ(all_in(back.far).back(), (Stored{11, 11}));
  // The save that had begun meanwhile, with the files of step 11.
  store::Manifest manifest = back.manifest("run/000003-step-11");
  manifest.step = 12;
  write_whole(*back.storage, draft + "/rank-0.tide",
              back.storage->contents("run/000003-step-11/rank-0.tide"));
  back.folder->commit(draft, manifest);
  back.follow_the_last_save();
  ASSERT_EQ(back.drain(), Progress::kDone);
  EXPECT_EQ(all_in(back.far), (std::vector<Stored>{{11, 11}, {12, 11}}));
  EXPECT_EQ(back.mirror->shortfall(), "");
}

TEST(Mirror, AWriterThatHangsInTheFolderHoldsUpNoReader) {
  Machine run(disk(), disk(), {});
  run.save_and_copy(1, 1);
  Turnstile renames(*run.storage, "rename");
  std::thread saving([&] { run.save_version(2, 2); });
  renames.pass(0);
  EXPECT_EQ(mirror::steps(good_in_both(*run.mirror)), std::vector<int64_t>{1});
  renames.open();
  saving.join();
}

TEST(Mirror, AnotherRankGivesUpAskingOneThatIsDown) {
  Machine first(disk(), disk(), {});
  first.save_and_copy(1, 1);
  Machine other(disk(), first.far->after_power_cut(0), {}, 0.5);
  other.mirror->note_save_elsewhere();
  ASSERT_EQ(mirror::steps(good_in_both(*other.mirror)), std::vector<int64_t>{1});
  std::atomic<int> requests = 0;
  other.far->before = [&](std::string_view) {
    ++requests;
    throw Error("connection refused");
  };
  for (int i = 0; i < 3; ++i) EXPECT_EQ(mirror::steps(good_in_both(*other.mirror)), std::vector<int64_t>{1});
  EXPECT_EQ(requests, 1);
}

TEST(Lineage, IsReadAsItWasFirstWrittenAndRefusedIfCutShort) {
  const std::string text =
      "tidemill-run 1 0123456789abcdef\nanchor 000003-step-2000 77 12345\nsince 4\nleft 1 4\n";
  const mirror::Lineage expected{"0123456789abcdef", {"000003-step-2000", {77, 12345}}, 4, 1, 4};
  EXPECT_EQ(mirror::decode_lineage(text), expected);
  EXPECT_EQ(encode_lineage(expected), text);
  for (size_t size = 0; size < text.size(); ++size)
    EXPECT_FALSE(mirror::decode_lineage(text.substr(0, size)));
}

}  // namespace
}  // namespace tidemill::testing
