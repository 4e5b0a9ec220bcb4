// What is particular to a Trainer's output folder. Its power cuts and failures are in commit_test.cpp.
#include <gtest/gtest.h>

#include <fstream>

#include "support/saved_state.h"
#include "support/temp_folder.h"

namespace tidemill::testing {
namespace {

using Steps = std::vector<int64_t>;

struct Trainer : Saves {
  explicit Trainer(std::shared_ptr<MemoryStorage> given = std::make_shared<MemoryStorage>())
      : Saves(std::move(given)) {
    as_trainer();
  }

  void save_plainly(int64_t step, bool finished = true) const {
    const std::string path = "run/checkpoint-" + std::to_string(step);
    storage->make_folder(path);
    store::write_whole(*storage, path + "/optimizer.pt", "pickle");
    if (finished) store::write_whole(*storage, path + "/trainer_state.json", "{}");
  }
};

TEST(TrainerFolder, OrdersThePlainTrainersCheckpointsAroundOurs) {
  Trainer run;
  run.save_plainly(900);
  run.save_plainly(10);
  run.save(50);
  run.save(20);
  run.save_plainly(30);
  run.save_plainly(15);
  run.save_plainly(40, false);
  EXPECT_EQ(run.folder->steps(), (Steps{10, 15, 900, 50, 20, 30}));
}

TEST(TrainerFolder, PrunesWholeFoldersButNeitherTheUnfinishedNorTheDamaged) {
  Trainer run;
  run.save_plainly(1);
  run.save_plainly(2, false);
  store::write_whole(*run.storage, run.save(3) + "/added-by-a-callback", "");
  run.storage->contents(run.save(4) + "/rank-0.tide")[40] ^= 1;
  ASSERT_EQ(run.restore(), 3);
  run.retention = store::keep_newest(2);
  run.save(5);
  EXPECT_EQ(run.folder->steps(), (Steps{3, 5}));
  run.save(6);
  std::vector<std::string> names;
  for (const store::Listed& entry : run.storage->list("run")) names.push_back(entry.name);
  EXPECT_EQ(names, (std::vector<std::string>{".tidemill", "checkpoint-2", "checkpoint-4", "checkpoint-5",
                                             "checkpoint-6"}));
  run.save(4);
  EXPECT_EQ(run.folder->steps(), (Steps{6, 4}));
}

TEST(TrainerFolder, CountsAnOrderThatMakesNoSenseAsTheOldest) {
  for (const std::string text : {"", "[1]", "{\"sequence\": -1}", "{\"sequence\": \"9\"}", "\xff"}) {
    Trainer run;
    run.save(1);
    run.storage->contents(run.save(2) + "/tidemill.json") = text;
    EXPECT_EQ(run.folder->steps(), (Steps{2, 1})) << text;
  }
}

TEST(TrainerFolder, PublishesWhatVersion1HadCommittedButNotDescribedWhateverCutsIn) {
  Trainer run;
  run.save(9);
  const std::string left = "run/.tidemill/000001-step-5";
  run.storage->rename(run.save(5), left);
  run.storage->rename(left + "/tidemill.json", left + "/tidemill.json.partial");
  for (const std::string& folder : {left, std::string("run"), std::string("run/.tidemill")})
    run.storage->sync_folder(folder);

  std::vector<std::shared_ptr<MemoryStorage>> cuts;
  run.storage->before = [&](std::string_view) {
    for (unsigned seed = 0; seed < 4; ++seed)
      cuts.push_back(run.storage->after_power_cut(seed == 0 ? 0 : cuts.size()));
  };
  run.as_trainer();
  ASSERT_GT(cuts.size(), 40);
  for (const auto& cut : cuts) {
    const Trainer restarted(cut);
    ASSERT_EQ(restarted.folder->steps(), (Steps{9, 5}));
    ASSERT_EQ(restarted.restore(), 5);
    ASSERT_THROW(cut->open("run/checkpoint-5/trainer_state.json"), store::NotFound);
  }
}

TEST(TrainerFolder, PutsNoPartOfACheckpointInThePlaceOfAWholeOne) {
  for (const std::string missing : {"/manifest.tide", "/rank-0.tide"}) {
    Trainer run;
    const std::string left = "run/.tidemill/000001-step-4";
    run.storage->rename(run.save(4), "run/aside");
    run.save(4);
    run.storage->rename("run/aside", left);
    run.storage->remove_file(left + missing);
    run.as_trainer();
    EXPECT_EQ(run.restore(), 4);
    EXPECT_TRUE(run.storage->list_folders("run/.tidemill").empty());
  }
}

TEST(TrainerFolder, DoesNotTakeWhatVersion1LeftForNewerThanWhatCameAfterIt) {
  for (const int64_t later : {4, 6}) {
    Trainer run;
    run.storage->rename(run.save(4), "run/aside");
    run.storage->remove_file("run/aside/tidemill.json");
    const std::string newest = run.save(later);
    run.storage->rename("run/aside", "run/.tidemill/000001-step-4");
    run.as_trainer();
    EXPECT_EQ(run.folder->steps(), later == 4 ? Steps{4} : (Steps{4, 6}));
    EXPECT_EQ(run.storage->contents(newest + "/trainer_state.json"), "state");
  }
}

TEST(TrainerFolder, KeepsWhatIsLeftOfACheckpointThatLostItsManifest) {
  Trainer run;
  run.save(1);
  run.storage->remove_file(run.save(2) + "/manifest.tide");
  ASSERT_EQ(run.restore(), 1);
  run.retention = store::keep_newest(1);
  run.save(3);
  EXPECT_EQ(run.folder->steps(), Steps{3});
  EXPECT_NO_THROW(run.storage->open("run/checkpoint-2/rank-0.tide"));
}

TEST(TrainerFolder, SavesWhileTheUserDeletesAnOldCheckpoint) {
  Trainer run;
  const std::string order = run.save(1) + "/tidemill.json";
  run.storage->before = [&](std::string_view operation) {
    if (operation == "open") run.storage->remove_file(order);
  };
  EXPECT_EQ(run.save(2), "run/checkpoint-2");
}

TEST(TrainerFolder, IsRefusedAtOnceWhereFoldersCannotBeRenamed) {
  const auto mount = std::make_shared<MemoryStorage>(MemoryStorage::Kind::kBareMount);
  EXPECT_THROW(Trainer{mount}, Error);
  EXPECT_TRUE(mount->list_folders("run/.tidemill").empty());
}

TEST(TrainerFolder, NeitherFollowsALinkWhenRemovingNorTripsOverOne) {
  namespace fs = std::filesystem;
  const TempFolder root;
  const fs::path elsewhere = root.path() / "elsewhere";
  const fs::path out = root.path() / "out";
  fs::create_directories(elsewhere);
  fs::create_directories(out / "checkpoint-1");
  std::ofstream(elsewhere / "trainer_state.json") << "{}";
  std::ofstream(out / "checkpoint-1/trainer_state.json") << "{}";
  fs::create_directory_symlink(elsewhere, out / "checkpoint-1/link");
  fs::create_directory_symlink(elsewhere, out / "checkpoint-2");
  fs::create_symlink("loop", out / "loop");

  Saves run(std::make_shared<MemoryStorage>(), store::keep_newest(1));
  run.folder = std::make_shared<store::Folder>(store::commit_for_trainer(store::local_storage(), out));
  run.save(2);
  EXPECT_EQ(run.folder->steps(), Steps{2});
  EXPECT_FALSE(fs::is_symlink(out / "checkpoint-2"));
  EXPECT_TRUE(fs::exists(elsewhere / "trainer_state.json"));
  EXPECT_EQ(std::distance(fs::directory_iterator(out / ".tidemill"), {}), 1);
}

}  // namespace
}  // namespace tidemill::testing
