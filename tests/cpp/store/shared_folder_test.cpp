// A folder that a writer shares with a reader, with another writer, or with thousands of old checkpoints.
#include <gtest/gtest.h>

#include <thread>

#include "store/each_way.h"
#include "store/names.h"
#include "support/temp_folder.h"

namespace tidemill::testing {
namespace {

using Steps = std::vector<int64_t>;

class SharedFolder : public EachWay {
 protected:
  // It takes no lock, and so finds out nothing about the storage.
  static std::unique_ptr<Saves> reader_of(const Saves& writer) {
    auto reader = std::make_unique<Saves>(writer.storage);
    if (GetParam() == Way::kForTrainer) {
      reader->folder = std::make_shared<store::Folder>(store::commit_for_trainer(writer.storage, "run"));
    }
    return reader;
  }

  // Plain copies stand in for saves, as a user could make them.
  static void add_copies(Saves& run, int64_t first, int64_t last) {
    const std::string original = run.save(first);
    const std::vector<store::Listed> files = run.storage->list(original);
    for (int64_t step = first + 1; step <= last; ++step) {
      const bool for_trainer = GetParam() == Way::kForTrainer;
      const std::string copy =
          for_trainer ? formatted("run/checkpoint-{}", step) : "run/" + store::checkpoint_name(step, step);
      run.storage->make_folder(copy);
      for (const store::Listed& file : files) {
        const std::string text = file.name == store::kTrainerOrderName
                                     ? formatted("{{\"sequence\": {}}}", step)
                                     : run.storage->contents(store::join(original, file.name));
        store::write_whole(*run.storage, store::join(copy, file.name), text);
      }
    }
  }

  // Requests, and entries listed, of which a store gives a thousand in one request.
  static std::pair<uint64_t, uint64_t> cost(MemoryStorage& storage, const std::function<void()>& action) {
    std::atomic<uint64_t> operations = 0;
    storage.entries_listed = 0;
    storage.before = [&](std::string_view) { ++operations; };
    action();
    storage.before = nullptr;
    return {operations, storage.entries_listed};
  }
};
INSTANTIATE_TEST_SUITE_P(EachWay, SharedFolder, ::testing::ValuesIn(kWays));

TEST_P(SharedFolder, AReaderGetsTheNewestWheneverTheWriterPrunes) {
  for (int at = 0;; ++at) {
    const auto writer = open();
    writer->retention = store::either(store::keep_newest(1), store::keep_every(100));
    writer->save(100);
    writer->save(101);
    const auto reader = reader_of(*writer);
    const Interruption interruption(*writer->storage, at, [&] { writer->save(102); });
    const Steps steps = reader->folder->steps();
    ASSERT_GE(steps.back(), 101) << "operation " << at;
    ASSERT_GE(reader->restore(), 101) << "operation " << at;
    ASSERT_TRUE(reader->folder->take_warnings().empty()) << "operation " << at;
    if (!interruption.happened()) break;
  }
}

TEST_P(SharedFolder, AReaderFindsNoDamageAtAnyMomentOfASave) {
  const auto writer = open();
  writer->save(1);
  const auto reader = reader_of(*writer);
  for (int at = 0, step = 2;; ++at, ++step) {
    const Interruption interruption(*writer->storage, at, [&] { EXPECT_GE(reader->restore(), step - 1); });
    writer->save(step);
    ASSERT_TRUE(reader->folder->take_warnings().empty()) << "operation " << at;
    if (!interruption.happened()) break;
  }
}

TEST_P(SharedFolder, AFileThatMustBeOpenedAgainIsGoneAndNotDamaged) {
  for (const int64_t next : {1, 2}) {
    const auto run = open();
    const auto reader = store::Reader::open_folder(run->storage, run->save(1));
    reader->rank_file(0);
    reader->close();
    EXPECT_EQ(run->storage->open_files, 0);
    State other;
    run->start(next, snapshot::lazy_request(other.set(9).tensors()))->result();
    EXPECT_THROW(snapshot::restore(*reader, snapshot::restore_request(other.tensors())), store::Gone);
  }
}

// The storage has no locks, so only the token stands between the two.
TEST_P(SharedFolder, NoReportedCheckpointIsLostWheneverASecondWriterTakesOver) {
  for (const int64_t their_step : {1, 2}) {
    for (int at = 0;; ++at) {
      SCOPED_TRACE(formatted("step {}, operation {}", their_step, at));
      const auto older = open();
      older->save(1);
      std::unique_ptr<Saves> newer;
      {
        const Interruption interruption(*older->storage, at, [&] {
          newer = open(older->storage);
          newer->save(their_step);
        });
        try {
          older->save(2);
        } catch (const Error&) {
        }
        if (!interruption.happened()) break;
      }
      ASSERT_EQ(newer->restore(), their_step);
      ASSERT_THROW(older->save(4), Error);
      newer->save(5);
      ASSERT_EQ(newer->folder->steps(), Steps{5});
    }
  }
}

TEST_P(SharedFolder, AWriterThatLosesTheFolderLeavesItsSuccessorsDraftAlone) {
  for (int at = 0;; ++at) {
    SCOPED_TRACE(formatted("operation {}", at));
    const auto older = open();
    older->save(1);
    std::unique_ptr<Saves> newer;
    const auto part = std::make_shared<store::RankPart>(store::RankPart{older->storage, "", 2, 0, ""});
    {
      const Interruption interruption(*older->storage, at, [&] {
        newer = open(older->storage);
        part->draft = newer->folder->begin(2);
        State state;
        newer->snapshotter.save(snapshot::lazy_request(state.set(2).tensors()), store::rank_sink(part))
            ->result();
      });
      bool reported = true;
      try {
        older->save(2);
      } catch (const Error&) {
        reported = false;
      }
      if (!interruption.happened()) break;
      ASSERT_GE(newer->restore(), reported ? 2 : 1);
    }
    store::commit_reports(*newer->folder, part->draft, {&part->report, 1}, {newer->attachments});
    ASSERT_EQ(newer->restore(), 2);
  }
}

TEST_P(SharedFolder, AReplacedWriterDoesNotAbandonACheckpointThatHasItsDraftsName) {
  const auto older = open();
  const std::string draft = older->folder->begin(1);
  for (const store::Listed& file : older->storage->list(draft)) {
    older->storage->remove_file(store::join(draft, file.name));
  }
  older->storage->remove_folder(draft);  // The user tidies up before starting the job again.
  const auto newer = open(older->storage);
  newer->save(1);
  older->folder->abandon(draft);
  EXPECT_EQ(newer->restore(), 1);
}

TEST(Takeover, AStalledUploadHarmsNoCheckpointEvenIfTheNextWritersSaveFailed) {
  const auto storage = std::make_shared<MemoryStorage>(MemoryStorage::Kind::kObjectStore);
  Saves stalled(storage);
  stalled.save(1);
  const std::string draft = stalled.folder->begin(2);
  for (int failures = 0; failures < 2; ++failures) {
    Saves failing(storage);
    failing.folder->abandon(failing.folder->begin(2));
  }
  Saves last(storage, store::keep_newest(1));
  last.save(2);
  store::write_whole(*storage, store::join(draft, store::rank_file_name(0)), "at last");
  stalled.folder->abandon(draft);
  EXPECT_EQ(last.restore(), 2);
  EXPECT_EQ(storage->list_folders("run").size(), 1);
}

TEST_P(SharedFolder, ACheckpointIsUnreadableWheneverItsStorageGoesDown) {
  const auto run = open();
  const std::string path = run->save(1);
  for (int at = 0;; ++at) {
    std::atomic<int> seen = 0;
    run->storage->before = [&](std::string_view) {
      if (seen++ >= at) throw Error("the token has expired");
    };
    try {
      State state;
      snapshot::restore(*store::Reader::open_folder(run->storage, path),
                        snapshot::restore_request(state.tensors()));
      break;
    } catch (const store::Unreadable&) {  // Only this keeps the writer from pruning it.
    }
  }
  run->storage->before = nullptr;
}

TEST_P(SharedFolder, ASaveAmongThousandsCostsAtMostThreeTimesOneAmongFifty) {
  const auto costs = [&](int64_t kept) {
    const auto filled = open();
    filled->retention = store::keep_all();
    add_copies(*filled, 1, kept);
    const auto run = open(filled->storage);
    run->retention = store::keep_all();
    int64_t step = kept;
    run->save(++step);
    std::vector<std::pair<uint64_t, uint64_t>> all;
    for (const store::Retention& retention : {store::keep_all(), store::keep_newest(kept),
                                              store::either(store::keep_newest(3), store::keep_every(1))}) {
      run->retention = retention;
      // Enough saves for the large folder to be listed again.
      all.push_back(cost(*run->storage, [&] {
        for (int i = 0; i < 40; ++i) run->save(++step);
      }));
    }
    EXPECT_EQ(run->folder->steps().size(), kept + 40);
    return all;
  };
  const auto few = costs(50);
  const auto many = costs(GetParam() == Way::kByRename ? 5000 : 1000);
  for (size_t i = 0; i < few.size(); ++i) {
    EXPECT_LE(many[i].first, 3 * few[i].first) << "policy " << i;
    EXPECT_LE(many[i].second, 3 * few[i].second) << "policy " << i;
  }
}

TEST_P(SharedFolder, PassingOverDamagedCheckpointsCostsTheSameForEach) {
  const auto cost_of = [&](int64_t count) {
    const auto run = open();
    add_copies(*run, 1, count);
    for (const store::Checkpoint& each : run->folder->list()) {
      if (each.step > 1) run->storage->contents(each.path + "/rank-0.tide").resize(5);
    }
    return cost(*run->storage, [&] { EXPECT_EQ(run->restore(), 1); });
  };
  const auto few = cost_of(20);
  const auto many = cost_of(200);
  EXPECT_LE(many.first, 11 * few.first);
  EXPECT_LE(many.second, 11 * few.second);
}

TEST(LargeFolder, NeverCountsACheckpointThatWasOnceFoundDamaged) {
  Saves run(std::make_shared<MemoryStorage>(), store::keep_newest(100));
  run.save(1);
  run.storage->contents(run.save(2) + "/rank-0.tide").pop_back();
  for (int64_t step = 3; step <= 101; ++step) run.save(step);
  EXPECT_EQ(run.folder->steps().front(), 1);
  run.save(102);
  EXPECT_EQ(run.folder->steps().front(), 3);
}

TEST(LargeFolder, FollowsACheckpointThatSomebodyCopiesIn) {
  const TempFolder root;
  Saves run;
  run.folder = std::make_shared<store::Folder>(store::local_storage(), root.path());
  for (int64_t step = 1; step <= 500; ++step) {
    std::filesystem::create_directory(root.path() / store::checkpoint_name(step, step));
  }
  std::filesystem::copy(run.save(501), root.path() / "009000-step-501");
  EXPECT_EQ(store::name_of(run.save(502)), "009001-step-502");
}

// It lists what `edit` makes of the truth.
struct OddListings : MemoryStorage {
  std::vector<store::Listed> list_folders(const std::string& folder) override {
    std::vector<store::Listed> entries = MemoryStorage::list_folders(folder);
    if (edit && folder == "run") edit(entries);
    return entries;
  }
  uint64_t stamp(const std::string& /*folder*/) override { return changes; }

  std::function<void(std::vector<store::Listed>&)> edit;
  uint64_t changes = 0;
};

TEST(LargeFolder, AListingThatMissesBothTheNewAndThePrunedCheckpointIsMadeAgain) {
  const auto storage = std::make_shared<OddListings>();
  Saves run(storage);
  run.save(100);
  run.save(101);
  for (int misses : {0, 1, 3}) {
    storage->edit = [&](std::vector<store::Listed>& entries) {
      ++storage->changes;
      if (misses-- > 0) entries.pop_back();
    };
    EXPECT_EQ(run.restore(), 101);
  }
}

TEST(CachedListing, MayShowATrainersCheckpointThatHasGone) {
  const auto storage = std::make_shared<OddListings>();
  Saves run(storage);
  run.as_trainer();
  storage->edit = [](std::vector<store::Listed>& entries) { entries.push_back({"checkpoint-1", true}); };
  run.save(2);
  EXPECT_EQ(run.restore(), 2);
}

TEST(FolderLock, OutlivesTheRemovalOfItsFolder) {
  const TempFolder root;
  const std::filesystem::path path = root.path() / "run";
  for (const auto strategy : {store::usual_commit, store::commit_for_trainer}) {
    Saves run;
    run.folder = std::make_shared<store::Folder>(strategy(store::local_storage(), path));
    run.save(1);
    std::filesystem::remove_all(path);
    run.save(2);
    EXPECT_EQ(run.folder->steps(), Steps{2});
    std::filesystem::remove_all(path);
  }
}

TEST(FolderLock, IsTakenOnceByThreadsThatRace) {
  const TempFolder root;
  for (int round = 0; round < 20; ++round) {
    store::Folder folder(store::local_storage(), root.path());
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) thread = std::jthread([&] { EXPECT_NO_THROW(folder.lock()); });
    threads.clear();
    EXPECT_THROW(store::Folder(store::local_storage(), root.path()).lock(), Error);
    folder.abandon(folder.begin(1));
  }
}

TEST(OpenFiles, StayWithinTheLimitAndMakeDoWithFewerDescriptors) {
  for (const auto& [advised, real] : {std::pair<size_t, size_t>{3, 100}, {100, 3}, {1, 1}}) {
    MemoryStorage storage;
    storage.descriptors = real;
    for (int i = 0; i < 20; ++i) store::write_whole(storage, std::to_string(i), std::string(i, 'x'));
    store::OpenFiles files(advised);
    std::vector<std::jthread> threads(6);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (size_t i = 0; i < 20; ++i) {
          files.use(
              i, [&] { return storage.open(std::to_string(i)); },
              [&](const store::ReadFile& file) {
                EXPECT_EQ(file.size(), i);
                EXPECT_LE(storage.open_files, 3);
              });
        }
      });
    }
    threads.clear();
    files.close();
    EXPECT_EQ(storage.open_files, 0);
  }
}

}  // namespace
}  // namespace tidemill::testing
